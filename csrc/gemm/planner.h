// Which kernel a problem gets, and why: pure functions of shape, dtype, alignment and the device. No problem is empty.
#pragma once

#include <optional>

#include "gemm/plan.h"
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

inline Plan plan_for(const SegmentGemm& problem, const DeviceInfo& device) {
  const DType dtype = problem.inputs.dtype;
  const Math math = choose_math(dtype, problem.allow_tf32);
  const int64_t rows = problem.out.rows, n = problem.out.cols, groups = problem.ptr.groups();

  if (hopper_takes(problem, device)) {
    const int cols = own_mainloops(device) ? resident_panel(math, problem.weights) : 0;
    if (cols > 0 && (!problem.bias.data || problem.bias.rows_aligned(16)))
      return resident_plan(math, cols, problem, device);
    // The other two read the weights through TMA, and count their tiles in 32 bits.
    if (has_own_layers(problem.weights) && tiles_countable(rows, n, groups)) {
      if (dtype == DType::kFloat32 && own_mainloops(device))
        return with_tile_ranges(convert_plan(math, device), problem);
      if (dtype != DType::kFloat32) return with_even_tiles(ws_plan(math, n, device), rows, n, groups);
    }
  }
  // Groups waste half a tile on average, which short groups cannot afford at 128 rows.
  return with_tile_ranges(tiled_plan(math, n > 64 && rows >= 64 * groups ? 128 : 64, device), problem);
}

inline Plan plan_for(const SegmentWgrad& problem, const DeviceInfo& device) {
  const DType dtype = problem.left.dtype;
  const Math math = choose_math(dtype, problem.allow_tf32);
  const int64_t k = problem.left.cols, n = problem.right.cols, narrow = std::min(k, n);
  const bool half = element_bytes(dtype) == 2;
  Plan plan = tiled_plan(math, narrow > 64 ? 128 : narrow > 32 || half ? 64 : 32, device);
  // A small gradient reaches the speed of memory on mma.sync, which has several blocks per SM to wait with.
  if (hopper_takes(problem, device)) {
    if (half && std::max(k, n) > 32) plan = ws_plan(math, n, device);
    if (!half && narrow > 64 && own_mainloops(device)) plan = convert_plan(math, device);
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

// One GEMM of a grouped call. Its work items are tiles times parts; several parts are split-K.
struct GroupedEntry {
  Gemm gemm;
  int64_t first_item;
  int64_t parts;
  int64_t part_k;
  int64_t first_partial;  // in bytes
};

struct GroupedPlan : Plan {
  std::vector<GroupedEntry> entries;
  int64_t items = 0;
  // The layout that most of the work has. GEMMs in another take the slower, strided loads.
  bool a_transposed = false;
  bool b_transposed = false;
};

inline GroupedPlan plan_for(const GroupedGemm& problem, const DeviceInfo& device) {
  double work = 0, wide_work = 0, a_transposed_work = 0, b_transposed_work = 0;
  for (const auto& [a, b, bias, out] : problem.gemms) {
    const double share = static_cast<double>(a.rows) * b.cols * a.cols;
    work += share;
    if (a.rows > 64 && b.cols > 64) wide_work += share;
    if (a.is_transposed()) a_transposed_work += share;
    if (b.is_transposed()) b_transposed_work += share;
  }
  const DType dtype = problem.gemms[0].a.dtype;
  // Large tiles pay once every SM gets a few steps of one.
  const bool large = wide_work > work / 2 && work > 128.0 * 128 * 256 * device.sm_count;
  GroupedPlan grouped{tiled_plan(choose_math(dtype, problem.allow_tf32), large ? 128 : 64, device), {}};
  Plan& plan = grouped;
  grouped.a_transposed = a_transposed_work > work / 2;
  grouped.b_transposed = !grouped.a_transposed && b_transposed_work > work / 2;

  // No item is longer than a block's fair share. The parts then number at most twice the blocks.
  int64_t total_k = 0, partials = 0;
  for (const auto& [a, b, bias, out] : problem.gemms) total_k += output_tiles(plan, a.rows, b.cols) * a.cols;
  const int64_t max_k = std::max<int64_t>(512, ceil_div(total_k, plan.blocks));
  for (const Gemm& gemm : problem.gemms) {
    const int64_t tiles = output_tiles(plan, gemm.a.rows, gemm.b.cols), k = std::max<int64_t>(gemm.a.cols, 1);
    if (tiles == 0) continue;
    const int64_t part_k = round_up(ceil_div(k, ceil_div(k, max_k)), 64);
    const int64_t parts = ceil_div(k, part_k);
    grouped.entries.push_back({gemm, grouped.items, parts, part_k, partials});
    grouped.items += tiles * parts;
    if (parts > 1) partials += parts * partial_bytes(gemm.a.rows, gemm.b.cols, dtype);
  }
  plan.blocks = std::min(plan.blocks, grouped.items);
  plan.workspace_bytes = partials;
  return grouped;
}

// `variant` goes in front of the kernel's name.
inline void describe(const Plan& plan, Report& report, const std::string& variant = "") {
  constexpr const char* kKernels[] = {
      "resident_sm90", "warp_specialised_sm90", "convert_sm90", "fused_sm90", "mma_sm80", "tiled", "simt"};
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
