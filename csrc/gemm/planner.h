// Which kernel a problem gets, and why: pure functions of shape, dtype, alignment and the device. No problem is empty.
#pragma once

#include <optional>

#include "gemm/cutlass/plan.h"
#include "runtime/report.h"

namespace tilewright::gemm {

inline Plan convert_plan(Math math, const DeviceInfo& device) {
  return {Kernel::kConvertSm90, math, kConvertTile, kConvertTile, 1, device.sm_count};
}

inline bool hopper_takes(const SegmentGemm& problem, const DeviceInfo& device) {
  return device.hopper_kernels && problem.out.dtype != DType::kFloat64 && problem.ptr.groups() > 0 &&
         tma_reads(problem.inputs) && tma_reads_weights(problem.weights) && tma_reads(problem.out);
}

inline bool hopper_takes(const SegmentWgrad& problem, const DeviceInfo& device) {
  return device.hopper_kernels && problem.left.dtype != DType::kFloat64 && tma_reads(problem.left) &&
         tma_reads(problem.right);
}

inline constexpr int kMostFewRowsGroups = 16;  // each block walks through them

// Cuts N, never K, until nearly every SM has a tile. Weights that are contiguous along N come 64 columns at a time.
inline std::optional<Plan> few_rows_plan(const Plan& wide, const SegmentGemm& problem, const DeviceInfo& device) {
  const int64_t rows = problem.out.rows, n = problem.out.cols, groups = problem.ptr.groups();
  const int64_t wide_blocks = most_even_tiles(wide, rows, n, groups) * wide.cluster;
  const int64_t enough = has_few_rows(rows, groups) ? 4 * device.sm_count : device.sm_count / 2;
  if (groups > kMostFewRowsGroups || wide_blocks > enough || !own_mainloops(device)) return std::nullopt;
  const int narrowest = problem.weights.is_transposed() ? 16 : 64;
  // Many small tiles end more evenly, and pay while the rows that each must read again are half its weights at most.
  const int widest = rows <= 16 ? 32 : rows <= 32 ? 64 : 128;
  Plan plan{Kernel::kFewRowsSm90, wide.math, kFewRows, std::max(widest, narrowest)};
  while (plan.tile_cols > narrowest && 10 * most_even_tiles(plan, rows, n, groups) < 9 * device.sm_count)
    plan.tile_cols /= 2;
  plan.blocks = most_even_tiles(plan, rows, n, groups);
  return plan;
}

// For contiguous rows of any width. Not where groups are so short that packing their weights would take the time.
inline std::optional<Plan> unaligned_plan(Math math, const SegmentGemm& problem, const DeviceInfo& device) {
  const TensorView& weights = problem.weights;
  const int64_t rows = problem.out.rows, n = problem.out.cols, groups = problem.ptr.groups();
  if (!device.hopper_kernels || math == Math::kFloat64 || groups == 0 || (groups > 1 && rows < 16 * groups) ||
      !has_plain_rows(problem.inputs) || !has_plain_rows(problem.out) || !tiles_countable(rows, n, groups)) {
    return std::nullopt;
  }
  // As few tiles across as the accumulator's registers allow, and then the narrowest that will do.
  const int64_t col_tiles = ceil_div(n, 512 / weights.bytes()), needed = ceil_div(n, col_tiles);
  Plan plan{Kernel::kUnalignedSm90, math, kUnalignedRows, needed <= 32 ? 32 : static_cast<int>(round_up(needed, 64))};
  if (needs_packing(math, weights)) {
    const TensorView packed = packed_weights(math, weights, nullptr);
    plan.workspace_bytes = packed.layers * packed.layer_stride;
    if (plan.workspace_bytes > kMaxPartialBytes + 2 * groups * weights.rows * n * weights.bytes()) return std::nullopt;
  }
  // A range is long enough to hide the claiming of the next, and short enough that all blocks end together.
  const int cost = kUnalignedRows / 2;
  const int64_t tiles = ceil_div(rows + cost * groups, kUnalignedRows);
  const int64_t tile_bytes = kUnalignedRows * (weights.rows + plan.tile_cols) * weights.bytes();
  const int64_t each = std::min((256 << 10) / tile_bytes, tiles * col_tiles / (8 * device.sm_count));
  plan.partition = {ceil_div(tiles, std::max<int64_t>(each, 1)), cost, kUnalignedRows};
  plan.blocks = std::min<int64_t>(device.sm_count, plan.partition.ranges * ceil_div(n, plan.tile_cols));
  return plan;
}

inline Plan plan_for(const SegmentGemm& problem, const DeviceInfo& device) {
  const DType dtype = problem.inputs.dtype;
  const Math math = choose_math(dtype, problem.allow_tf32);
  const int64_t rows = problem.out.rows, n = problem.out.cols, groups = problem.ptr.groups();
  if (const auto plan = cutlass_plan(math, problem, device)) return *plan;

  if (hopper_takes(problem, device)) {
    const int cols = own_mainloops(device) ? resident_panel(math, problem.weights) : 0;
    // The others read the weights through TMA, and count their tiles in 32 bits.
    const bool streams = has_own_layers(problem.weights) && tiles_countable(rows, n, groups);
    // A resident block takes one group's weights after another's, with no rows to hide that behind.
    const bool loads_in_vain = streams && dtype != DType::kFloat32 && has_few_rows(rows, groups) &&
                               groups <= kMostFewRowsGroups && problem.weights.rows * n >= 16384;
    if (cols > 0 && !loads_in_vain && (!problem.bias.data || problem.bias.rows_aligned(16)))
      return resident_plan(math, cols, problem, device);
    if (streams) {
      if (dtype == DType::kFloat32 && own_mainloops(device))
        return with_tile_ranges(convert_plan(math, device), problem);
      const Plan tallest = ws_plan(math, n, device);
      const Plan wide = with_even_tiles(groups == 1 ? with_full_waves(tallest, rows, n) : tallest, rows, n, groups);
      if (dtype != DType::kFloat32) return few_rows_plan(wide, problem, device).value_or(wide);
    }
  } else if (const auto plan = unaligned_plan(math, problem, device); plan && own_mainloops(device)) {
    return *plan;
  }
  // Groups waste half a tile on average, which short groups cannot afford at 128 rows.
  return with_tile_ranges(tiled_plan(math, n > 64 && rows >= 64 * groups ? 128 : 64, device), problem);
}

inline Plan plan_for(const SegmentWgrad& problem, const DeviceInfo& device) {
  const DType dtype = problem.left.dtype;
  const Math math = choose_math(dtype, problem.allow_tf32);
  if (const auto plan = cutlass_plan(math, problem, device)) return *plan;

  const int64_t k = problem.left.cols, n = problem.right.cols, narrow = std::min(k, n);
  const bool half = element_bytes(dtype) == 2;
  Plan plan = tiled_plan(math, narrow > 64 ? 128 : narrow > 32 || half ? 64 : 32, device);
  // A small gradient reaches the speed of memory on mma.sync, which has several blocks per SM to wait with.
  if (hopper_takes(problem, device)) {
    if (half && std::max(k, n) > 32) plan = ws_plan(math, n, device);
    if (!half && narrow > 64 && own_mainloops(device)) plan = convert_plan(math, device);
  } else if (device.hopper_kernels && math != Math::kFloat64 && std::max(k, n) > (half ? 32 : 64) &&
             has_plain_rows(problem.left) && has_plain_rows(problem.right) && own_mainloops(device)) {
    plan = convert_plan(math, device);
    plan.kernel = Kernel::kUnalignedSm90;
  }
  return with_split_k(plan, problem.left.rows, problem.ptr.groups(), k, n, dtype);
}

inline Plan plan_for(const GatheredWgrad& problem, const DeviceInfo& device) {
  const TensorView &left = problem.left, &right = problem.right.values;
  return with_split_k(ws_plan(choose_math(left.dtype, false), right.cols, device), left.rows, problem.ptr.groups(),
                      left.cols, right.cols, left.dtype);
}

// FP8 tensor cores read only K-major operands. The portable kernel multiplies in bfloat16.
inline Plan plan_for(const Fp8SegmentGemm& problem, const DeviceInfo& device) {
  const TensorView &out = problem.out, &weights = problem.weights;
  const bool hopper = device.hopper_kernels && weights.dtype == DType::kE4M3 && weights.layers > 0 &&
                      tma_reads(problem.inputs) && tma_reads(weights.transposed()) && tma_reads_weights(weights) &&
                      has_own_layers(weights) && out.cols % 8 == 0;
  if (hopper) return with_even_tiles(ws_plan(Math::kFp8, out.cols, device), out.rows, out.cols, weights.layers);
  return with_tile_ranges({Kernel::kTiled, Math::kBFloat16, kScaleBlock, kScaleBlock, 1, device.sm_count}, problem);
}

inline Plan plan_for(const Fp8Gemm& problem, const DeviceInfo& device) {
  const int64_t rows = problem.out.rows, cols = problem.out.cols;
  return with_even_tiles(with_full_waves(ws_plan(Math::kFp8, cols, device), rows, cols, fp8_row_step(problem.precise)),
                         rows, cols, 1);
}

inline Plan plan_for(const Fp8SegmentWgrad& problem, const DeviceInfo& device) {
  Plan plan = device.hopper_kernels
                  ? ws_plan(Math::kFp8, problem.out.cols, device)
                  : Plan{Kernel::kTiled, Math::kBFloat16, kScaleBlock, kScaleBlock, 1, device.sm_count};
  plan.partition = {.ranges = problem.out.layers, .by_group = true};
  return plan;
}

// One kernel for both gradients, where a block can hold the weights and all of their gradient: rows of 256 bytes.
inline std::optional<Plan> fused_plan(const SegmentBackward& problem, const DeviceInfo& device) {
  const SegmentWgrad& wgrad = problem.weight_gradient;
  const DType dtype = wgrad.left.dtype;
  const int64_t k = wgrad.left.cols, n = wgrad.right.cols;
  const int tma_tile_cols = kTileKBytes / element_bytes(dtype);
  if (std::max(k, n) > 2 * tma_tile_cols || !own_mainloops(device) || !hopper_takes(problem.input_gradient, device) ||
      !hopper_takes(wgrad, device)) {
    return std::nullopt;
  }
  const int width = round_up(static_cast<int>(std::max(k, n)), tma_tile_cols);
  const Plan plan{Kernel::kFusedSm90, choose_math(dtype, wgrad.allow_tf32), width, width, 1, device.sm_count};
  return with_split_k(plan, wgrad.left.rows, wgrad.ptr.groups(), k, n, dtype);
}

inline constexpr int kSumThreads = 256;

// A row of the tile is up to 32 lanes of 16 bytes; the block's other lanes take further rows.
inline Plan plan_for(const SegmentSum& problem, const DeviceInfo& device) {
  const DType dtype = problem.values.dtype;
  const int per_lane = 16 / element_bytes(dtype);
  int cols = per_lane;
  while (cols < problem.values.cols && cols < 32 * per_lane) cols *= 2;
  const Plan plan{Kernel::kSimt, choose_math(dtype, false), 1, cols, 1, 4 * device.sm_count};
  return with_split_k(plan, problem.values.rows, problem.ptr.groups(), 1, problem.values.cols, dtype);
}

// `variant` goes in front of the kernel's name.
inline void describe(const Plan& plan, Report& report, const std::string& variant = "") {
  constexpr const char* kKernels[] = {
      "resident_sm90", "warp_specialised_sm90", "convert_sm90",  "fused_sm90", "few_rows_sm90", "unaligned_sm90",
      "cutlass_sm80",  "cutlass_sm90",          "cutlass_sm100", "mma_sm80",   "tiled",         "simt"};
  constexpr const char* kMaths[] = {"bf16", "fp16", "tf32", "3xtf32", "fp64", "fp32", "fp8"};
  report.kernel(variant + kKernels[static_cast<int>(plan.kernel)]).set("math", kMaths[static_cast<int>(plan.math)]);
  report.grid(plan.tile_rows, plan.tile_cols, plan.blocks, plan.workspace_bytes);
}

template <class Problem>
void describe(const Problem& problem, const DeviceInfo& device, Report& report)
  requires requires { plan_for(problem, device).cluster; }
{
  describe(plan_for(problem, device), report, std::is_same_v<Problem, GatheredWgrad> ? "gathered_" : "");
}

inline void describe(const SegmentBackward& problem, const DeviceInfo& device, Report& report) {
  describe(*fused_plan(problem, device), report);
}

}  // namespace tilewright::gemm
