// cp.async: a thread's asynchronous copies from global to shared memory.
#pragma once

#include "arch/shared_memory_sm80.cuh"

namespace tilewright {

// Fills kBytes (4, 8 or 16) at `address` with `valid_bytes` of `source` and then zeros.
template <int kBytes>
TW_DEVICE void copy_async(uint32_t address, const void* source, int valid_bytes = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(valid_bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(kBytes),
                 "r"(valid_bytes));
  }
}

// Copies kBytes if `present`, and otherwise fills them with zeros. It takes fewer instructions than a count of bytes.
template <int kBytes>
TW_DEVICE void copy_async_if(uint32_t address, const void* source, bool present) {
#define TW_COPY(hints)                                                           \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %3, 0; cp.async." hints \
               " [%0], [%1], %2, absent; }" ::"r"(address),                      \
               "l"(source), "n"(kBytes), "r"(int{present}))
  if constexpr (kBytes == 16) {
    TW_COPY("cg.shared.global.L2::128B");
  } else {
    TW_COPY("ca.shared.global.L2::128B");
  }
#undef TW_COPY
}

TW_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
TW_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace tilewright
