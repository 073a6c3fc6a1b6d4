// What Hopper's two kernels whose item is a key block share: their inputs in shared memory, and the warps that load
// them.
#pragma once

#include "kernels/attention/semaphore.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/attention/tiles_sm90.cuh"
#include "tile/tile_scheduler_sm90.cuh"

namespace tilewright::attention {

inline constexpr int kConsumerWarps = 8, kBackwardThreads = 3 * kWarpgroupThreads;

// The mask of a warp's keys under ranges. It knows the queries that see them all, so that a step reads no table.
struct KeyStripMask : RangeMask {
  Span shown_queries;

  TW_DEVICE KeyStripMask(const RangeMask& mask, int key) : RangeMask(mask) {
    const Span shown = queries_of_all({key, key + kFragment});
    shown_queries = {same_in_warp(shown.begin), same_in_warp(shown.end)};
  }

  TW_DEVICE bool shows_all(Span query_rows, Span) const { return shown_queries.covers(query_rows); }
};

TW_DEVICE Mask strip_mask(const Mask& mask, int) { return mask; }
TW_DEVICE KeyStripMask strip_mask(const RangeMask& mask, int key) { return {mask, key}; }

template <int kDim, int kValueDim, bool kExtras>
struct BackwardInputs {
  using StripMask = std::conditional_t<kExtras, KeyStripMask, Mask>;
  static constexpr int kQueries = hopper_backward_tile(kValueDim).queries, kKeys = hopper_backward_tile(kValueDim).keys;
  static constexpr int kStages = 2;
  // MLA's tiles leave room for only one of dS, and one of results. Its dK and dV leave few registers too.
  static constexpr bool kCrowded = kDim != kValueDim;
  // They alternate at the semaphores of dQ, while the GEMMs go on.
  static constexpr int kWriters = kValueDim > 128 ? 0 : 2;
  // The producers get the rest. With MLA they spill a few, off the critical path.
  static constexpr int kConsumerRegisters = kCrowded ? 240 : kWriters ? 232 : 224;

  struct Call : BackwardCall {
    HeadsMap<kQueries> q, grad_out;
    HeadsMap<kKeys> k, v;

    Call(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace)
        : BackwardCall(problem, plan, workspace),
          q(problem.q, layout.dtype, layout.dim),
          grad_out(problem.grad_out, layout.dtype, layout.value_dim),
          k(problem.k, layout.dtype, layout.dim),
          v(problem.v, layout.dtype, layout.value_dim) {}
  };

  // A kernel's shared memory derives from Tiles, its own tiles and Signals, in this order, which leaves no gaps.
  struct Tiles {
    SharedTile<kKeys, kDim> k;
    SharedTile<kKeys, kValueDim> v;
    SharedTile<kQueries, kDim> q[kStages];
    SharedTile<kQueries, kValueDim> grad_out[kStages];
  };

  struct Signals {
    float log2_totals[kStages][kQueries], deltas[kStages][kQueries];
    Pipeline<1> key_pipeline;
    Pipeline<kStages> query_pipeline;
    WorkQueue<Item> queue;

    TW_DEVICE void initialise() {
      key_pipeline.initialise(kConsumerWarps);
      query_pipeline.initialise(kConsumerWarps, 1 + 32);
      queue.initialise(kConsumerWarps + 1 + kWriters);
    }
  };

  // Calls body(query block, head).
  template <class Body>
  TW_DEVICE static void for_each_step(const Call& call, const Item& item, Body&& body) {
    const int heads = call.plan.schedule.heads_per_item;
#pragma unroll 1
    for (Walk at; at.step < item.partners && at.head < heads; at.advance(item.walks_down, item.partners, heads))
      body(item.partner(at.step), item.head + at.head);
  }

  // The same steps for a consumer warp, whose keys start at `row` of the block. Calls body(mask, query, key).
  template <class Body>
  TW_DEVICE static void walk(const Call& call, const Item& item, int partners, int row, Body&& body) {
    const Sequence sequence{kExtras ? same_in_warp(item.sequence.batch) : 0, 0, same_in_warp(item.sequence.queries), 0,
                            same_in_warp(item.sequence.keys)};
    const int key = same_in_warp(item.block) * kKeys + row;
    const StripMask mask = strip_mask(call.layout.template mask<kExtras>(sequence), key);
    const int first = same_in_warp(item.partner(0)) * kQueries;
    const int stride = same_in_warp(item.walks_down) ? -kQueries : kQueries;
    const int heads = call.plan.schedule.heads_per_item;
#pragma unroll 1
    for (Walk at; at.step < partners && at.head < heads; at.advance(stride < 0, partners, heads))
      body(mask, first + at.step * stride, key);
  }

  // Claims each item as late as it can: one that is claimed and not started holds up those that wait for it.
  TW_DEVICE static void load_queries(const Call& call, Tiles& tiles, Signals& signals) {
    const Workspace& workspace = call.workspace;
    const int lane = threadIdx.x % 32;
    const uint32_t items = call.items();
    PipelineState in_queue, at;
    while (true) {
      const uint32_t number = same_in_warp(lane == 0 ? atomicAdd(workspace.claimed, 1) : 0);
      Item item = Item::end();
      if (number < items && !call.plan.schedule.template find<kExtras>(call.layout, number, item)) continue;
      if (lane == 0) signals.queue.send(item, in_queue);
      if (item.is_end()) return;

      for_each_step(call, item, [&](int block, int head) {
        const HeadRows rows = query_rows(item.sequence, head, block * kQueries);
        Barrier& loaded = signals.query_pipeline.full[at.stage];
        signals.query_pipeline.wait_empty(at);
        if (cute::elect_one_sync()) {
          loaded.arrive_and_expect_tx(tiles.q[0].kBytes + tiles.grad_out[0].kBytes);
          call.q.load(tiles.q[at.stage], rows, loaded);
          call.grad_out.load(tiles.grad_out[at.stage], rows, loaded);
        }
        // Rows past the end are zeros throughout, and so add nothing although their weights are 1.
        const int64_t first = call.layout.statistic_index(rows.batch, rows.first, head);
#pragma unroll
        for (int base = 0; base < kQueries; base += 32) {
          const int row = base + lane;
          const int64_t index = first + smaller(row, rows.count - 1);
          start_copy<4>(&signals.log2_totals[at.stage][row], workspace.log2_totals + index, row < rows.count);
          start_copy<4>(&signals.deltas[at.stage][row], workspace.deltas + index, row < rows.count);
        }
        reinterpret_cast<ArrivalBarrier&>(loaded).arrive_after_copies();
        at.advance(kStages);
      });
    }
  }

  TW_DEVICE static void load_keys(const Call& call, Tiles& tiles, Signals& signals) {
    PipelineState in_queue, at;
    for (Item item; !(item = signals.queue.template receive<false>(in_queue)).is_end();) {
      if (item.partners == 0) continue;
      const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kKeys);
      if constexpr (kDim == 64) {  // wider ones would only hold up the queries that are needed sooner
        call.k.template prefetch<kDim>(rows);
        call.v.template prefetch<kValueDim>(rows);
      }
      Barrier& loaded = signals.key_pipeline.begin_loads(at, tiles.k.kBytes + tiles.v.kBytes);
      call.k.load(tiles.k, rows, loaded);
      call.v.load(tiles.v, rows, loaded);
      at.advance(1);
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    backward_sm90(const __grid_constant__ typename Kernel::Parameters call) {
  auto& shared = block_shared<typename Kernel::Shared>();
  if (threadIdx.x == 0) shared.initialise();
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  constexpr int kRegisters = Kernel::Inputs::kConsumerRegisters;
  const int warp = warp_index();
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<3 * 168 - 2 * kRegisters>();
    if (warp == 0) {
      Kernel::Inputs::load_queries(call, shared, shared);
    } else if (cute::elect_one_sync()) {
      if (warp == 1) return Kernel::Inputs::load_keys(call, shared, shared);
      if constexpr (Kernel::Inputs::kWriters > 0) typename Kernel::Writer(call, shared, warp - 2).run();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kRegisters>();
    Kernel::consume(call, shared, warp - 4);
  }
}

template <class Kernel>
void launch_backward_kernel(const typename Kernel::Parameters& call, Gpu& gpu) {
  launch<backward_sm90<Kernel>>(
      gpu, {dim3(call.plan.blocks), kBackwardThreads, sizeof(typename Kernel::Shared), 1, true}, call);
}

}  // namespace tilewright::attention
