// Which tiles and which schedule a call gets on a GPU, and why.
#pragma once

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

#include "kernels/attention/schedule.h"
#include "kernels/common/casts.h"

namespace tilewright::attention {

// Shorter heads are padded with zeros to one of these.
constexpr int padded_dim(int dim) { return dim <= 64 ? 64 : 128; }

// A warpgroup takes 64 queries. At 64 features the exponentials take as long as the products, and a third warpgroup
// keeps both units busy.
TW_HOST_DEVICE constexpr Tile forward_tile(int dim) { return {dim == 64 ? 192 : 128, 128}; }

// A warpgroup takes 64 keys, and as many queries as its registers hold beside dK and dV.
TW_HOST_DEVICE constexpr Tile backward_tile(int dim) { return {dim == 64 ? 128 : 64, 128}; }

// Throws unless a GPU kernel serves the call.
inline void require_kernel(const Layout& layout, double softcap, const DeviceInfo& device) {
  const auto refuse = [](const std::string& reason) { throw std::runtime_error("attention: " + reason); };
  if (!device.hopper_kernels) {
    refuse(
        "on a GPU it needs the Hopper kernels: compute capability 9.0, a build for 9.0a, and TILEWRIGHT_KERNELS=auto. "
        "Other GPUs are not supported yet");
  }
  if (element_bytes(layout.dtype) != 2) {
    refuse(std::string("q must be bfloat16 or float16 on a GPU, got ") +
           (layout.dtype == DType::kFloat32 ? "float32" : "float64"));
  }
  if (layout.dim > 128) {
    refuse("q's head dimension must be at most 128 on a GPU, got " + std::to_string(layout.dim) +
           ". Wider heads are not supported there yet");
  }
  if (softcap > 0) {
    refuse("softcap must be 0 on a GPU, got " + std::to_string(softcap) + ". It is not supported there yet");
  }
}

// The most heads of `bytes` each that fit 80% of L2, as a power of two and at least one.
inline int heads_in_l2(int64_t bytes, const DeviceInfo& device) {
  return std::bit_floor<uint64_t>(larger<int64_t>(int64_t{device.l2_bytes} * 4 / 5 / larger<int64_t>(bytes, 1), 1));
}

struct Plan {
  int dim;
  Schedule schedule;
  int blocks;
};

inline Plan persistent_plan(const Layout& layout, Schedule schedule, const DeviceInfo& device) {
  const int64_t items = schedule.count_items(layout);
  check_tile_count(items);
  schedule.items = items;
  schedule.sections.width =
      at_most(int64_t{layout.batch} * layout.query_heads / schedule.heads_per_item, schedule.sections.width);
  return {padded_dim(layout.dim), schedule, at_most(items, device.multiprocessors)};
}

// Sections would end on long items. So the last rounds are one wider section that takes the longest first.
inline int closing_width(const Layout& layout, const Schedule& schedule, int rounds, const DeviceInfo& device) {
  const int64_t heads = int64_t{layout.batch} * (layout.query_heads / schedule.heads_per_item);
  const int64_t blocks = schedule.count_items(layout) / heads;
  return at_most(heads, larger<int64_t>(rounds * device.multiprocessors / blocks, 1));
}

// The longest items come first. Sections hold K and V, at 2 bytes an element.
inline Plan forward_plan(const Layout& layout, const DeviceInfo& device) {
  Schedule schedule{forward_tile(padded_dim(layout.dim))};
  schedule.descending = layout.reach.right <= layout.reach.left;
  int64_t head_bytes = int64_t{layout.max_keys} * layout.dim * 4;
  if (schedule.descending && !layout.packed()) {
    // With a closing section to even out the end, the others can leave room for two at a time, and for the copy that
    // each half of L2 keeps of what it reads.
    schedule.sections.closing_width = closing_width(layout, schedule, 3, device);
    head_bytes *= 4;
  }
  schedule.sections.width = at_most(int64_t{layout.group()} * heads_in_l2(head_bytes, device), INT32_MAX);
  return persistent_plan(layout, schedule, device);
}

// Sums in float32 are kept, and sent, in slabs of so many features.
inline constexpr int kSlabCols = 64;

struct BackwardPlan : Plan {
  int parts;  // the items that share a key block, and add to its dK and dV in head order
  CounterIndex query_counters;
  CounterIndex key_counters;

  // The workspace, in 4-byte words.
  int64_t statistics;
  int64_t query_sums;
  int64_t key_sums;
  int64_t query_tickets;
  int64_t key_tickets;

  int64_t workspace_bytes() const {
    return 4 * (2 * statistics + query_sums + key_sums + query_tickets + key_tickets + 1);
  }
};

inline Schedule backward_schedule(const Layout& layout, const BackwardOptions& options, const DeviceInfo& device) {
  Schedule schedule{backward_tile(padded_dim(layout.dim)), true, layout.group()};
  const Reach reach = layout.reach;
  const bool masked = reach.left < layout.max_keys - 1 || reach.right < layout.max_queries - 1;
  const bool first_is_longest = masked && reach.right < reach.left;

  // An item that takes its whole group loads K and V once, and sums dK and dV in registers. But too few items leave
  // multiprocessors idle, and long ones of unequal lengths drift further apart than L2 can bridge.
  constexpr int kItemsPerWorker = 6, kMostUnequalSteps = 128;
  const int seen_by = smaller(layout.max_queries, reach.left + reach.right + schedule.tile.keys);
  const int most_steps = larger(ceil_div(seen_by, schedule.tile.queries), 1);
  int& sharing = schedule.heads_per_item;
  if (first_is_longest) sharing = std::clamp(kMostUnequalSteps / most_steps, 1, sharing);
  while (sharing > 1 &&
         (layout.group() % sharing || schedule.count_items(layout) < kItemsPerWorker * device.multiprocessors)) {
    --sharing;
  }

  // Q and dO take 2 bytes an element, and dQ's sums 4.
  const int section_heads =
      options.section_heads ? options.section_heads : heads_in_l2(int64_t{layout.max_queries} * layout.dim * 8, device);
  schedule.sections.width = larger(section_heads / sharing, 1);

  // Under a mask, descending key blocks start on the diagonal, each already ahead of the one that waits for it.
  // Without tickets nothing waits, and the longest items should come first.
  schedule.descending = options.descending.value_or(masked && (options.deterministic || !first_is_longest));
  if (!options.descending && first_is_longest && !layout.packed()) {
    schedule.sections.closing_width = closing_width(layout, schedule, 2, device);
  }
  return schedule;
}

inline BackwardPlan backward_plan(const Layout& layout, const BackwardOptions& options, const DeviceInfo& device) {
  BackwardPlan plan{};
  static_cast<Plan&>(plan) = persistent_plan(layout, backward_schedule(layout, options, device), device);
  const Tile tile = plan.schedule.tile;
  const int64_t query_heads = int64_t{layout.batch} * layout.query_heads, key_heads = query_heads / layout.group();
  plan.parts = layout.group() / plan.schedule.heads_per_item;
  plan.query_counters = CounterIndex::for_queries(layout, tile);
  plan.key_counters = CounterIndex::for_keys(layout, tile);
  plan.statistics = query_heads * layout.query_rows;
  plan.query_sums = plan.statistics * plan.dim;
  plan.query_tickets = options.deterministic ? query_heads * plan.query_counters.slots : 0;
  if (plan.parts > 1) {
    plan.key_sums = 2 * key_heads * layout.key_rows * plan.dim;
    plan.key_tickets = 2 * key_heads * plan.key_counters.slots * (plan.dim / kSlabCols);
  }
  return plan;
}

}  // namespace tilewright::attention
