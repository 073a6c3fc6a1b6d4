// The mbarriers by which a producer and its consumers pass stages of shared memory to each other.
#pragma once

#include "arch/mbarrier_sm90.cuh"
#include "tile/pipeline_state.cuh"

namespace tilewright {

// One lane arrives for its warp. racecheck does not follow the others' accesses through __syncwarp to that arrival, so
// in a build for it every lane arrives, and a lone thread as often as a warp.
#ifdef TILEWRIGHT_RACECHECK
inline constexpr int kWarpArrivals = 32;
#else
inline constexpr int kWarpArrivals = 1;
#endif

TW_DEVICE bool arrives_for_warp() { return threadIdx.x % 32 < kWarpArrivals; }

template <int kMaxStages>
struct Pipeline {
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

  TW_DEVICE void wait_empty(const PipelineState& at) { empty[at.stage].wait(at.phase ^ 1); }
  // For a whole warp, whose lanes are done with the stage.
  TW_DEVICE void arrive_full(const PipelineState& at) {
    if (threadIdx.x % 32 == 0) full[at.stage].arrive();
  }
  TW_DEVICE void arrive_empty(const PipelineState& at) {
    if (arrives_for_warp()) empty[at.stage].arrive();
  }

  // Waits for room, and returns the barrier on which the stage's `bytes` are to be loaded.
  TW_DEVICE Barrier& begin_loads(const PipelineState& at, int bytes) {
    wait_empty(at);
    full[at.stage].arrive_and_expect_tx(bytes);
    return full[at.stage];
  }

  TW_DEVICE void wait_full(const PipelineState& at) { full[at.stage].wait(at.phase); }
};

}  // namespace tilewright
