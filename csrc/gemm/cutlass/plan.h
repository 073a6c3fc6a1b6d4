// What CUTLASS's grouped GEMMs can take, and where they are at least as good as the other kernels.
#pragma once

#include <optional>

#include "gemm/plan.h"

namespace tilewright::gemm {

// Which operand is column-major. Each layout is a kernel of its own.
enum class Layout { kRowMajor, kTransposedB, kTransposedA };
inline constexpr int kLayouts = 3;

// CUTLASS walks a problem's tiles row by row. In panels this wide, those that run together share operands in L2.
inline constexpr int kPanelCols = 2048;
// Each block scans the whole table of problems.
inline constexpr int kMaxTableEntries = 1 << 14;

inline bool is_cutlass(Kernel kernel) { return kernel >= Kernel::kCutlassSm80 && kernel <= Kernel::kCutlassSm100; }

TW_HOST_DEVICE int panels_of(int64_t cols) { return static_cast<int>(ceil_div(cols, kPanelCols)); }

TW_HOST_DEVICE Gemm panel_of(const Gemm& gemm, int panel) {
  const int64_t col = int64_t{panel} * kPanelCols, cols = at_most(gemm.b.cols - col, kPanelCols);
  return {gemm.a, gemm.b.slice_cols(col, cols), gemm.bias.slice_cols(col, cols), gemm.out.slice_cols(col, cols)};
}

// `b` and `bias` may hold those of several groups.
inline std::optional<Layout> cutlass_layout(const Gemm& gemm) {
  const int bytes = gemm.a.dtype == DType::kFloat64 ? 8 : 16;
  const auto reads = [bytes](const TensorView& matrix) {
    return has_plain_rows(matrix) && matrix.rows_aligned(bytes) &&
           (matrix.cols * matrix.bytes() | matrix.layer_stride) % bytes == 0;
  };
  if (!reads(gemm.out) || (gemm.bias.data && !gemm.bias.rows_aligned(bytes))) return std::nullopt;
  if (reads(gemm.a) && reads(gemm.b)) return Layout::kRowMajor;
  if (reads(gemm.a) && reads(gemm.b.transposed())) return Layout::kTransposedB;
  if (reads(gemm.a.transposed()) && reads(gemm.b)) return Layout::kTransposedA;
  return std::nullopt;
}

inline Gemm as_gemm(const SegmentGemm& problem) { return {problem.inputs, problem.weights, problem.bias, problem.out}; }

inline Gemm as_gemm(const SegmentWgrad& problem) { return {problem.left.transposed(), problem.right, {}, problem.out}; }

// A group may start at any row. That keeps an operand aligned if its rows are contiguous, or its elements are doubles.
template <class... Layouts>
bool serves_groups(std::optional<Layout> layout, Math math, Layouts... with_contiguous_rows) {
  return layout && (math == Math::kFloat64 || ((layout == with_contiguous_rows) || ...));
}

// The device's kernel for `math`, with as many blocks as it runs at once.
inline std::optional<Plan> cutlass_kernel(Math math, const DeviceInfo& device) {
  if (device.amd || device.overrides.cutlass == 0 || math == Math::kFloat32) return std::nullopt;
  const Kernel own = device.hopper_kernels ? Kernel::kCutlassSm90 : Kernel::kCutlassSm80;
  const int blocks = (device.shared_bytes < 150 << 10 ? 1 : 2) * device.sm_count;
  if (math == Math::kFloat64) return Plan{own, math, 64, 128, 1, blocks};
  if (math == Math::kTf32 || !(device.hopper_kernels || device.blackwell_kernels)) {
    return Plan{Kernel::kCutlassSm80, math, 128, 128, 1, blocks};
  }
  return Plan{device.hopper_kernels ? own : Kernel::kCutlassSm100, math, 128, 256, 1, device.sm_count / 2 * 2};
}

// On an H100 the sm_80 kernel is 1.03 to 1.6 times as fast as mma_sm80 from 64 in each dimension on. It takes the rest
// of K first, so the two give the same bits only for whole steps of 16.
inline bool cutlass_pays(const Plan& plan, int64_t rows, int64_t k, int64_t n, double tiles, const DeviceInfo& device) {
  if (plan.kernel != Kernel::kCutlassSm80 || plan.math == Math::kFloat64 || device.overrides.cutlass == 1) return true;
  return rows >= 64 && n >= 64 && k >= 64 && k % 16 == 0 && tiles >= device.sm_count;
}

// Hopper's other kernels waste no rows of a tile and are 1.06 to 2.5 times as fast, so there CUTLASS has float64 alone.
inline std::optional<Plan> cutlass_segment_kernel(Math math, const DeviceInfo& device) {
  const bool wanted = !device.hopper_kernels || math == Math::kFloat64 || device.overrides.cutlass == 1;
  return wanted ? cutlass_kernel(math, device) : std::nullopt;
}

inline std::optional<Plan> cutlass_plan(Math math, const SegmentGemm& problem, const DeviceInfo& device) {
  const std::optional<Plan> plan = cutlass_segment_kernel(math, device);
  const int64_t rows = problem.out.rows, n = problem.out.cols, groups = problem.ptr.groups();
  if (!plan || groups == 0 ||
      !serves_groups(cutlass_layout(as_gemm(problem)), math, Layout::kRowMajor, Layout::kTransposedB))
    return std::nullopt;
  const int64_t tiles = most_even_tiles(*plan, rows, n, groups);
  const bool fits = groups * panels_of(n) <= kMaxTableEntries && tiles < kMaxIndices / 2;
  return fits && cutlass_pays(*plan, rows / groups, problem.inputs.cols, n, tiles, device) ? plan : std::nullopt;
}

// Each piece of a group is a problem. Only float64 has partials in the output's dtype, which lets it split K.
inline std::optional<Plan> cutlass_plan(Math math, const SegmentWgrad& problem, const DeviceInfo& device) {
  const std::optional<Plan> kernel = cutlass_segment_kernel(math, device);
  if (!kernel || !serves_groups(cutlass_layout(as_gemm(problem)), math, Layout::kTransposedA)) return std::nullopt;
  const int64_t rows = problem.left.rows, k = problem.left.cols, n = problem.right.cols, groups = problem.ptr.groups();
  Plan plan = *kernel;
  plan.blocks *= 2;  // pieces differ in length, which a second wave of them evens out
  plan = with_split_k(plan, rows, groups, k, n, problem.left.dtype);
  if (math != Math::kFloat64 && device.overrides.cutlass == 1) {
    plan = *kernel;
    plan.partition = {.ranges = groups, .by_group = true};
  }
  const int64_t pieces = groups + plan.partition.ranges, tiles = pieces * output_tiles(plan, k, n);
  // CUTLASS deals its tiles out in turn. Where each has a block of its own, the GPU does the dealing.
  plan.blocks = math == Math::kFloat64 ? std::min(tiles, 8 * kernel->blocks) : kernel->blocks;
  const bool fits = pieces * panels_of(n) <= kMaxTableEntries && tiles < kMaxIndices / 2 &&
                    (math == Math::kFloat64 || plan.partition.by_group);
  return fits && cutlass_pays(plan, k, rows / groups / 16 * 16, n, tiles, device) ? std::optional(plan) : std::nullopt;
}

}  // namespace tilewright::gemm
