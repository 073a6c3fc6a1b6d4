// Counters in global memory, by which blocks take turns. Whoever sees a count also sees what was written before it.
#pragma once

#include "device/host_device.h"

namespace tilewright {

TW_DEVICE void wait_for_count(const uint32_t* counter, uint32_t least) {
  uint32_t count;
  do {
#if defined(__HIP__)
    count = __atomic_load_n(counter, __ATOMIC_ACQUIRE);
#else
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
#endif
  } while (count < least);
}

// It also stands for the writes of threads that this one has met at a barrier since.
TW_DEVICE void count_up(uint32_t* counter) {
#if defined(__HIP__)
  __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
#else
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
#endif
}

// Stores two neighbouring sums in global memory. NVIDIA's compiler would split the store beside add_pair.
TW_DEVICE void store_pair(float* sums, float first, float second) {
#if defined(__HIP__)
  sums[0] = first;
  sums[1] = second;
#else
  asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(first), "f"(second) : "memory");
#endif
}

// Adds to two neighbouring sums in global memory, without waiting for them.
TW_DEVICE void add_pair(float* sums, float first, float second) {
#if defined(__HIP__)
  atomicAdd(sums, first);
  atomicAdd(sums + 1, second);
#elif __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(sums), "f"(first), "f"(second) : "memory");
#else
  asm volatile("red.global.add.f32 [%0], %1; red.global.add.f32 [%0 + 4], %2;" ::"l"(sums), "f"(first), "f"(second)
               : "memory");
#endif
}

}  // namespace tilewright
