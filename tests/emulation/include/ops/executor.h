// Stands in for csrc/ops/executor.h: CPU tensors go to the GPU kernels, and the operators to a namespace of their own.
#pragma once

#include <cstring>
#include <vector>

#include "ops/tensors.h"
#include "runtime/gpu.h"

// Defined beside the threads, so that both libraries can share the operators' object files.
extern "C" const char emulated_namespace[];

namespace tilewright::ops {

inline constexpr const char* kNamespace = emulated_namespace;

class Executor final : public Gpu {
 public:
  // So few SMs that modest sizes get the large tiles.
  Executor(const char*, std::optional<int>) { info = {.sm_count = 2, .shared_bytes = 64 << 10, .amd = true}; }

  bool on_gpu() const { return true; }

  template <class Problem, bool = true>
  void run(const Problem& problem, const char* = nullptr) {
    if constexpr (requires { problem.empty(); }) {
      if (problem.empty()) return;
    }
    if constexpr (!std::is_base_of_v<HopperOnly, Problem>) run_on_gpu(problem, *this);
  }

  void skip(const char*) const {}
  void explain(const char*, auto&&) const {}

  // Full of NaN.
  void* scratch(size_t bytes) override { return scratch_.emplace_back(bytes, -1).data(); }
  void* upload(const void* data, size_t bytes) override { return std::memcpy(scratch(bytes), data, bytes); }
  void* upload_argument(const char*, const void* data, size_t bytes) { return upload(data, bytes); }
  void warn(const std::string& message) override { throw std::logic_error(message); }

 private:
  std::vector<std::vector<char>> scratch_;
};

}  // namespace tilewright::ops
