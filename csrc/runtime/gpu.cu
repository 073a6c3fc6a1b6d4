#include <stdexcept>
#include <string>

#include "arch/pdl.cuh"
#include "runtime/launch.cuh"
#include "runtime/switches.h"

#if TILEWRIGHT_HIP
#define TW_RUNTIME "HIP"
#define TW_ARCHITECTURE_VARIABLE "PYTORCH_ROCM_ARCH"
#else
#define TW_RUNTIME "CUDA"
#define TW_ARCHITECTURE_VARIABLE "TORCH_CUDA_ARCH_LIST"
#endif

namespace tilewright {

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  std::string message =
      std::string("tilewright: " TW_RUNTIME " error while ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Rebuild with this GPU's architecture in " TW_ARCHITECTURE_VARIABLE;
  }
  throw std::runtime_error(message);
}

static __global__ void clear_counters(uint32_t* counters) {
  pdl_launch_dependents();
  counters[threadIdx.x] = 0;
}

// The chip does not tell: it may be running code that the driver compiled from sm_80's PTX, which has no wait in it.
static bool loaded_code_waits() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(clear_counters)), "loading the kernels");
  return attributes.ptxVersion >= 90;
}

static DeviceInfo describe_device(int index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, name, index), "reading the device's properties");
    return value;
  };
  if (TILEWRIGHT_HIP) {
    return {.sm_count = attribute(cudaDevAttrMultiProcessorCount),
            .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
            .amd = true,
            .l2_bytes = attribute(cudaDevAttrL2CacheSize)};
  }
  const int capability =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  if (capability < 80) {
    throw std::runtime_error("tilewright needs a GPU of compute capability 8.0 or later, got " +
                             std::to_string(capability / 10) + "." + std::to_string(capability % 10));
  }
  return {.capability = capability,
          .sm_count = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize),
          .has_pdl = loaded_code_waits()};
}

static thread_local struct {
  int index = -1;
  DeviceInfo properties;
} activated;

bool is_active(int index) {
  int current = -1;
  return activated.index == index && cudaGetDevice(&current) == cudaSuccess && current == index;
}

void activate_device(int index) {
  // torch binds no context to a new thread that stays on device 0, and the driver's calls need one.
  check_cuda(cudaSetDevice(index), "selecting the device");
  if (index != activated.index) activated = {index, describe_device(index)};
}

DeviceInfo active_device() {
  DeviceInfo info = activated.properties;
  (info.capability == 90 ? info.hopper_kernels : info.blackwell_kernels) = use_own_kernels(info.capability);
  info.has_pdl &= use_pdl() && info.hopper_kernels;
  return info;
}

bool is_capturing(const Gpu& gpu) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(gpu.stream), &status), "examining the stream");
  return status != cudaStreamCaptureStatusNone;
}

void launch_untyped(const Gpu& gpu, const LaunchShape& shape, const void* kernel, void** arguments) {
#if TILEWRIGHT_HIP
  const auto stream = static_cast<cudaStream_t>(gpu.stream);
  check_cuda(cudaLaunchKernel(kernel, shape.blocks, dim3(shape.threads), arguments, shape.shared_bytes, stream),
             "launching a kernel");
#else
  cudaLaunchAttribute attributes[3] = {};
  unsigned count = 0;
  if (shape.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  if (shape.pdl && gpu.info.has_pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.beside_large_blocks && gpu.info.has_pdl) {
    attributes[count].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[count++].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(gpu.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
#endif
}

void clear(const Gpu& gpu, void* data, size_t bytes) {
  check_cuda(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(gpu.stream)), "clearing memory");
}

uint32_t* zeroed_counters(Gpu& gpu, int count) {
  auto* counters = static_cast<uint32_t*>(gpu.scratch(count * sizeof(uint32_t)));
  launch<clear_counters>(gpu, {dim3(1), count}, counters);
  return counters;
}

}  // namespace tilewright
