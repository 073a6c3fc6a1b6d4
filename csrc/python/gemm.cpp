#include "gemm/planner.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace gemm;

py::dict describe(const Plan& plan) {
  constexpr const char* kKernels[] = {
      "resident_sm90", "warp_specialised_sm90", "convert_sm90", "fused_sm90", "mma_sm80", "tiled", "simt"};
  constexpr const char* kMaths[] = {"bf16", "fp16", "tf32", "3xtf32", "fp64", "fp32"};
  return py::dict("name"_a = kKernels[static_cast<int>(plan.kernel)], "math"_a = kMaths[static_cast<int>(plan.math)],
                  "tile"_a = py::make_tuple(plan.tile_rows, plan.tile_cols), "blocks"_a = plan.blocks,
                  "workspace_bytes"_a = plan.workspace_bytes);
}

Offsets offsets_of(const std::vector<int64_t>& ptr) { return {ptr.data(), 1, static_cast<int>(ptr.size()) - 1, true}; }

Matrix fresh(DType dtype, int64_t rows, int64_t cols) { return Matrix::dense(nullptr, dtype, rows, cols); }

py::dict plan_gemm(int groups, const Matrix& inputs, const Matrix& weights, int64_t weight_stride, const Matrix& bias,
                   bool allow_tf32, const DeviceInfo& device) {
  const Matrix out = fresh(inputs.dtype, inputs.rows, weights.cols);
  return describe(
      plan_for(SegmentGemm{{.groups = groups}, inputs, {weights, weight_stride}, bias, out, allow_tf32}, device));
}

py::dict plan_wgrad(int groups, const Matrix& left, const Matrix& right, bool allow_tf32, const DeviceInfo& device) {
  return describe(plan_for(SegmentWgrad{{.groups = groups}, left, right, {}, allow_tf32}, device));
}

py::object plan_fused(int groups, const Matrix& grad, const Matrix& inputs, const Matrix& weights,
                      int64_t weight_stride, bool allow_tf32, const DeviceInfo& device) {
  const Offsets ptr{.groups = groups};
  const SegmentGemm gemm{
      ptr, grad, {weights.transposed(), weight_stride}, {}, fresh(inputs.dtype, inputs.rows, inputs.cols), allow_tf32};
  const std::optional<Plan> plan = fused_plan({gemm, {ptr, inputs, grad, {}, allow_tf32}}, device);
  return plan ? py::object(describe(*plan)) : py::none();
}

py::dict plan_sum(int groups, const Matrix& values, const DeviceInfo& device) {
  return describe(plan_for(SegmentSum{{.groups = groups}, values, {}}, device));
}

py::dict plan_grouped(const std::vector<std::pair<Matrix, Matrix>>& pairs, bool allow_tf32, const DeviceInfo& device) {
  GroupedGemm problem{{}, allow_tf32};
  for (const auto& [a, b] : pairs) problem.gemms.push_back({a, b, {}, fresh(a.dtype, a.rows, b.cols)});
  return describe(plan_for(problem, device).plan);
}

// Per range: its pieces as (group, begin, rows, slot), and its cut group as (group, first range, last range).
py::list row_ranges(const std::vector<int64_t>& ptr, int64_t count, int group_cost, int alignment, int waves,
                    bool by_group) {
  const Offsets offsets = offsets_of(ptr);
  const Partition partition{count, group_cost, alignment, waves, by_group};
  const RowRanges ranges(offsets, partition);
  py::list result;
  for (int64_t range = 0; range < count; ++range) {
    py::list pieces;
    ranges.for_each_piece(range, [&](const Piece& piece) {
      pieces.append(py::make_tuple(piece.group, piece.begin, piece.rows, piece.slot));
    });
    const auto cut = by_group ? RowRanges::CutGroup{} : ranges.cut_group(range);
    result.append(py::make_tuple(pieces, py::make_tuple(cut.group, cut.first_range, cut.last_range)));
  }
  return result;
}

// Every tile in order, as (group, begin, rows, column tile).
py::list even_tiles(const std::vector<int64_t>& ptr, int cols) {
  const Offsets offsets = offsets_of(ptr);
  EvenTiles tiles(offsets, cols);
  py::list result;
  for (EvenTiles::Tile tile; (tile = tiles.find(result.size())).group >= 0;) {
    result.append(py::make_tuple(tile.group, tile.begin, tile.rows, tile.col));
  }
  return result;
}

}  // namespace

py::dict describe_gemm_plan(const Plan& plan) { return describe(plan); }

void bind_gemm(py::module_ module) {
  module.def("plan_gemm", &plan_gemm);
  module.def("plan_wgrad", &plan_wgrad);
  module.def("plan_fused", &plan_fused);
  module.def("plan_sum", &plan_sum);
  module.def("plan_grouped", &plan_grouped);
  module.def("row_ranges", &row_ranges);
  module.def("even_tiles", &even_tiles);
}

}  // namespace tilewright
