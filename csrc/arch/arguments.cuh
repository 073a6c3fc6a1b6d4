// Large kernel arguments that a loop keeps reading.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// NVIDIA's instructions read arguments where they lie. AMD's would hold them all in scalar registers, which run out, so
// there this is a copy in shared memory. The whole block calls it, once for each type.
template <class T>
TW_DEVICE const T& held_in_memory(const T& argument) {
#if defined(__HIP__)
  alignas(T) __shared__ char copy[sizeof(T)];
  if (threadIdx.x == 0) __builtin_memcpy(copy, &argument, sizeof(T));
  __syncthreads();
  return *reinterpret_cast<const T*>(copy);
#else
  return argument;
#endif
}

// Says where a pointer from such a copy leads. A load that might be from shared memory could not run beside one that
// is.
template <class T>
TW_DEVICE T* in_global_memory(T* pointer) {
#if defined(__HIP_DEVICE_COMPILE__)
  return (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<uintptr_t>(pointer);
#else
  return pointer;
#endif
}

}  // namespace tilewright
