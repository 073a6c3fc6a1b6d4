// What warp specialisation needs from sm_80 on: a warp's uniform index, named barriers, and mbarriers in shared memory.
#pragma once

#include "arch/shared_memory_sm80.cuh"

namespace tilewright {

// The first lane's value. The compiler knows it to be the same across the warp, so what depends on it stays in uniform
// registers.
TW_DEVICE int same_in_warp(int value) { return __shfl_sync(0xffffffffu, value, 0); }

TW_DEVICE int warp_index() { return same_in_warp(threadIdx.x / 32); }

// A barrier among `threads` threads of the block. Id 0 belongs to __syncthreads.
TW_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// For the whole block, whose warps may come from different places in the code, which __syncthreads forbids.
TW_DEVICE void sync_block_across_roles() { asm volatile("barrier.sync 1;" ::: "memory"); }

// Counts arrivals. On Hopper it is also a Barrier, whose class cannot be compiled for older chips.
struct ArrivalBarrier {
  uint64_t state;

  TW_DEVICE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  TW_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The arrival counts once this thread's copy_async calls have completed.
  TW_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Whether wait() would return at once.
  TW_DEVICE bool has_passed(uint32_t phase) {
    uint32_t passed;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                 : "=r"(passed)
                 : "r"(shared_address(this)), "r"(phase)
                 : "memory");
    return passed;
  }

  TW_DEVICE void wait(uint32_t phase) {
#if __CUDA_ARCH__ >= 900
#define TW_POLL "try_wait"
#else
#define TW_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." TW_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(shared_address(this)),
                 "r"(phase)
                 : "memory");
#undef TW_POLL
  }
};

}  // namespace tilewright
