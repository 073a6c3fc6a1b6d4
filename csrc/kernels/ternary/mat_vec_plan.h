// The tiles and the pipeline of the mat-vec on tensor cores. Each step of a tile gives one group to each warp.
#pragma once

#include <array>
#include <numeric>

#include "kernels/ternary/ternary.h"

namespace tilewright::ternary {

inline constexpr int kMatVecWarps = 8;
inline constexpr int kMaxStages = 12;
inline constexpr int kMmaRows = 16, kMmaTokens = 8;

// A pass over the weights takes one token that comes as digits, up to 8, or in a wide pass up to 16.
inline constexpr int kDigitTokens = 1, kWideTokens = 16;
// Unpacking bounds the kernel, so half an mma's rows cost little more than half. Larger tiles run out of registers.
inline constexpr std::array kRowTiles = {16, 24, 32, 40, 48};
inline constexpr std::array kDigitRowTiles = {32, 48};
inline constexpr int kWideChunkRows = 48, kMostWideRows = 3 * kWideChunkRows;

TW_HOST_DEVICE constexpr int line_bytes(Format format) { return kMatVecWarps * format.group_bytes(); }

// In floats, between the tokens of a tile's partials. The padding spreads them over the banks.
TW_HOST_DEVICE constexpr int partials_pitch(int row_tile) { return kMatVecWarps * row_tile + 4; }

// Asynchronous copies start on multiples of 16 bytes, and rows on any even address. Rows that are so many apart lie
// alike within 16 bytes, and form a class. A block serves one class.
inline constexpr int kMaxRowClasses = 8;
inline constexpr int kShiftPadding = 32;  // of a line, unless every row starts on such a multiple
inline int row_classes(const Packed& packed) { return packed.rows > 1 ? 16 / std::gcd(packed.row_stride, 16) : 1; }

inline int most_shared_bytes(const DeviceInfo& device) { return device.shared_bytes - 2048; }

// Shared memory holds the stages, a wide pass's step of x, and the partials. A stage holds any other pass's step of x,
// and then a line of weights for each row.
struct MatVecPlan {
  int token_tile;
  int tokens;  // of a pass. Every pass is equally full, since TMA is slow to fill rows past the end.
  int64_t passes;
  int row_tile;
  int classes;
  int blocks;
  int tiles;      // of each block
  int tile_rows;  // as even as can be, and at most row_tile
  int steps;      // of a tile
  int pitch;      // of the lines: an odd multiple of 16 bytes, so that eight of them cover every bank
  int group_x_bytes;
  int stage_x_bytes;
  int stage_bytes;
  int stages;
  int partials_offset;
  int shared_bytes;

  // How a block shares memory's time with the kernels before and after it.
  int window;           // of the stages that are in flight in the first lap
  int pause_cycles;     // between those loads. All at once, they would delay the other blocks' first stage.
  int prefetch_bytes;   // before it may load them: of each row of the first tile, and then of the next tiles
  int following_bytes;  // to prefetch of the next layer's weights
  int overlap_steps;    // it lets the next kernel start when it has so many steps left to load

  int64_t nanoseconds;  // as an H100 takes it

  TW_HOST_DEVICE bool is_wide() const { return token_tile > kMmaTokens; }
};

// Every SM gets a block, even where that leaves tiles part empty. An idle one would take two blocks of the next kernel,
// which would then last twice as long.
inline void plan_tiles(MatVecPlan& plan, const Linear& problem, const DeviceInfo& device) {
  const Packed& packed = problem.packed;
  plan.passes = ceil_div(problem.tokens(), plan.token_tile);
  plan.tokens = ceil_div(problem.tokens(), plan.passes);
  plan.classes = row_classes(packed);
  plan.blocks = at_most(packed.rows, larger(device.sm_count, plan.classes));
  const int block_rows = ceil_div(ceil_div(packed.rows, plan.classes), larger(plan.blocks / plan.classes, 1));
  plan.tiles = ceil_div(block_rows, plan.row_tile);
  plan.tile_rows = ceil_div(block_rows, plan.tiles);
  if (plan.is_wide()) plan.row_tile = round_up(plan.tile_rows, kWideChunkRows);
  plan.steps = ceil_div(packed.groups(), kMatVecWarps);

  // Each tile reads x again, which costs as much as 8 rows. A wide step with few rows waits for x.
  const int64_t step = plan.is_wide() ? larger(plan.row_tile * 19, 1100) : (plan.row_tile + 8) * 25 / 2;
  plan.nanoseconds = plan.passes * (plan.tiles * (plan.steps * step + plan.is_wide() * 1300) + 1300);
}

// With 104 KB, a Hopper SM holds one block of the next mat-vec too, and one of a norm between them. Frozen weights fill
// the pipeline early, so they take all that leaves room for small kernels, and always more than half of the SM's: two
// blocks of a launch then never share one.
inline void plan_shared_memory(MatVecPlan& plan, const Linear& problem, const DeviceInfo& device) {
  const Packed& packed = problem.packed;
  const bool shifted = plan.classes > 1 || reinterpret_cast<uintptr_t>(packed.data) % 16;
  const bool alone = plan.is_wide() || (problem.frozen && plan.passes == 1);
  plan.pitch = line_bytes(packed.format) + kShiftPadding * shifted;
  plan.group_x_bytes =
      plan.token_tile == kDigitTokens ? Digits::slot_bytes(packed.format.group) : plan.tokens * packed.format.group * 2;
  const int x_bytes = kMatVecWarps * plan.group_x_bytes;
  plan.stage_x_bytes = plan.is_wide() ? 0 : x_bytes;
  plan.stage_bytes = round_up(plan.stage_x_bytes + plan.row_tile * plan.pitch, 256);
  const int after_stages = plan.is_wide() ? x_bytes : 0;
  const int partials_bytes =
      smaller(plan.tokens, kMmaTokens) * partials_pitch(plan.is_wide() ? kMostWideRows : plan.row_tile) * 4;
  const int room = smaller((plan.is_wide() ? 226 : alone ? 200 : 104) << 10, most_shared_bytes(device));
  plan.stages = smaller((room - after_stages - partials_bytes) / plan.stage_bytes, alone ? kMaxStages : 4);
  plan.stages = smaller(plan.stages, plan.tiles * plan.steps);
  plan.partials_offset = plan.stages * plan.stage_bytes + after_stages;
  plan.shared_bytes = alone ? larger(plan.partials_offset + partials_bytes, device.shared_bytes / 2) : room;
}

// The end of any kernel waits for the loads that are in flight, so a block that starts early loads little at a time.
inline void plan_overlap(MatVecPlan& plan, const Linear& problem, const DeviceInfo& device) {
  plan.window = plan.is_wide() ? 1 : problem.frozen ? 3 : kMaxStages;
  if (problem.frozen) {
    const int64_t bytes = device.has_pdl ? problem.following.rows * problem.following.row_stride : 0;
    plan.following_bytes = at_most(bytes, device.l2_bytes / 5 * 4) / plan.blocks;
    plan.overlap_steps = INT32_MAX;
    return;
  }
  // A block with few weights is soon done, and its prefetch would compete with all the loads of the kernel in front.
  // One with very few must still pause, or it would end before the next mat-vec is launched.
  const int64_t block_bytes = int64_t{plan.tiles} * plan.tile_rows * problem.packed.row_bytes();
  const bool few = block_bytes > (20 << 10) && block_bytes < (48 << 10);
  const bool short_steps = plan.tokens <= 4;
  // An SM that fell idle before the next mat-vec was launched would take two of its blocks, and that launch takes some
  // microseconds if a norm comes between. Launched much sooner, its prefetch would delay this one's loads. Equal calls
  // in a row do not show the first cost, so tune this on the decode chain.
  const int least_overlap = plan.is_wide() ? 4 : !short_steps ? 3 : few ? 4 : 5;
  plan.overlap_steps = larger(least_overlap, plan.tiles * plan.steps / 8);
  if (plan.is_wide()) return;
  plan.pause_cycles = few ? 200 : short_steps ? 300 : 400;
  plan.prefetch_bytes = ((few ? 20 : short_steps ? 32 : 40) << 10) / plan.tile_rows;
}

// Up to 8 tokens get a tile of rows that does not depend on their number.
inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device) {
  MatVecPlan best{};
  const int pinned = device.overrides.row_tile;
  const auto consider = [&](int token_tile, int row_tile) {
    MatVecPlan plan{};
    plan.token_tile = token_tile;
    plan.row_tile = row_tile;
    plan_tiles(plan, problem, device);
    plan_shared_memory(plan, problem, device);
    if (plan.stages < smaller(plan.tiles * plan.steps, 2)) return;
    if (!best.blocks || (pinned >= 0 ? row_tile <= pinned && !plan.is_wide() : plan.nanoseconds < best.nanoseconds))
      best = plan;
  };
  if (problem.digits) {
    for (const int row_tile : kDigitRowTiles) consider(kDigitTokens, row_tile);
  } else {
    for (const int row_tile : kRowTiles) consider(kMmaTokens, row_tile);
    for (int rows = kMostWideRows; rows > 0 && problem.tokens() > kMmaTokens; rows -= kWideChunkRows)
      consider(kWideTokens, rows);
  }
  plan_overlap(best, problem, device);
  return best;
}

}  // namespace tilewright::ternary
