#include "kernels/moe/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace moe;

// Each GEMM of a layer that is not empty, in the order in which they run.
py::dict plan_layer(int64_t rows, int experts, const Matrix& hidden, const Matrix& gate_up, int64_t gate_up_stride,
                    const Matrix& down, int64_t down_stride, bool allow_tf32, const DeviceInfo& device) {
  const Layer layer{rows, experts, hidden, {gate_up, gate_up_stride}, {down, down_stride}};
  const LayerPlan feeds = plan_for(layer, device);
  const gemm::Offsets ptr{.groups = experts};
  const auto sorted = [&](int64_t cols) { return Matrix::dense(nullptr, hidden.dtype, rows, cols); };
  const auto named = [](const gemm::Plan& plan, const std::string& prefix) {
    py::dict description = describe_gemm_plan(plan);
    description["name"] = prefix + description["name"].cast<std::string>();
    return description;
  };
  const auto gemm = [&](const MatrixStack& weights, Feed feed = Feed::kPlain, int64_t fused_cols = 0) {
    const Matrix out = sorted(weights.first.cols);
    if (feed == Feed::kPlain)
      return named(plan_for(gemm::SegmentGemm{ptr, sorted(weights.first.rows), weights, {}, out, allow_tf32}, device),
                   "");
    const bool gathers = feed == Feed::kGather;
    return named(gemm_plan(out, fused_cols, experts, gathers, device), gathers ? "gathered_gated_" : "gated_");
  };
  const auto wgrad = [&](const Matrix& weights, Feed feed, int64_t sorted_cols) {
    if (feed == Feed::kGather) return named(wgrad_plan(sorted(sorted_cols), hidden.cols, experts, device), "gathered_");
    return named(plan_for(gemm::SegmentWgrad{ptr, sorted(weights.rows), sorted(weights.cols), {}, allow_tf32}, device),
                 "");
  };
  py::dict steps;
  steps["first product"] = gemm(layer.gate_up.transposed(), feeds.first_gemm, paired_cols(down.cols));
  steps["second product"] = gemm(layer.down.transposed());
  steps["gate gradient"] = gemm(layer.down, feeds.gate_gradient, down.cols);
  steps["down gradient"] = wgrad(down, feeds.down_gradient, down.cols);
  steps["hidden gradient"] = gemm(layer.gate_up);
  steps["gate_up gradient"] = wgrad(gate_up, feeds.gate_up_gradient, gate_up.rows);
  return steps;
}

// Each operand is its address, and its strides between rows, columns and layers.
py::dict plan_fp8(int groups, int64_t rows, int64_t k, int64_t cols, bool fnuz, const std::array<int64_t, 4>& inputs,
                  const std::array<int64_t, 4>& weights, const DeviceInfo& device) {
  const auto plane = [](const auto& at) { return Plane{reinterpret_cast<char*>(at[0]), at[1], at[2], at[3]}; };
  const Matrix out = Matrix::dense(nullptr, DType::kBFloat16, rows, cols);
  const Fp8 format = fnuz ? Fp8::kE4M3Fnuz : Fp8::kE4M3;
  return describe_gemm_plan(
      plan_for(Fp8Gemm{{.groups = groups}, format, k, plane(inputs), {}, plane(weights), {}, out}, device));
}

py::tuple plan_sort(int slots, int experts) {
  const SortPlan plan = sort_plan(slots, experts);
  return py::make_tuple(plan.span, plan.blocks, plan.workspace_bytes);
}

}  // namespace

void bind_moe(py::module_ module) {
  module.def("plan_layer", &plan_layer);
  module.def("plan_fp8", &plan_fp8);
  module.def("plan_sort", &plan_sort);
}

}  // namespace tilewright
