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
  int shared_bytes = 0;       // the same on every launch of a kernel
  int cluster = 0;            // blocks per cluster, for a kernel that uses cluster instructions
  bool starts_early = false;  // see device/dependent_launch.cuh; Hopper and later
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
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(gpu.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

// Launches a kernel that clears a new counter. The next may start early, and need wait only before it counts.
uint32_t* zeroed_counter(Gpu& gpu);

}  // namespace tilewright
