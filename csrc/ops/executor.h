// Runs a family's kernels where a call's tensors live: on the CPU, or on their GPU and its current stream.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include <cstring>
#include <vector>

#include "ops/tensors.h"
#include "runtime/switches.h"

namespace tilewright::ops {

inline constexpr const char* kNamespace = "tilewright";

class Executor final : public Gpu {
 public:
  // Without an index, on the CPU.
  Executor(const char* op, std::optional<int> gpu_index)
      : op_(op), on_gpu_(dry_run ? dry_run->gpu.has_value() : gpu_index.has_value()) {
    if (!on_gpu_) return;
    if (dry_run) {
      info = *dry_run->gpu;
    } else {
      activate(*gpu_index);
    }
    info.overrides = overrides;
    info.batch_invariant = batch_invariant;
    if (overrides.shared_bytes > 0) info.shared_bytes = std::min(info.shared_bytes, overrides.shared_bytes);
  }

  bool on_gpu() const { return on_gpu_; }

  // `step` is its name in `explain`, which leaves out a step without one. kBuilt differs between families.
  template <class Problem, bool kBuilt = TILEWRIGHT_GPU_KERNELS>
  void run(const Problem& problem, const char* step = "forward") {
    constexpr bool kHopperOnly = std::is_base_of_v<HopperOnly, Problem>;
    if constexpr (requires { problem.empty(); }) {
      if (problem.empty()) return skip(step);
    }
    if (dry_run) {
      explain(step, [&](Report& report) {
        if constexpr (requires { describe(problem, info, report); }) {
          describe(problem, info, report);
        } else {
          report.kernel(op_);
        }
      });
    } else if (!on_gpu_) {
      if constexpr (!kHopperOnly) run_on_cpu(problem);
    } else if constexpr (kBuilt && (TILEWRIGHT_HOPPER || !kHopperOnly)) {
      // Frees the problem's workspace for the next one. The stream keeps them in order.
      const size_t kept = scratch_.size();
      run_on_gpu(problem, *this);
      scratch_.erase(scratch_.begin() + kept, scratch_.end());
    } else {
      throw std::runtime_error(op_ + std::string(" has no ") + kRuntime +
                               " kernel in this build: see TILEWRIGHT_FAMILIES");
    }
  }

  // For a step that has nothing to do.
  void skip(const char* step) const {
    if (dry_run && (dry_run->report.step = step)) dry_run->report.kernel("none");
  }

  // In a dry run, has describe_on_gpu(report) say what the step is.
  template <class Describe>
  void explain(const char* step, Describe&& describe_on_gpu) const {
    Report& report = dry_run->report;
    if (!(report.step = step)) return;
    on_gpu_ ? void(describe_on_gpu(report)) : void(report.kernel("cpu"));
  }

  void* scratch(size_t bytes) override {
    const Allocator allocator{aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(), index};
    return scratch_.emplace_back(allocator.empty(bytes)).mutable_data_ptr();
  }

  // torch keeps a pinned buffer alive until its copy has run, or as long as a CUDA graph that captured it.
  void* upload(const void* data, size_t bytes) override {
    const int64_t size = bytes, stride = 1;
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided_pinned(1, &size, &stride, aoti_torch_dtype_uint8(),
                                                           aoti_torch_device_type_cpu(), 0, &handle));
    const Tensor pinned(handle);
    std::memcpy(pinned.mutable_data_ptr(), data, bytes);
    void* destination = scratch(bytes);
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(scratch_.back().get(), pinned.get(), /*non_blocking=*/1));
    return destination;
  }

  // For the values of an argument, which the caller may change between the replays of a graph.
  void* upload_argument([[maybe_unused]] const char* name, const void* data, size_t bytes) {
#if TILEWRIGHT_CUDA || TILEWRIGHT_HIP
    if (is_capturing(*this)) {
      throw std::runtime_error(std::string(op_) + ": " + name + " must be on cuda:" + std::to_string(index) +
                               " while a CUDA graph is captured, got cpu, whose values every replay would keep. Move "
                               "it to the GPU before the capture");
    }
#endif
    return upload(data, bytes);
  }

  void warn(const std::string& message) override { aoti_torch_warn(__func__, "tilewright", 0, message.c_str()); }

 private:
  static constexpr const char* kRuntime = TILEWRIGHT_HIP ? "HIP" : "CUDA";

  void activate([[maybe_unused]] int gpu_index) {
#if TILEWRIGHT_CUDA || TILEWRIGHT_HIP
    index = gpu_index;
    // torch may put off a change of device, so both must agree.
    if (!is_active(index) || torch::stable::accelerator::getCurrentDeviceIndex() != index) {
      guard_.emplace(index);
      activate_device(index);
    }
    info = active_device();
    stream = current_stream(index);
#else
    throw std::runtime_error(op_ +
                             std::string(": tilewright was built for the CPU only, but got a GPU tensor. Put nvcc on "
                                         "PATH and rebuild with TILEWRIGHT_BACKEND=cuda pip install ., or for AMD, "
                                         "hipcc and TILEWRIGHT_BACKEND=hip"));
#endif
  }

  // The function lives in a library that the torch that builds this library may lack.
  static void* current_stream(int device) {
    static const auto get_stream = [] {
      void* library = dlopen(TILEWRIGHT_HIP ? "libtorch_hip.so" : "libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
      void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
      if (!symbol)
        throw std::runtime_error(std::string("tilewright was built for ") + kRuntime + ", but this torch was not");
      return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
    }();
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(get_stream(device, &stream));
    return stream;
  }

  const char* op_;
  bool on_gpu_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Tensors scratch_;
};

}  // namespace tilewright::ops
