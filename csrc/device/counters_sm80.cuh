// Counters in global memory, by which blocks take turns. Whoever sees a count also sees what was written before it.
#pragma once

#include "device/host_device.h"

namespace tilewright {

TW_DEVICE void wait_for_count(const uint32_t* counter, uint32_t least) {
  uint32_t count;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < least);
}

TW_DEVICE void count_up(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

}  // namespace tilewright
