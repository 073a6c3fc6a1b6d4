// The tiles of the GEMM on wgmma, and how its blocks share them.
#pragma once

#include "kernels/ternary/ternary.h"

namespace tilewright::ternary {

// A warpgroup takes 64 rows, in k-tiles of four groups: the fewest whose bytes are a multiple of 8.
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kTileK = 512;
inline constexpr int kMaxSplits = 8;

// Other rows are read from a padded copy.
inline int64_t padded_row_bytes(const Packed& packed) {
  return round_up(packed.row_bytes(), 8 * packed.format.group_bytes());
}
inline int64_t padded_copy_bytes(const Packed& packed) {
  return packed.alignment() < 8 ? packed.rows * padded_row_bytes(packed) : 0;
}

inline constexpr int64_t kMaxWorkspaceBytes = 48 << 20;  // that copy and the partial accumulators

// As many as the registers allow, beside the producer's.
TW_HOST_DEVICE constexpr int most_warpgroups(int tile_tokens) {
  return tile_tokens > 160 ? 2 : tile_tokens > 128 ? 3 : 4;
}

// Some k-tiles of a tile.
struct Piece {
  uint32_t tile;
  int begin;
  int end;

  TW_HOST_DEVICE bool empty() const { return begin >= end; }
};

// Blocks take whole tiles in rounds. If the last round would leave most of them idle, stream-K spreads the k-tiles of
// the last two evenly. A block then starts with the first k-tiles of its last tile, and passes their accumulator to the
// next block, which ends by going on from it. So no block waits long, and the bits are those of a whole tile.
//
// If even one round would leave SMs idle, split-K gives each tile several blocks, and the last adds the others'
// accumulators to its own, in order.
struct GemmPlan {
  int warpgroups;
  int tile_tokens;
  int loaded_tokens;  // of a tile, as even as can be: TMA is slow to fill rows past the end
  int k_tiles;        // of a tile
  int blocks;
  int64_t row_tiles;
  int64_t tiles;
  int splits;
  int stream_k_tiles;
  int stream_k_span;  // of their k-tiles, for each block; more than a tile's
  int64_t nanoseconds;

  TW_HOST_DEVICE int tile_bytes() const { return warpgroups * kWarpgroupRows * tile_tokens * 4; }
  int64_t partials_bytes() const { return (stream_k_tiles ? blocks : (splits - 1) * tiles) * tile_bytes(); }

  // Empty after the block's last.
  TW_HOST_DEVICE Piece piece(int block, uint32_t index) const {
    if (splits > 1) {
      const int split = block / static_cast<int>(tiles);
      if (index > 0) return {};
      return {static_cast<uint32_t>(block - split * tiles), split * k_tiles / splits, (split + 1) * k_tiles / splits};
    }
    const uint32_t whole_tiles = tiles - stream_k_tiles, tile = index * blocks + block;
    if (tile < whole_tiles) return {tile, 0, k_tiles};
    const int begin = block * stream_k_span, end = smaller(begin + stream_k_span, stream_k_tiles * k_tiles);
    const int stream_k_tile = (end - 1) / k_tiles - static_cast<int>(index - whole_tiles / blocks);
    if (begin >= end) return {};
    return {whole_tiles + stream_k_tile, larger(begin - stream_k_tile * k_tiles, 0),
            smaller(end - stream_k_tile * k_tiles, k_tiles)};
  }
};

inline GemmPlan gemm_plan(const Linear& problem, const DeviceInfo& device, int warpgroups, int tile_tokens,
                          bool shares_tiles) {
  GemmPlan plan{};
  plan.warpgroups = warpgroups;
  plan.tile_tokens = tile_tokens;
  plan.k_tiles = ceil_div(problem.packed.cols, kTileK);
  plan.row_tiles = ceil_div(problem.packed.rows, warpgroups * kWarpgroupRows);
  const int64_t token_tiles = ceil_div(problem.tokens(), tile_tokens);
  plan.loaded_tokens = ceil_div(problem.tokens(), token_tiles);
  plan.tiles = plan.row_tiles * token_tiles;
  plan.blocks = at_most(plan.tiles, device.sm_count);
  plan.splits = shares_tiles ? smaller(smaller(device.sm_count / plan.blocks, plan.k_tiles), kMaxSplits) : 1;
  if (shares_tiles && plan.tiles % plan.blocks) {
    plan.stream_k_tiles = plan.blocks + plan.tiles % plan.blocks;
    plan.stream_k_span = ceil_div(plan.stream_k_tiles * plan.k_tiles, plan.blocks);
  }
  // For 16 columns, as an H100 takes them.
  const int step = 14 + warpgroups * (16 + tile_tokens * 7 / 32) + (warpgroups == 1) * 5;  // alone, it hides no latency
  const int64_t k_tile = kTileK / 16 * step;
  if (plan.splits > 1) {
    plan.blocks *= plan.splits;
    plan.nanoseconds = ceil_div(plan.k_tiles, plan.splits) * k_tile + 3000 + plan.splits * plan.tile_bytes() / 64;
    return plan;
  }
  plan.nanoseconds = ceil_div(plan.tiles - plan.stream_k_tiles, plan.blocks) * (plan.k_tiles * k_tile + 2000);
  if (plan.stream_k_tiles) plan.nanoseconds += plan.stream_k_span * k_tile + 6000 + plan.tile_bytes() / 32;
  return plan;
}

inline GemmPlan gemm_plan(const Linear& problem, const DeviceInfo& device) {
  GemmPlan best{};
  for (const int tile_tokens : {32, 64, 128, 160, 256}) {
    for (int warpgroups = most_warpgroups(tile_tokens); warpgroups > 0; --warpgroups) {
      for (const bool shares_tiles : {false, true}) {
        const GemmPlan plan = gemm_plan(problem, device, warpgroups, tile_tokens, shares_tiles);
        if (padded_copy_bytes(problem.packed) + plan.partials_bytes() > kMaxWorkspaceBytes) continue;
        if (plan.splits > 1 && device.batch_invariant) continue;
        if (!best.blocks || plan.nanoseconds < best.nanoseconds) best = plan;
      }
    }
  }
  return best;
}

}  // namespace tilewright::ternary
