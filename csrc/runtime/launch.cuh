// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <type_traits>

#include "core/host_device.h"
#include "runtime/gpu.h"

namespace tilewright {

// Throws unless `status` is success.
void check_cuda(cudaError_t status, const char* action);

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 0;   // blocks per cluster, for a kernel that uses cluster instructions
  bool pdl = false;  // programmatic dependent launch, where the device has it: see arch/pdl.cuh
  // An SM divides its memory between cache and shared memory only when it is empty. This asks for the
  // division that kernels with much shared memory have, so as to start beside them.
  bool beside_large_blocks = false;
  int most_shared_bytes = 0;  // for a kernel whose launches differ in them
};

// `arguments` points to each of the kernel's.
void launch_untyped(const Gpu& gpu, const LaunchShape& shape, const void* kernel, void** arguments);

template <class... Parameters>
void launch_typed(const Gpu& gpu, const LaunchShape& shape, void (*kernel)(Parameters...),
                  const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  launch_untyped(gpu, shape, reinterpret_cast<const void*>(kernel), const_cast<void**>(pointers));
}

template <auto kKernel, class... Arguments>
void launch(const Gpu& gpu, const LaunchShape& shape, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared_devices{0};
  const uint64_t device_bit = gpu.index < 64 ? uint64_t{1} << gpu.index : 0;
  if (shape.shared_bytes > 0 && !(prepared_devices.load() & device_bit)) {
    check_cuda(cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    larger(shape.shared_bytes, shape.most_shared_bytes)),
               "reserving shared memory");
    prepared_devices |= device_bit;
  }
  launch_typed(gpu, shape, kKernel, arguments...);
}

enum class NvrtcUse;

// The kernel that NVRTC builds from `source`; under kAuto, null until it is ready. If it cannot be built: an error
// under kAlways, else one warning and null.
const void* nvrtc_kernel(Gpu& gpu, const std::string& source, NvrtcUse use);

void clear(const Gpu& gpu, void* data, size_t bytes);

// Launches a kernel that clears up to 1024 new counters. With PDL, the next need wait only before it counts.
uint32_t* zeroed_counters(Gpu& gpu, int count);

// A work queue's counter of the items claimed beyond each worker's first, or null if there are none.
inline uint32_t* claim_counter(int64_t items, int64_t workers, Gpu& gpu) {
  return items > workers ? zeroed_counters(gpu, 1) : nullptr;
}

}  // namespace tilewright
