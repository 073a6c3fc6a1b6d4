// Hopper's barriers, and the ring of stages that a producer and its consumers pass through them.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>

#include "device/barrier_sm80.cuh"

namespace tilewright {

inline constexpr int kWarpgroupThreads = 128;

// Counts arrivals and, for the copy engine, bytes.
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A barrier among `threads` threads of the block. Id 0 belongs to __syncthreads.
TW_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts toward such a barrier without waiting for it.
TW_DEVICE void arrive_at_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's stores to shared memory before later reads by wgmma or the copy engine.
TW_DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One lane arrives for its warp. racecheck does not follow the others' accesses through __syncwarp to that arrival, so
// in a build for it every lane arrives, and a lone thread as often as a warp.
#ifdef TILEWRIGHT_RACECHECK
inline constexpr int kWarpArrivals = 32;
#else
inline constexpr int kWarpArrivals = 1;
#endif

TW_DEVICE bool arrives_for_warp() { return threadIdx.x % 32 < kWarpArrivals; }

template <int kMaxStages>
struct RingBarriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];

  // For one thread; the block or cluster synchronises afterwards.
  TW_DEVICE void initialise(int consumers, int producers = 1) {
    for (int stage = 0; stage < kMaxStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers * kWarpArrivals);
    }
    cutlass::arch::fence_barrier_init();
  }

  TW_DEVICE void wait_empty(const RingPosition& at) { empty[at.stage].wait(at.phase ^ 1); }
  // For a whole warp, whose lanes are done with the stage.
  TW_DEVICE void arrive_full(const RingPosition& at) {
    if (threadIdx.x % 32 == 0) full[at.stage].arrive();
  }
  TW_DEVICE void arrive_empty(const RingPosition& at) {
    if (arrives_for_warp()) empty[at.stage].arrive();
  }

  // Waits for room, and returns the barrier on which the stage's `bytes` are to be loaded.
  TW_DEVICE Barrier& begin_loads(const RingPosition& at, int bytes) {
    wait_empty(at);
    full[at.stage].arrive_and_expect_tx(bytes);
    return full[at.stage];
  }

  TW_DEVICE void wait_full(const RingPosition& at) { full[at.stage].wait(at.phase); }
};

// Writes 16 bytes to the same shared address in block `rank` of the cluster, and counts them on its
// `barrier`.
TW_DEVICE void send_to_block(int rank, void* destination, const int4& value, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   cute::set_block_rank(shared_address(destination), rank)),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
               "r"(cute::set_block_rank(shared_address(&barrier), rank))
               : "memory");
}

// Dynamic shared memory from its first multiple of 1024 bytes, where the swizzle starts over.
template <class Storage>
TW_DEVICE Storage& aligned_shared() {
  extern __shared__ char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared + (-shared_address(dynamic_shared) & 1023));
}

template <class Storage>
inline constexpr int kAlignedSharedBytes = sizeof(Storage) + 1024;

}  // namespace tilewright
