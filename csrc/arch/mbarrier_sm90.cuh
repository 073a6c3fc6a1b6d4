// Hopper's mbarriers, named barriers and proxy fence.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>

#include "arch/mbarrier_sm80.cuh"

namespace tilewright {

inline constexpr int kWarpgroupThreads = 128;

// Counts arrivals and, for TMA, bytes.
using Barrier = cutlass::arch::ClusterTransactionBarrier;

// Counts toward a barrier of sync_threads without waiting for it.
TW_DEVICE void arrive_at_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders this thread's stores to shared memory before later reads by wgmma or TMA.
TW_DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
