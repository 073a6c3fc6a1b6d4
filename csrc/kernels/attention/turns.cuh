// How an item of the backward pass adds to sums that other items share, in a fixed order.
#pragma once

#include "device/counters.cuh"
#include "device/fragments.cuh"
#include "kernels/attention/launchers.cuh"

namespace tilewright::attention {

// One addition to some rows of Sums. Without a counter, the order is free.
struct Turn {
  HeadRows rows;
  uint32_t* counter;
  int ticket;

  // Whether it stores where the others add.
  TW_DEVICE bool first() const { return counter && ticket == 0; }

  // One thread calls each of these for its block.
  TW_DEVICE void await() const {
    if (counter && ticket > 0) wait_for_count(counter, ticket);
  }
  TW_DEVICE void pass_on() const {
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

  TW_DEVICE Turn query_turn(const Item& item, Tile tile, int block, int head) const {
    uint32_t* counter = workspace.query_tickets;
    if (counter) counter += plan.query_counters.of(item, head, item.sequence.query_begin, tile.queries, block);
    return {query_rows(item.sequence, head, block * tile.queries), counter,
            item.ticket(layout.mask(item.sequence), tile, block)};
  }

  // A key block has a counter for each slab of dV and of dK. A kernel that adds them all at once uses the first.
  TW_DEVICE Turn key_turn(const Item& item, Tile tile, int slab = 0) const {
    const int64_t block = plan.key_counters.of(item, item.key_head, item.sequence.key_begin, tile.keys, item.block);
    return {key_rows(item.sequence, item.key_head, item.block * tile.keys),
            workspace.key_tickets + block * (2 * plan.dim / kSlabCols) + slab,
            item.head / plan.schedule.heads_per_item % plan.parts};
  }
};

// Adds a warp's strip of kCols, which starts at `row` of the turn and lies within one slab.
template <int kCols>
TW_DEVICE void add_strip(const float* values, const Sums& sums, const Turn& turn, int row, int col) {
  using Lanes = FragmentLayout;
  row += Lanes::row(0);
  const int lane_col = col % kSlabCols + Lanes::first_col(), tensor_row = turn.rows.first + row;
  float* const line = sums.at(col / kSlabCols, turn.rows.batch, tensor_row, turn.rows.head);
  const int first = stored_run(tensor_row, lane_col / 8) * 8 + lane_col % 8;
  const auto for_each_pair = [&](auto&& body) {
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      if (row + 8 * own_row >= turn.rows.count) break;
#pragma unroll
      for (int own_col = 0; own_col < kCols / Lanes::kPeers; own_col += 2) {
        const int run_col = own_col / Lanes::kRun * Lanes::kPeriod, index = Lanes::index(own_row, own_col);
        body(line + (first ^ run_col % 32) + (run_col / 32 * 32 + own_col % Lanes::kRun + own_row * 8 * kSlabCols),
             values[index], values[index + 1]);
      }
    }
  };
  if (turn.first()) {
    for_each_pair([](float* to, float first, float second) { store_pair(to, first, second); });
  } else {
    for_each_pair([](float* to, float first, float second) { add_pair(to, first, second); });
  }
}

}  // namespace tilewright::attention
