// The tiles and the pipeline of the mat-vec on tensor cores. Each step of a tile gives one group to each warp.
#pragma once

#include <array>
#include <cstdlib>
#include <numeric>

#include "kernels/ternary/ternary.h"

namespace tilewright::ternary {

inline int knob(const char* name, int value) {
  const char* text = std::getenv((std::string("K_") + name).c_str());
  return text ? std::atoi(text) : value;
}

inline constexpr int kMatVecWarps = 8;
inline constexpr int kMaxStages = 12;
inline constexpr int kMmaRows = 16, kMmaTokens = 8;

// A pass over the weights takes one token that comes as digits, up to 8, or in a wide pass up to 16.
inline constexpr int kDigitTokens = 1, kWideTokens = 16;
// Unpacking bounds the kernel, so half an mma's rows cost little more than half. Larger tiles run out of registers.
inline constexpr std::array kRowTiles = {16, 24, 32, 40, 48};
inline constexpr std::array kDigitRowTiles = {32, 48, 64};
inline constexpr int kWideChunkRows = 48, kMostWideRows = 3 * kWideChunkRows;

TW_HOST_DEVICE constexpr int line_bytes(Format format) { return kMatVecWarps * format.group_bytes(); }

// In floats, between the tokens of a tile's partials. The padding spreads them over the banks.
TW_HOST_DEVICE constexpr int partials_pitch(int row_tile) { return kMatVecWarps * row_tile + 4; }

// Asynchronous copies start on multiples of 16 bytes, and rows on any even address. Rows that are so many apart lie
// alike within 16 bytes, and form a class. A block serves one class.
inline constexpr int kMaxRowClasses = 8;
inline constexpr int kShiftPadding = 32;  // of a line, unless every row starts on such a multiple
inline int row_classes(const Packed& packed) { return packed.rows > 1 ? 16 / std::gcd(packed.row_stride, 16) : 1; }

// Shared memory holds the stages, the multipliers' own bytes, and the partials. A stage holds a step of x, unless the
// pass is wide, and then a line of weights for each row.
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
  int x_buffers;  // the steps of x that a wide pass holds
  int stage_x_bytes;
  int stage_bytes;
  int stages;
  int partials_offset;
  int shared_bytes;
  int prefetch_bytes;   // of each row of the first tile, and then of the next tiles
  int following_bytes;  // for each block to prefetch, of the next layer's weights
  int overlap_steps;    // a block lets the next kernel start when it has so many steps left to load
  int pause, prefetch_mode, following_pause, window, forwards, copies_x;
  int64_t nanoseconds;  // as an H100 takes it

  TW_HOST_DEVICE bool is_wide() const { return token_tile > kMmaTokens; }
};

// Every SM gets a block, even where that leaves tiles part empty. An idle one would take two blocks of the
// next kernel, which would then last twice as long. So would one that fell idle before that kernel was launched, which
// takes some microseconds if a norm comes between. Launched much sooner, its prefetch would delay this one's loads.
inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device, int token_tile, int row_tile) {
  const Packed& packed = problem.packed;
  MatVecPlan plan{};
  plan.token_tile = token_tile;
  plan.passes = ceil_div(problem.tokens(), token_tile);
  plan.tokens = ceil_div(problem.tokens(), plan.passes);
  plan.classes = row_classes(packed);
  plan.blocks = at_most(packed.rows, larger(device.sm_count, plan.classes));
  const int block_rows = ceil_div(ceil_div(packed.rows, plan.classes), larger(plan.blocks / plan.classes, 1));
  plan.tiles = ceil_div(block_rows, row_tile);
  plan.tile_rows = ceil_div(block_rows, plan.tiles);
  plan.row_tile = plan.is_wide() ? round_up(plan.tile_rows, kWideChunkRows) : row_tile;
  plan.steps = ceil_div(packed.groups(), kMatVecWarps);

  const bool shifted = plan.classes > 1 || reinterpret_cast<uintptr_t>(packed.data) % 16;
  plan.pitch = line_bytes(packed.format) + kShiftPadding * shifted;
  plan.group_x_bytes =
      token_tile == kDigitTokens ? Digits::slot_bytes(packed.format.group) : plan.tokens * packed.format.group * 2;
  const int x_bytes = kMatVecWarps * plan.group_x_bytes;
  plan.x_buffers = !plan.is_wide() ? 0 : device.shared_bytes >= 160 << 10 ? knob("XBUF", 2) : 1;
  plan.stage_x_bytes = plan.is_wide() ? 0 : x_bytes;
  plan.stage_bytes = round_up(
      plan.stage_x_bytes + (knob("TIGHT", 1) && !plan.is_wide() ? plan.tile_rows : plan.row_tile) * plan.pitch, 256);
  const int own_bytes =
      plan.x_buffers * x_bytes + round_up((plan.row_tile - plan.tile_rows) * plan.pitch, 256) * !plan.is_wide();
  const int partials_bytes =
      smaller(plan.tokens, kMmaTokens) * partials_pitch(plan.is_wide() ? kMostWideRows : row_tile) * 4;
  // With 104 KB, a Hopper SM holds one block of the next mat-vec too, and one of a norm between them.
  plan.shared_bytes = smaller((plan.is_wide()                       ? 226
                               : problem.frozen && plan.passes == 1 ? knob("FSMEM", 104)
                                                                    : knob("SMEM", 104))
                                  << 10,
                              device.shared_bytes - 2048);
  plan.stages = smaller((plan.shared_bytes - own_bytes - partials_bytes) / plan.stage_bytes,
                        problem.frozen ? knob("FSTAGES", kMaxStages) : knob("STAGES", 4));
  plan.stages = smaller(plan.stages, plan.tiles * plan.steps);
  plan.partials_offset = plan.stages * plan.stage_bytes + own_bytes;

  if (problem.frozen && knob("FIT", 1))
    plan.shared_bytes = smaller(plan.shared_bytes, larger(plan.partials_offset + partials_bytes, 114 << 10));

  // This covers the time in which no block loads; more would delay the loads of the kernel in front.
  plan.prefetch_bytes = ((problem.frozen || plan.is_wide() ? knob("FPF", 0) : knob("PF", 48)) << 10) / plan.tile_rows;
  plan.following_bytes =
      at_most(problem.following.rows * problem.following.row_stride / plan.blocks, knob("NEXT", 48) << 10);
  plan.overlap_steps = larger(problem.frozen ? knob("FOVERLAP", 5) : knob("OVERLAP", 5), plan.tiles * plan.steps / 8);
  plan.pause = problem.frozen ? knob("FPAUSE", 0) : knob("PAUSE", 400) * !plan.is_wide();
  plan.window = plan.is_wide() ? knob("WWINDOW", 1) : problem.frozen ? knob("FWINDOW", 3) : knob("WINDOW", 99);
  plan.forwards = problem.frozen && !plan.is_wide() && plan.window < 99 ? (device.hopper_kernels ? 1 : 32) : 0;
  plan.copies_x = token_tile == kDigitTokens && knob("COPYX", 1);
  plan.prefetch_mode = knob("MODE", 0);
  plan.following_pause = knob("NPAUSE", 700);

  // Each tile reads x again, which costs as much as 8 rows. A wide step with few rows waits for x.
  const int64_t step = plan.is_wide() ? larger(plan.row_tile * 16, 1150) : (row_tile + 8) * 25 / 2;
  plan.nanoseconds =
      plan.passes * (plan.tiles * (plan.steps * step + plan.is_wide() * 1500) + (plan.is_wide() ? 3000 : 500));
  return plan;
}

// Up to 8 tokens get a tile of rows that does not depend on their number.
inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device) {
  MatVecPlan best{};
  const int pinned = device.overrides.row_tile;
  const auto consider = [&](int token_tile, int row_tile) {
    const MatVecPlan plan = mat_vec_plan(problem, device, token_tile, row_tile);
    if (plan.stages < smaller(plan.tiles * plan.steps, 2) || (knob("PASS", 0) && knob("PASS", 0) != token_tile)) return;
    if (!best.blocks || (pinned >= 0 ? row_tile <= pinned && !plan.is_wide() : plan.nanoseconds < best.nanoseconds))
      best = plan;
  };
  if (problem.digits && knob("DIGITS", 1)) {
    for (const int row_tile : kDigitRowTiles)
      if (row_tile <= knob("DROWS", 64)) consider(kDigitTokens, row_tile);
    return best;
  }
  for (const int row_tile : kRowTiles) consider(kMmaTokens, row_tile);
  for (int rows = kMostWideRows; rows > 0 && problem.tokens() > kMmaTokens; rows -= kWideChunkRows)
    consider(kWideTokens, rows);
  return best;
}

}  // namespace tilewright::ternary
