// Which tile a call gets, and why.
#pragma once

#include "kernels/mxfp8/layout.h"
#include "runtime/report.h"

namespace tilewright::mxfp8 {

inline constexpr int kPatchCols = 8;

// A block has one tile, and each of its threads a patch of it.
struct Geometry {
  int patch_rows;
  int rows;
  int cols;

  TW_HOST_DEVICE constexpr int threads() const { return rows / patch_rows * cols / kPatchCols; }
};

enum class Config {
  kSmall,      // many short threads, which finish a small matrix soonest
  kLarge,      // writes longer pieces of the scales, and spends fewer instructions on each element
  kAnyLayout,  // for rows that are not aligned
};

// For each element that a tile covers.
constexpr int input_bytes(Mode mode, DType input) {
  return element_bytes(input) * (mode == Mode::kGatedBackward ? 3 : mode == Mode::kGated ? 2 : 1);
}

// A tile is at least as wide as 64 lanes' patches, and fits AMD's shared memory three times.
constexpr Geometry geometry_of(Mode mode, DType input, Config config) {
  if (config == Config::kLarge && input_bytes(mode, input) <= 4) return {8, 128, 128};
  if (mode == Mode::kSums) return {4, kRowsPerPartialSum, 64};
  return {4, 64, config == Config::kSmall ? 64 : 128};
}

// The blocks that an SM's 64K registers must hold, which caps the compiler's use of them.
constexpr int resident_blocks(Mode mode, DType input, Config config) {
  const Geometry geometry = geometry_of(mode, input, config);
  const int float_bytes = mode == Mode::kGatedBackward ? 8 : mode == Mode::kGated ? 4 : 0;
  const int held = geometry.patch_rows * kPatchCols * larger(input_bytes(mode, input), float_bytes) / 4;
  const int spare = config == Config::kSmall ? 40 : config == Config::kAnyLayout && float_bytes > 4 ? 64 : 48;
  return larger(65536 / ((held + spare) * geometry.threads()), 1);
}

struct Plan {
  Config config;
  Geometry geometry;
  Extents covered;  // by the tiles
  int64_t tiles;
};

// Whether every patch's rows can be loaded in 16-byte pieces, and stored in 8-byte ones. The backward kernel also
// needs the gate's blocks, and their padding, to end where those of `up` begin.
inline bool is_aligned(const Quantize& problem) {
  const int64_t cols = problem.extents.cols;
  if (std::min({problem.x.alignment(), problem.up.alignment(), problem.grad.alignment()}) < 16) return false;
  if (problem.mode != Mode::kGatedBackward) return cols % kPatchCols == 0;
  return problem.x.cols % kBlockSize == 0 && problem.padded_extents().cols == cols;
}

// Each plan takes a simplified problem that is not empty.
inline Plan plan_for(const Quantize& problem, const DeviceInfo& device) {
  const bool aligned = is_aligned(problem);
  Extents covered = problem.padded_extents();
  if (aligned && problem.mode == Mode::kGatedBackward) covered.cols = problem.x.cols;
  // Large tiles pay once they are more than half full, and fill the three places on every SM.
  const bool large = smaller(covered.rows, covered.cols) > 64 && tile_count(covered, 128, 128) >= 3 * device.sm_count;
  const Config config = !aligned ? Config::kAnyLayout : large ? Config::kLarge : Config::kSmall;
  const Geometry geometry = geometry_of(problem.mode, problem.x.dtype, config);
  return {config, geometry, covered, tile_count(covered, geometry.rows, geometry.cols)};
}

// Small patches suit every size here, since each code becomes two or four bytes.
inline constexpr Geometry kDequantizing{2, 16, 256};

inline Plan plan_for(const Dequantize& problem, const DeviceInfo&) {
  const TensorView& data = problem.data;
  return {data.alignment() >= kPatchCols ? Config::kSmall : Config::kAnyLayout,
          kDequantizing,
          {data.layers, data.rows, data.cols},
          tile_count(data, kDequantizing.rows, kDequantizing.cols)};
}

inline Report& describe(const Plan& plan, int64_t workspace_bytes, Report& report) {
  constexpr const char* kConfigs[] = {"small", "large", "any layout"};
  report.kernel(kConfigs[static_cast<int>(plan.config)]).set("threads", plan.geometry.threads());
  return report.grid(plan.geometry.rows, plan.geometry.cols, plan.tiles, workspace_bytes);
}

inline void describe(Quantize problem, const DeviceInfo& device, Report& report) {
  if (problem.x.empty()) return void(report.kernel("none"));
  simplify(problem);
  const int64_t workspace_bytes = sizeof(float) * partial_sum_rows(problem) * problem.extents.cols;
  describe(plan_for(problem, device), workspace_bytes, report).cast(problem.x.dtype, problem.format);
}

inline void describe(Dequantize problem, const DeviceInfo& device, Report& report) {
  simplify(problem);
  describe(plan_for(problem, device), 0, report).cast(problem.data.dtype, problem.out.dtype);
}

}  // namespace tilewright::mxfp8
