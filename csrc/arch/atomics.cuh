// Release and acquire on counters in global memory, and red.add. Whoever sees a count sees what was written before it.
#pragma once

#include "core/host_device.h"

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

// kAddedAtOnce is the most neighbouring floats in global memory that one instruction adds to, without waiting for them.
#if __CUDA_ARCH__ >= 900
inline constexpr int kAddedAtOnce = 4;

// The compiler would split a plain store beside red_add.
TW_DEVICE void store_floats(float* address, const float (&values)[kAddedAtOnce]) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

TW_DEVICE void red_add(float* address, const float (&values)[kAddedAtOnce]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}
#else
inline constexpr int kAddedAtOnce = 1;

TW_DEVICE void store_floats(float* address, const float (&values)[kAddedAtOnce]) { *address = values[0]; }

TW_DEVICE void red_add(float* address, const float (&values)[kAddedAtOnce]) {
#if defined(__HIP__)
  atomicAdd(address, values[0]);
#else
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(values[0]) : "memory");
#endif
}
#endif

}  // namespace tilewright
