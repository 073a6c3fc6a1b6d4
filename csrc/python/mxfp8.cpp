#include "kernels/mxfp8/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace mxfp8;
using Shape = std::array<int64_t, 3>;

// A new output. Planners look at an address for its alignment and never read through it.
Plane fresh(int64_t rows, int64_t cols, int bytes = 1) {
  return {reinterpret_cast<char*>(256), cols * bytes, bytes, rows * cols * bytes};
}

py::dict describe(const Plan& plan, int64_t workspace_bytes) {
  constexpr const char* kConfigs[] = {"small", "large", "any layout"};
  return py::dict("name"_a = kConfigs[static_cast<int>(plan.config)],
                  "tile"_a = py::make_tuple(plan.geometry.rows, plan.geometry.cols), "blocks"_a = plan.tiles,
                  "threads"_a = plan.geometry.threads(), "workspace_bytes"_a = workspace_bytes);
}

py::dict plan_quantize(Mode mode, Element input, Shape shape, Plane x, Plane up, Plane grad, bool along_cols, bool both,
                       bool swizzle, const DeviceInfo& device) {
  const auto [layers, rows, cols] = shape;
  const auto output = [swizzle](int64_t lines, int64_t length, bool transposed) {
    return Output{fresh(lines, length), transposed, {fresh(lines, ceil_div(length, kBlockSize)), swizzle}};
  };
  Quantize problem{};
  std::tie(problem.mode, problem.input, problem.x, problem.up, problem.grad) = std::tie(mode, input, x, up, grad);
  problem.extents = {layers, rows, cols};
  if (both) problem.along_cols = output(cols, rows, true);
  if (along_cols) {
    problem.along_cols = {fresh(rows, cols), false, {fresh(ceil_div(rows, kBlockSize), cols).transposed(), swizzle}};
  } else {
    problem.along_rows = output(rows, cols, false);
  }
  simplify(problem);
  return describe(plan_for(problem, device), sizeof(float) * partial_sum_rows(problem) * cols);
}

py::dict plan_dequantize(Shape shape, Plane data, Plane scales, bool along_cols, bool swizzle) {
  const auto [layers, rows, cols] = shape;
  Dequantize problem{{layers, rows, cols}, {}, data, {scales, swizzle}, along_cols, {}, fresh(rows, cols, 2)};
  simplify(problem);
  return describe(plan_for(problem), 0);
}

}  // namespace

void bind_mxfp8(py::module_ module) {
  py::enum_<Mode>(module, "Mode")
      .value("plain", Mode::kPlain)
      .value("sums", Mode::kSums)
      .value("gated", Mode::kGated)
      .value("gated_backward", Mode::kGatedBackward);
  module.def("plan_quantize", &plan_quantize);
  module.def("plan_dequantize", &plan_dequantize);
}

}  // namespace tilewright
