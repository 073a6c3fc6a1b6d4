// Which tiles and which schedule a call gets on a GPU, and why.
#pragma once

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

#include "kernels/attention/ranges.h"
#include "kernels/attention/tile_sizes.h"
#include "kernels/common/casts.h"
#include "runtime/report.h"

namespace tilewright::attention {

inline void require_half_precision(const Layout& layout) {
  if (element_bytes(layout.dtype) == 2) return;
  throw std::runtime_error(std::string("attention: q must be bfloat16 or float16 on a GPU, got ") +
                           dtype_name(layout.dtype));
}

// The most heads of `bytes` each that fit that share of L2, as a power of two and at least one.
inline int heads_in_l2(int64_t bytes, int percent, const DeviceInfo& device) {
  const int64_t room = int64_t{device.l2_bytes} * percent / 100;
  return std::bit_floor<uint64_t>(larger<int64_t>(room / larger<int64_t>(bytes, 1), 1));
}

struct Plan {
  Kernel kernel;
  Dims dims;
  Schedule schedule;
  int blocks;
  int splits = 1;  // of each item's keys
  bool roomy = false;
};

// Hopper's blocks stay and take item after item. The others take one each.
inline Plan plan_for(Kernel kernel, Dims dims, const Layout& layout, Schedule schedule, const DeviceInfo& device) {
  const int64_t items = schedule.count_items(layout);
  check_tile_count(items);
  schedule.items = items;
  schedule.swizzle.width =
      at_most(int64_t{layout.batch} * layout.query_heads / schedule.heads_per_item, schedule.swizzle.width);
  return {kernel, dims, schedule, kernel == Kernel::kHopper ? at_most(items, device.sm_count) : schedule.items};
}

inline Kernel training_kernel(const Layout& layout, const DeviceInfo& device) {
  return device.hopper_kernels && !layout.dropout.on() ? Kernel::kHopper : Kernel::kPortable;
}

// Swizzle groups would end on long items. So the last rounds are one wider group that takes the longest first.
inline int closing_width(const Layout& layout, const Schedule& schedule, int rounds, const DeviceInfo& device) {
  const int64_t heads = int64_t{layout.batch} * (layout.query_heads / schedule.heads_per_item);
  const int64_t blocks = schedule.count_items(layout) / heads;
  return at_most(heads, larger<int64_t>(rounds * device.sm_count / blocks, 1));
}

// The longest items come first. Swizzle groups hold K and V, at 2 bytes an element.
inline Plan plan_by_queries(Kernel kernel, Dims dims, Tile tile, const Layout& layout, const DeviceInfo& device) {
  Schedule schedule{tile};
  schedule.descending = layout.reach.right <= layout.reach.left;
  const int64_t head_bytes = int64_t{layout.max_keys} * (layout.dim + layout.value_dim) * 2;
  int percent = 80;
  if (schedule.descending && !layout.packed()) {
    // With a closing group to even out the end, the others can leave room for two at a time, and for the copy that
    // each half of L2 keeps of what it reads.
    schedule.swizzle.closing_width = closing_width(layout, schedule, 3, device);
    percent /= 4;
  }
  schedule.swizzle.width = at_most(int64_t{layout.group()} * heads_in_l2(head_bytes, percent, device), INT32_MAX);
  return plan_for(kernel, dims, layout, schedule, device);
}

inline Plan training_plan(const Layout& layout, const DeviceInfo& device) {
  const Kernel kernel = training_kernel(layout, device);
  const Dims dims = padded_dims(layout, kernel);
  if (kernel == Kernel::kHopper)
    return plan_by_queries(kernel, dims, hopper_forward_tile(layout, dims.values), layout, device);
  const bool extras = layout.has_extras(), roomy = has_room(device) && has_roomy_forward(dims.keys, extras);
  Plan plan =
      plan_by_queries(kernel, dims, portable_forward_tile(dims.keys, device.amd, extras, roomy), layout, device);
  plan.roomy = roomy;
  return plan;
}

inline Plan grad_queries_plan(const Layout& layout, Dims dims, const DeviceInfo& device) {
  return plan_by_queries(Kernel::kHopper, dims, grad_queries_tile(dims.keys), layout, device);
}

// The most keys that `queries` neighbouring queries see.
inline int keys_in_reach(const Layout& layout, int queries) {
  return smaller(layout.max_keys, layout.reach.left + smaller(layout.reach.right, layout.max_queries) + queries);
}

// An item takes as many heads of a group as the tile's rows hold, so that they share one reading of K and V.
inline Schedule by_groups(const Layout& layout, Tile tile) {
  Schedule schedule{tile};
  schedule.heads_per_item = smaller(layout.group(), schedule.tile.queries);
  while (layout.group() % schedule.heads_per_item) --schedule.heads_per_item;
  schedule.tile.queries /= schedule.heads_per_item;
  schedule.swizzle.width = INT32_MAX;
  return schedule;
}

inline Plan decoding_plan(const Layout& layout, const DeviceInfo& device, bool in_step = false) {
  const Dims dims = padded_dims(layout, Kernel::kDecoding);
  const Schedule schedule = by_groups(layout, decoding_tile(dims.keys, device.amd));
  Plan plan = plan_for(Kernel::kDecoding, dims, layout, schedule, device);

  // Splits fill the GPU once. Long ones are cut further, so that the last round is short and unequal lengths even out.
  // Items that need a second round anyway are cut shorter still.
  const int fewest_keys = in_step ? 128 : 256;
  constexpr int kRounds = 4;
  const int room = device.sm_count * decoding_blocks(dims.keys), items = plan.schedule.items;
  const int long_keys = items > room ? 1024 : 2048;
  const int keys = keys_in_reach(layout, schedule.tile.queries);
  const int wanted = larger(room / items, smaller<int>(ceil_div(int64_t{kRounds} * room, items), keys / long_keys));
  plan.splits = larger(smaller(wanted, keys / fewest_keys), 1);
  plan.blocks *= plan.splits;
  return plan;
}

// ---- Batch invariance. Each row walks its keys from first to last, in blocks of one size whichever kernel it meets.

// Those of the quickest prefill that the decoding kernel has the registers to follow.
inline int invariant_keys(const Layout& layout, const DeviceInfo& device) {
  const int dim = padded_dims(layout, Kernel::kDecoding).keys;
  return device.hopper_kernels && dim <= 128 ? hopper_forward_keys(dim) : decoding_tile(dim, false).keys;
}

inline constexpr Tile kTwoPassTile{8, 128};
inline constexpr int kTwoPassFeatures = 64, kTwoPassRowBytes = 576;

// The most that an item can have. Its keys may start anywhere in one.
inline int two_pass_blocks(const Layout& layout, const Schedule& schedule) {
  return ceil_div(keys_in_reach(layout, schedule.tile.queries), kTwoPassTile.keys) + 1;
}

// Each split of decoding leaves an output and an lse in float32, and the first of two passes its scores.
inline int64_t forward_workspace_bytes(const Layout& layout, const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  if (plan.kernel == Kernel::kTwoPasses) {
    const int64_t rows = int64_t{schedule.items} * schedule.tile.queries * schedule.heads_per_item;
    return rows * two_pass_blocks(layout, schedule) * kTwoPassRowBytes;
  }
  return plan.splits > 1 ? layout.statistics() * plan.splits * (layout.value_dim + 1) * 4 : 0;
}

inline Plan two_pass_plan(const Layout& layout, Dims dims, const DeviceInfo& device) {
  constexpr int kBlocksPerSm = 24;  // a few rounds of them
  Schedule schedule = by_groups(layout, kTwoPassTile);
  schedule.tile.queries = layout.has_runs() ? 1 : std::clamp(layout.max_queries, 1, schedule.tile.queries);
  Plan plan = plan_for(Kernel::kTwoPasses, dims, layout, schedule, device);
  plan.splits = std::clamp(kBlocksPerSm * device.sm_count / plan.blocks, 1, two_pass_blocks(layout, schedule));
  plan.blocks *= plan.splits;
  return plan;
}

inline Plan invariant_plan(const Layout& layout, const DeviceInfo& device) {
  const Dims dims = padded_dims(layout, Kernel::kDecoding);
  const int keys = invariant_keys(layout, device);
  if (layout.max_queries > 32 && !layout.key_offsets) {
    DeviceInfo lesser = device;
    if (dims.keys > 128) lesser.hopper_kernels = false, lesser.shared_bytes = 0;
    const Plan plan = training_plan(layout, lesser);
    if (plan.schedule.tile.keys == keys && (plan.kernel == Kernel::kHopper || !layout.has_runs())) return plan;
  }
  const Plan whole = plan_for(Kernel::kDecoding, dims, layout,
                              by_groups(layout, {decoding_tile(dims.keys, false).queries, keys}), device);
  // Two passes pay for few rows, where one block for each item would leave memory idle for long.
  constexpr int64_t kMostScoreBytes = 256 << 20;
  const bool few_rows =
      layout.max_queries == 1 || int64_t{layout.max_queries} * layout.group() <= 2 * kTwoPassTile.queries;
  const int64_t items = int64_t{layout.sequences} * layout.key_heads;
  if (!few_rows || 3 * items > 2 * device.sm_count || keys_in_reach(layout, 1) <= 2 * kTwoPassTile.keys) return whole;
  const Plan two_passes = two_pass_plan(layout, dims, device);
  return forward_workspace_bytes(layout, two_passes) <= kMostScoreBytes ? two_passes : whole;
}

// ---- The forward pass's choice, and the backward pass.

// Decoding is for queries that would leave most of a tile empty, or most of the GPU idle over long keys. It has no
// registers for dropout.
inline Plan forward_plan(const Layout& layout, const DeviceInfo& device, bool in_step = false) {
  if (layout.invariant) return invariant_plan(layout, device);
  if (layout.dropout.on()) return training_plan(layout, device);
  if (layout.max_queries <= 32) return decoding_plan(layout, device, in_step);
  const Plan plan = training_plan(layout, device);
  const bool idle = layout.max_queries <= 128 && keys_in_reach(layout, layout.max_queries) >= 2048 &&
                    plan.schedule.items <= device.sm_count / 2;
  return idle ? decoding_plan(layout, device) : plan;
}

// Float32 accumulators are kept, and sent, in slabs of so many features.
inline constexpr int kSlabCols = 64;
inline constexpr int kSlabRowMultiple = 8;  // for the bands of accumulators.cuh

struct BackwardPlan : Plan {
  int parts;  // the items that share a key block, and add to its dK and dV in head order
  CounterIndex query_counters;
  CounterIndex key_counters;

  // The workspace, in 4-byte words.
  int64_t statistics;
  int64_t dq_accumulator;
  int64_t dkv_accumulator;
  int64_t dq_semaphores;
  int64_t dkv_semaphores;

  int64_t workspace_bytes() const {
    return 4 * (2 * statistics + dq_accumulator + dkv_accumulator + dq_semaphores + dkv_semaphores + 2);
  }

  // Whether dQ has a kernel of its own, and so no accumulator.
  bool two_passes() const { return kernel == Kernel::kHopper && dims.values > 128; }
  // Whether TMA adds to the accumulators, in RowOrder. Otherwise warps add from registers, in LaneOrder.
  bool adds_by_tma() const { return kernel == Kernel::kHopper && !two_passes(); }
};

// An item that takes its whole group loads K and V once, and accumulates dK and dV in registers. But too few items
// leave SMs idle, and long ones of unequal lengths drift further apart than L2 can bridge.
inline void share_heads(Schedule& schedule, const Layout& layout, int most_steps, int fewest_items) {
  const int seen_by = smaller(layout.max_queries, layout.reach.left + layout.reach.right + schedule.tile.keys);
  int& sharing = schedule.heads_per_item;
  sharing = std::clamp(most_steps / larger(ceil_div(seen_by, schedule.tile.queries), 1), 1, layout.group());
  while (sharing > 1 && (layout.group() % sharing || schedule.count_items(layout) < fewest_items)) --sharing;
}

// Without dQ no item waits for another, so the longest come first. Neighbours that walk down from the last query
// block stay abreast, and share what they read without much of L2.
inline Schedule grad_keys_schedule(const Layout& layout, Tile tile, const DeviceInfo& device) {
  Schedule schedule{tile, true};
  share_heads(schedule, layout, INT32_MAX, 3 * device.sm_count);
  schedule.descending = layout.reach.right > layout.reach.left;
  schedule.walks_down = true;
  schedule.swizzle.width = 4;
  if (layout.reach.right < layout.reach.left && !layout.packed())
    schedule.swizzle.closing_width = closing_width(layout, schedule, 2, device);
  return schedule;
}

inline Schedule backward_schedule(const Layout& layout, Kernel kernel, Tile tile, int dim, bool deterministic,
                                  const DeviceInfo& device) {
  const bool hopper = kernel == Kernel::kHopper;
  Schedule schedule{tile, true};
  const Overrides& overrides = device.overrides;
  const Reach reach = layout.reach;
  const int blocks = ceil_div(layout.max_keys, schedule.tile.keys);
  const bool windowed = reach.left < layout.max_keys - 1, planned = overrides.descending < 0;
  const bool masked = layout.ranged() || windowed || reach.right < layout.max_queries - 1;
  // Ranges without a window are most often causal all the same.
  const bool first_is_longest = masked && (layout.ranged() ? reach.right <= reach.left : reach.right < reach.left);
  const bool may_chain = hopper && planned && first_is_longest && !windowed && !layout.ranged() && blocks > 2;

  // Most packed sequences are much shorter than the longest.
  const int most_steps = 128 * (may_chain && layout.packed() ? 4 : 1);
  share_heads(schedule, layout, first_is_longest ? most_steps : INT32_MAX, (may_chain ? 3 : 6) * device.sm_count);
  const int sharing = schedule.heads_per_item;

  // Q and dO take 2 bytes an element, and dQ's accumulator 4. Where items follow each other quickly, their K, V and
  // gradients crowd those out.
  const int64_t head_bytes = int64_t{layout.max_queries} * (layout.dim * 6 + layout.value_dim * 2);
  int width = heads_in_l2(head_bytes, hopper && (masked || layout.max_queries <= 4096) ? 33 : 80, device) / sharing;
  if (may_chain && sharing > 1) {
    // Descending items would keep all their heads' dQ in L2 at once. In a chain only the steps between one item and the
    // next count, and the width of a swizzle group sets how many those are.
    schedule.walks_down = true;
    schedule.group_items = larger(device.l2_bytes / (64 * 8 * dim * sharing), 1);
    width = blocks > 8 ? schedule.group_items / blocks : 8;  // short chains are over before they spread
  } else {
    // Under a mask, descending key blocks start on the diagonal, each already ahead of the one that waits for it.
    // Without semaphores nothing waits, and the longest items should come first.
    schedule.descending = planned ? masked && (deterministic || !first_is_longest) : overrides.descending;
  }
  if (overrides.swizzle_heads > 0) width = overrides.swizzle_heads / sharing, schedule.group_items = 0;
  schedule.swizzle.width = larger(width, 1);
  // Under a window, a closing chain of items that share heads would spread further than L2 can bridge.
  if (planned && first_is_longest && !layout.packed() && !(windowed && sharing > 1)) {
    const int rounds = schedule.walks_down && blocks < 16 ? 1 : 2;
    schedule.swizzle.closing_width = closing_width(layout, schedule, rounds, device);
    if (schedule.walks_down) schedule.swizzle.even_out(layout.batch * (layout.query_heads / sharing));
  }
  return schedule;
}

inline BackwardPlan backward_plan(const Layout& layout, bool deterministic, bool capped, const DeviceInfo& device) {
  const Kernel kernel = training_kernel(layout, device);
  Dims dims = padded_dims(layout, kernel);
  // The kernel for 96 features has no cap, and MLA's lacks the registers for one.
  if (capped) dims.keys = dims.values = round_up(dims.keys, kSlabCols);
  const int dim = round_up(dims.keys, kSlabCols);  // of every accumulator
  const bool hopper = kernel == Kernel::kHopper,
             roomy = !hopper && has_room(device) && has_roomy_backward(dim, layout.has_extras());
  const Tile tile = hopper ? hopper_backward_tile(dims.values) : portable_backward_tile(dim, device.amd, roomy);
  BackwardPlan plan{};
  plan.kernel = kernel, plan.dims = dims;
  const Schedule schedule = plan.two_passes() ? grad_keys_schedule(layout, tile, device)
                                              : backward_schedule(layout, kernel, tile, dim, deterministic, device);
  static_cast<Plan&>(plan) = plan_for(kernel, dims, layout, schedule, device);
  plan.roomy = roomy;
  const int64_t query_heads = int64_t{layout.batch} * layout.query_heads, key_heads = query_heads / layout.group();
  plan.parts = layout.group() / plan.schedule.heads_per_item;
  plan.query_counters = CounterIndex::for_queries(layout, tile);
  plan.key_counters = CounterIndex::for_keys(layout, tile);
  plan.statistics = layout.statistics();
  if (!plan.two_passes()) {
    plan.dq_accumulator = round_up(plan.statistics, kSlabRowMultiple) * dim;
    plan.dq_semaphores = deterministic ? query_heads * plan.query_counters.slots : 0;
  }
  if (plan.parts > 1) {
    plan.dkv_accumulator = 2 * round_up(key_heads * layout.key_rows, kSlabRowMultiple) * dim;
    plan.dkv_semaphores = 2 * key_heads * plan.key_counters.slots * (dim / kSlabCols);
  }
  return plan;
}

inline void describe(const Plan& plan, int64_t workspace_bytes, Report& report) {
  constexpr const char* kKernels[] = {"_sm90", "_portable", "_decoding", "_two_passes"};
  const Schedule& schedule = plan.schedule;
  report.kernel(report.step + std::string(kKernels[static_cast<int>(plan.kernel)]));
  report.grid(schedule.tile.queries, schedule.tile.keys, plan.blocks, workspace_bytes);
  report.set("section_heads", schedule.swizzle.width * schedule.heads_per_item).set("splits", plan.splits);
}

inline void describe(const Forward& problem, const DeviceInfo& device, Report& report) {
  require_half_precision(problem.layout);
  const Plan plan = forward_plan(problem.layout, device, problem.in_step);
  describe(plan, forward_workspace_bytes(problem.layout, plan) + RangeTables::bytes(problem.layout, false), report);
}

inline void describe(const Backward& problem, const DeviceInfo& device, Report& report) {
  const BackwardPlan plan = backward_plan(problem.layout, problem.deterministic, problem.softcap > 0, device);
  describe(plan, plan.workspace_bytes() + RangeTables::bytes(problem.layout, true), report);
}

}  // namespace tilewright::attention
