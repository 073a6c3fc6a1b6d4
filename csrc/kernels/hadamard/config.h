// How the rows are shared among threads, and why. No choice here changes a bit of the result.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/common/casts.h"
#include "kernels/hadamard/hadamard.h"
#include "runtime/report.h"

namespace tilewright::hadamard {

// A warp here is a logical one, of 32 lanes on AMD too. Each lane holds 8 neighbours of each of the warp's chunks,
// which follow one another.
inline constexpr int kLogicalWarpLanes = 32;
inline constexpr int kLaneCols = 8;
inline constexpr int kChunkCols = kLogicalWarpLanes * kLaneCols;
inline constexpr int kMaxChunks = 4;
inline constexpr int kRunCols = kMaxChunks * kChunkCols;
inline constexpr int kMaxWarps = kMaxBlock / kRunCols;
inline constexpr int kMaxShortBlock = kMaxWarps * kChunkCols;

enum class Config {
  kShort,      // one chunk a warp: spreads a few rows over many SMs
  kLong,       // four: two more butterflies stay within a thread
  kAnyLayout,  // four, moved element by element
  kNarrow,     // several rows to a warp
};

TW_HOST_DEVICE constexpr int chunks_of(Config config) { return config == Config::kShort ? 1 : kMaxChunks; }

inline constexpr int kNarrowThreads = 128;

// The fewest that hold a row, up to a warp.
inline int lanes_of_row(int64_t cols) {
  return std::bit_ceil<unsigned>(at_most(ceil_div(cols, kLaneCols), kLogicalWarpLanes));
}

// A block takes one piece of `slots` rows at a time. Every piece of a norm reads the whole row, for its mean square.
struct Plan {
  Config config;
  bool few;   // rows, as in decoding
  int warps;  // for each row
  int slots;
  int64_t pieces;
  int64_t row_blocks;
  int threads;
  // Whether the next kernel may start even before the one in front has ended. A mat-vec then needs room on every
  // SM, which one short block leaves.
  bool overlaps_wait;
};

inline bool is_aligned(const Transform& problem) {
  const Signs& signs = problem.signs;
  const TensorView sign_row{signs.data, dtype_of_size(signs.bytes), 1, problem.x.cols, 0, signs.stride};
  return problem.x.cols % kLaneCols == 0 &&
         std::ranges::all_of(
             std::array{problem.x, problem.other, problem.weight, sign_row},
             [](const TensorView& view) { return view.alignment() >= smaller(kLaneCols * view.bytes(), 16); });
}

// Takes a problem that is not empty.
inline Plan plan_for(const Transform& problem, const DeviceInfo& device) {
  Plan plan{};
  const bool norm = is_norm(problem.source);
  plan.few =
      is_output_gate(problem.source) || problem.x.rows * ceil_div(problem.x.cols, kRunCols) <= 5 * device.sm_count;
  const bool fits_short = problem.block <= kMaxShortBlock && (!norm || problem.x.cols <= kMaxWarps * kRunCols);
  plan.config = !is_aligned(problem) ? Config::kAnyLayout : fits_short && plan.few ? Config::kShort : Config::kLong;
  if (plan.config == Config::kLong && problem.x.cols <= 2 * kChunkCols) {
    const int slots = kNarrowThreads / lanes_of_row(problem.x.cols) * kMaxChunks / ceil_div(problem.x.cols, kChunkCols);
    return {Config::kNarrow, false, 1, slots, 1, ceil_div(problem.x.rows, slots), kNarrowThreads, false};
  }

  const int warp_cols = chunks_of(plan.config) * kChunkCols, warps_per_run = ceil_div(problem.block, warp_cols);
  const int64_t row_warps = ceil_div(problem.x.cols, warp_cols);
  // Beyond this, the blocks of kernels that wait for each other pile up on some SMs.
  const int sparse_blocks = device.sm_count / 4;
  const bool spreads = problem.x.rows * ceil_div(row_warps, kMaxWarps / 2) <= sparse_blocks;
  const int most_warps = larger(warps_per_run, !norm && spreads ? kMaxWarps / 2 : kMaxWarps);
  plan.pieces = ceil_div(row_warps, most_warps);
  plan.warps = round_up(ceil_div(row_warps, plan.pieces), warps_per_run);
  plan.slots = at_most(problem.x.rows, larger(kMaxWarps / 2 / plan.warps, 1));
  plan.threads = round_up(plan.slots * plan.warps * kLogicalWarpLanes, device.amd ? 64 : 32);
  plan.row_blocks = ceil_div(problem.x.rows, plan.slots);
  plan.overlaps_wait =
      device.has_pdl && plan.config == Config::kShort && plan.pieces * plan.row_blocks <= sparse_blocks;
  if (plan.config == Config::kShort) return plan;

  // A block stays for several rows, so that it reads the weight and the signs once. That counts most for the fused
  // forms that are short of issue slots, and where they come element by element; the others gain more from ending
  // evenly. 512 threads fill an SM.
  const bool busy = problem.block > 1 && (problem.source == Source::kNorm || problem.source == Source::kSwiglu);
  const int waves = plan.config == Config::kAnyLayout ? 1 : busy ? 3 : 8;
  const int64_t blocks = int64_t{device.sm_count} * (512 / plan.threads) * waves;
  plan.row_blocks = smaller(plan.row_blocks, ceil_div(blocks, plan.pieces));
  return plan;
}

// Only NVIDIA's mat-vec reads them, for one token of 16 bits.
inline bool makes_digits(const Transform& problem, int group, const DeviceInfo& device) {
  return !device.amd && problem.x.rows == 1 && problem.x.bytes() == 2 && problem.x.cols > 0 &&
         problem.x.cols % group == 0 && plan_for(problem, device).config == Config::kShort;
}

inline void describe(const Transform& problem, const DeviceInfo& device, Report& report) {
  constexpr const char* kConfigs[] = {"short", "long", "any layout", "narrow"};
  const Plan plan = plan_for(problem, device);
  const int64_t cols =
      plan.config == Config::kNarrow ? problem.x.cols : plan.warps * chunks_of(plan.config) * kChunkCols;
  report.kernel(kConfigs[static_cast<int>(plan.config)]).set("threads", plan.threads);
  report.grid(plan.slots, cols, plan.pieces * plan.row_blocks);
}

}  // namespace tilewright::hadamard
