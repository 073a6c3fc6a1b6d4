// Which kernel and tile a product gets, and why.
#pragma once

#include <array>

#include "kernels/ternary/ternary.h"
#include "runtime/tune.h"

namespace tilewright::ternary {

enum class Kernel {
  kMmaSm80,    // the mat-vec on tensor cores
  kMmaSm90,    // the same, with the same bits, fed by the copy engine
  kFma,        // the portable mat-vec
  kWgmmaSm90,  // the GEMM that unpacks in registers
  kSlabs,      // unpacks a slab at a time, for the gemm family's kernels
};

// A mat-vec multiplies this many tokens in one pass over the weights.
inline constexpr int kPassTokens = 8;

// ---- The mat-vec on tensor cores. Each step of a tile gives one group to each warp.

inline constexpr int kMatVecWarps = 8;
inline constexpr int kMaxStages = 8;
inline constexpr int kBoxAlignment = 128;
inline constexpr int kMmaRows = 16;
inline constexpr std::array kRowTiles = {16, 32, 48, 64, 80, 96, 144};

// A stage holds a line of weights for each row, then a line of x for each warp and token. Both lengths are odd
// multiples of 16 bytes, so that eight lines cover every bank.
TW_HOST_DEVICE constexpr int weight_line_bytes(int group) { return kMatVecWarps * group_bytes(group); }
TW_HOST_DEVICE constexpr int x_line_bytes(int group) { return group * 2 + 16; }

// In floats, between the tokens of a warp's sums.
TW_HOST_DEVICE constexpr int sums_pitch(int row_tile) { return row_tile + 4; }

// A multiprocessor with dependent launch must hold a block of the next mat-vec too, and one of a norm between them.
inline int ring_bytes(const DeviceInfo& device) { return tune("T_RING", device.shared_bytes >= 224 << 10 ? 106 : 96) << 10; }

struct MatVecPlan {
  int row_tile;
  int blocks;
  int block_rows;  // a block's share, which it cuts into tiles of
  int tile_rows;   // at most row_tile
  int x_offset;    // within a stage
  int stage_bytes;
  int stages;
  int steps_ahead;  // how far the prefetch to L2 runs ahead of the copies
};

// Rows are shared out evenly, even where that leaves tiles part empty: every multiprocessor then loads its share.
inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device, int row_tile) {
  const Packed& packed = problem.packed;
  const int tokens = at_most(problem.tokens, kPassTokens), line_bytes = weight_line_bytes(packed.group);
  MatVecPlan plan{};
  plan.row_tile = row_tile;
  plan.block_rows = larger<int64_t>(ceil_div(packed.rows, tune("T_BLOCKS", device.multiprocessors)), kMmaRows / 2);
  plan.blocks = ceil_div(packed.rows, plan.block_rows);
  plan.tile_rows = ceil_div(plan.block_rows, ceil_div(plan.block_rows, row_tile));
  plan.x_offset = round_up(plan.tile_rows * line_bytes, kBoxAlignment);
  const int operand_bytes = plan.x_offset + kMatVecWarps * tokens * x_line_bytes(packed.group);
  const int sums_bytes = kMatVecWarps * tokens * sums_pitch(row_tile) * 4;
  plan.stage_bytes = round_up(larger(larger(operand_bytes, sums_bytes), row_tile * line_bytes), kBoxAlignment);
  plan.stages = smaller(ring_bytes(device) / plan.stage_bytes, tune("T_STAGES", kMaxStages));
  plan.steps_ahead = ceil_div(tune("T_AHEAD", 96) << 10, plan.tile_rows * line_bytes);
  return plan;
}

// In rows' worth of time. Each tile reads x again, which costs more with more tokens.
inline int64_t cost_of(const MatVecPlan& plan, int64_t tokens) {
  return int64_t{ceil_div(plan.block_rows, plan.tile_rows)} * (plan.row_tile + 16 + 2 * at_most(tokens, kPassTokens));
}

inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device) {
  MatVecPlan best = mat_vec_plan(problem, device, kRowTiles[0]);
  for (const int row_tile : kRowTiles) {
    const MatVecPlan plan = mat_vec_plan(problem, device, row_tile);
    const bool better = problem.pinned_row_tile ? row_tile <= problem.pinned_row_tile
                                                : cost_of(plan, problem.tokens) < cost_of(best, problem.tokens);
    if (plan.stages >= 2 && better) best = plan;
  }
  return best;
}

// ---- The portable mat-vec. Each team of 32 lanes takes a few rows.

inline constexpr int kFmaTeams = 4;
inline constexpr int kFmaTeamRows = 4;

// ---- The GEMM. A warpgroup takes 64 rows, in chunks of four groups: the fewest whose bytes are a multiple of 8.

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kMaxWarpgroups = 4;
inline constexpr int kChunkCols = 512;

struct GemmPlan {
  int warpgroups;
  int tile_tokens;
  int64_t row_tiles;
  int64_t tiles;
  int blocks;

  // In cycles for 16 columns. Unpacking takes as long as 48 tokens do, and one warpgroup alone cannot hide it.
  int64_t cost() const { return ceil_div(tiles, blocks) * larger(warpgroups * larger(tile_tokens, 64), 64 + tile_tokens) / 2; }
};

inline GemmPlan gemm_plan(const Linear& problem, const DeviceInfo& device) {
  GemmPlan best{};
  for (int tile_tokens = 32; tile_tokens <= 128; tile_tokens *= 2) {
    for (int warpgroups = kMaxWarpgroups; warpgroups > 0; --warpgroups) {
      if (tune("G_WG", warpgroups) != warpgroups || tune("G_N", tile_tokens) != tile_tokens) continue;
      const int64_t row_tiles = ceil_div(problem.packed.rows, warpgroups * kWarpgroupRows);
      const int64_t tiles = row_tiles * ceil_div(problem.tokens, tile_tokens);
      const GemmPlan plan{warpgroups, tile_tokens, row_tiles, tiles, at_most(tiles, device.multiprocessors)};
      if (!best.blocks || plan.cost() < best.cost()) best = plan;
    }
  }
  return best;
}

// ---- Slabs.

inline constexpr int64_t kGpuSlabBytes = 48 << 20;
inline constexpr int64_t kCpuSlabBytes = 16 << 20;

inline bool takes_slabs_on_cpu(const Linear& problem) { return problem.tokens > 16 || problem.packed.cols == 0; }

// How many of `count` lines of `line_bytes` a slab holds. Slabs are equal, and whole tiles where there is room.
inline int64_t slab_lines(int64_t count, int64_t line_bytes, int64_t slab_bytes) {
  const int64_t room = larger<int64_t>(slab_bytes / larger<int64_t>(line_bytes, 1), kHalfwordCodes);
  const int granule = room >= 256 ? 256 : kHalfwordCodes;
  return smaller(round_up(ceil_div(count, ceil_div(count, room / granule * granule)), granule), count);
}

// Takes a problem whose output is not empty.
inline Kernel kernel_for(const Linear& problem, const DeviceInfo& device) {
  const Packed& packed = problem.packed;
  if (packed.cols == 0) return Kernel::kSlabs;
  const int64_t passes = ceil_div(problem.tokens, kPassTokens);
  // Writing and reading a slab moves 15 times the packed bytes, and takes as long as so many passes.
  if (device.amd || problem.element == Element::kFloat32) return passes <= 4 ? Kernel::kFma : Kernel::kSlabs;
  const bool has_gemm = device.hopper_kernels && packed.group == 128 && packed.cols % kChunkCols == 0 && packed.alignment() >= 8;
  if (passes > (has_gemm ? tune("T_PASSES", 2) : 16)) return has_gemm ? Kernel::kWgmmaSm90 : Kernel::kSlabs;
  return device.hopper_kernels && packed.alignment() == 16 && tune("T_TMA", 1) ? Kernel::kMmaSm90 : Kernel::kMmaSm80;
}

}  // namespace tilewright::ternary
