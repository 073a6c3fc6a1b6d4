// Stands in for csrc/ops/executor.h: CPU tensors go to the GPU kernels, and the operators to a namespace of their own.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstring>
#include <vector>

#include "ops/tensors.h"
#include "runtime/gpu.h"

// Defined beside the threads, so that both libraries can share the operators' object files.
extern "C" const char emulated_namespace[];

#define EMULATED_LIBRARY(kind, key, library)                                                                 \
  static void register_##kind(torch::stable::detail::StableLibrary&);                                        \
  static const torch::stable::detail::StableTorchLibraryInit registration_##kind(                            \
      torch::stable::detail::StableLibrary::Kind::kind, &register_##kind, emulated_namespace, key, __FILE__, \
      __LINE__);                                                                                             \
  void register_##kind(torch::stable::detail::StableLibrary& library)
#undef STABLE_TORCH_LIBRARY
#undef STABLE_TORCH_LIBRARY_FRAGMENT
#undef STABLE_TORCH_LIBRARY_IMPL
#define STABLE_TORCH_LIBRARY(name, library) EMULATED_LIBRARY(FRAGMENT, nullptr, library)
#define STABLE_TORCH_LIBRARY_FRAGMENT STABLE_TORCH_LIBRARY
#define STABLE_TORCH_LIBRARY_IMPL(name, key, library) EMULATED_LIBRARY(IMPL, #key, library)

namespace tilewright::ops {

class Executor final : public Gpu {
 public:
  // So few SMs that modest sizes get the large tiles.
  Executor(const char*, const Tensor&) { info = {.sm_count = 2, .shared_bytes = 64 << 10, .amd = true}; }

  bool on_gpu() const { return true; }

  template <class Problem>
  void run(const Problem& problem) {
    run_on_gpu(problem, *this);
  }

  // Full of NaN.
  void* scratch(size_t bytes) override { return scratch_.emplace_back(bytes, -1).data(); }
  void* upload(const void* data, size_t bytes) override { return std::memcpy(scratch(bytes), data, bytes); }
  void* upload_argument(const char*, const void* data, size_t bytes) { return upload(data, bytes); }
  void warn(const std::string& message) override { throw std::logic_error(message); }

 private:
  std::vector<std::vector<char>> scratch_;
};

}  // namespace tilewright::ops
