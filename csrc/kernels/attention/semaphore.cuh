// The semaphores that order the backward pass's additions to dQ, and to a dK and dV that several items share.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/attention/launchers.cuh"
#include "tile/mma.cuh"

namespace tilewright::attention {

// Guards one addition to some rows of a GlobalAccumulator, which `order` others precede. Without a counter, the order
// is free.
struct Semaphore {
  HeadRows rows;
  uint32_t* counter;
  int order;

  // Whether it stores where the others add.
  TW_DEVICE bool first() const { return counter && order == 0; }

  // One thread calls each of these for its block.
  TW_DEVICE void acquire() const {
    if (counter && order > 0) wait_for_count(counter, order);
  }
  TW_DEVICE void release() const {
    if (counter) count_up(counter);
  }
};

// What every backward kernel is launched with.
struct BackwardCall {
  Layout layout;
  BackwardPlan plan;
  Workspace workspace;
  float scale;
  Scoring scoring;

  BackwardCall(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace)
      : layout(problem.layout),
        plan(plan),
        workspace(workspace),
        scale(problem.scale),
        scoring(Scoring::of(problem.scale, problem.softcap)) {}

  TW_DEVICE uint32_t items() const {
    return !workspace.bounds_valid || *workspace.bounds_valid ? plan.schedule.items : 0;
  }

  template <bool kExtras>
  TW_DEVICE Semaphore dq_semaphore(const Item& item, Tile tile, int block, int head) const {
    uint32_t* counter = workspace.dq_semaphores;
    if (counter) counter += plan.query_counters.of(item, head, item.sequence.query_begin, tile.queries, block);
    return {query_rows(item.sequence, head, block * tile.queries), counter,
            item.order(layout.mask<kExtras>(item.sequence), tile, block)};
  }

  // A key block has a counter for each slab of dV and of dK. A kernel that adds them all at once uses the first.
  TW_DEVICE Semaphore dkv_semaphore(const Item& item, Tile tile, int slab = 0) const {
    const int64_t block = plan.key_counters.of(item, item.key_head, item.sequence.key_begin, tile.keys, item.block);
    return {key_rows(item.sequence, item.key_head, item.block * tile.keys),
            workspace.dkv_semaphores + block * 2 * ceil_div(plan.dims.keys, kSlabCols) + slab,
            item.head / plan.schedule.heads_per_item % plan.parts};
  }
};

// Adds a warp's strip of kCols, which starts at `row` of the semaphore's and lies within one slab.
template <int kCols>
TW_DEVICE void add_strip(const float* values, const GlobalAccumulator& accumulator, const Semaphore& semaphore, int row,
                         int col) {
  using Lanes = FragmentLayout;
  row += Lanes::row(0);
  const int64_t row_index =
      accumulator.row_index(semaphore.rows.batch, semaphore.rows.first + row, semaphore.rows.head);
  float* const first = LaneOrder::row(accumulator, col / kSlabCols, row_index) +
                       LaneOrder::offset(Lanes::peer(), col % kSlabCols / kFragment * (kFragment / Lanes::kPeers));
  const auto for_each_run = [&](auto&& body) {
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      if (row + 8 * own_row >= semaphore.rows.count) break;
#pragma unroll
      for (int own_col = 0; own_col < kCols / Lanes::kPeers; own_col += kAddedAtOnce) {
        float run[kAddedAtOnce];
#pragma unroll
        for (int index = 0; index < kAddedAtOnce; ++index) run[index] = values[Lanes::index(own_row, own_col + index)];
        body(first + own_row * 8 * kSlabCols + LaneOrder::offset(0, own_col), run);
      }
    }
  };
  if (semaphore.first()) {
    for_each_run([](float* to, const auto& run) { store_floats(to, run); });
  } else {
    for_each_run([](float* to, const auto& run) { red_add(to, run); });
  }
}

}  // namespace tilewright::attention
