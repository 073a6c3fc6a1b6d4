// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "runtime/gpu.h"

namespace tilewright {

// Throws unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;  // the same on every launch of a kernel
  int cluster = 0;       // blocks per cluster, for a kernel that uses cluster instructions
};

template <auto kKernel, class... Arguments>
void launch(const Gpu& gpu, const LaunchShape& shape, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t device_bit = gpu.index < 64 ? uint64_t{1} << gpu.index : 0;
  if (shape.shared_bytes > 0 && !(prepared_devices.load() & device_bit)) {
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
               "reserving shared memory");
    prepared_devices |= device_bit;
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(gpu.stream),
                                  .attrs = &cluster,
                                  .numAttrs = shape.cluster > 0 ? 1u : 0u};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

inline void* zeroed_scratch(Gpu& gpu, size_t bytes) {
  void* data = gpu.scratch(bytes);
  check_cuda(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(gpu.stream)), "clearing memory");
  return data;
}

}  // namespace tilewright
