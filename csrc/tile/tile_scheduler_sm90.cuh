// Dynamic scheduling for persistent kernels. One thread per cluster claims items from a counter in global memory,
// decodes them, and sends the work to every warp of the cluster's blocks through shared memory.
//
// SMs get unequal shares of the bandwidth, so equal shares of the work would leave a slow tail.
#pragma once

#include "arch/pdl.cuh"
#include "tile/pipeline_sm90.cuh"

namespace tilewright {

// Lives in shared memory.
template <class Work>
struct WorkQueue {
  static_assert(sizeof(Work) % sizeof(int4) == 0 && alignof(Work) == alignof(int4));
  static constexpr int kSlots = 8;

  Work slots[kSlots];
  Pipeline<kSlots> pipeline;

  // `receivers` counts, over the cluster, the warps and single threads that receive.
  TW_DEVICE void initialise(int receivers) { pipeline.initialise(receivers); }

  // The next work, which stays in place until it is popped.
  TW_DEVICE const Work& peek(const PipelineState& position) {
    pipeline.wait_full(position);
    return slots[position.stage];
  }

  template <bool kWholeWarp = true>
  TW_DEVICE void pop(PipelineState& position) {
    if constexpr (kWholeWarp) __syncwarp();
    for (int arrival = 0; arrival < (kWholeWarp ? 1 : kWarpArrivals); ++arrival)
      pipeline.empty[position.stage].arrive(0, !kWholeWarp || arrives_for_warp());
    position.advance(kSlots);
  }

  template <bool kWholeWarp>
  TW_DEVICE Work receive(PipelineState& position) {
    const Work work = peek(position);
    pop<kWholeWarp>(position);
    return work;
  }

  // For one thread, to its own block.
  TW_DEVICE void send(const Work& work, PipelineState& position) {
    pipeline.wait_empty(position);
    slots[position.stage] = work;
    pipeline.full[position.stage].arrive();
    position.advance(kSlots);
  }
};

// For one thread of the cluster's first block.
template <class Work>
class TileScheduler {
 public:
  TW_DEVICE TileScheduler(WorkQueue<Work>& queue, int cluster, uint32_t worker, uint32_t workers, uint32_t* counter)
      : queue_(queue), cluster_(cluster), worker_(worker), workers_(workers), counter_(counter) {}

  // The next item for this worker; the caller knows where they end. It waits until the last one has begun, or with
  // `lookahead` the work sent so many places before that: a worker that ran further ahead would hoard the last items.
  TW_DEVICE uint32_t claim(int lookahead = 0) {
    if (sent_ < 0) {
      sent_ = 0;
      return worker_;
    }
    if (!counter_) return workers_;
    if (sent_ > 0 && sent_ + lookahead <= kSlots) {
      const int stage = item_start_.stage - lookahead;
      queue_.pipeline.empty[stage < 0 ? stage + kSlots : stage].wait(item_start_.phase ^ (stage < 0));
    }
    item_start_ = position_;
    sent_ = 0;
    pdl_wait();
    return workers_ + atomicAdd(counter_, 1);
  }

  TW_DEVICE void send(const Work& work) {
    ++sent_;
    if (cluster_ == 1) return queue_.send(work, position_);  // st.async is defined only for clusters of several blocks
    queue_.pipeline.wait_empty(position_);
    Barrier& full = queue_.pipeline.full[position_.stage];
    int4 parts[sizeof(Work) / sizeof(int4)];
    memcpy(parts, &work, sizeof(Work));
    for (int rank = 0; rank < cluster_; ++rank) {
      full.arrive_and_expect_tx(sizeof(Work), rank, true);
#pragma unroll
      for (int part = 0; part < sizeof(Work) / sizeof(int4); ++part) {
        send_to_block(rank, reinterpret_cast<int4*>(&queue_.slots[position_.stage]) + part, parts[part], full);
      }
    }
    position_.advance(kSlots);
  }

 private:
  static constexpr int kSlots = WorkQueue<Work>::kSlots;

  WorkQueue<Work>& queue_;
  int cluster_;
  uint32_t worker_;
  uint32_t workers_;
  uint32_t* counter_;
  PipelineState position_;
  PipelineState item_start_;
  int sent_ = -1;  // since the last claim
};

}  // namespace tilewright
