#include "kernels/hadamard/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace hadamard;

py::dict plan_transform(Source source, Element element, int64_t rows, int64_t cols, Plane x, Plane other, Plane weight,
                        Element weight_element, int block, Plane signs, int sign_bytes, const DeviceInfo& device) {
  const Signs sign_row{signs.data, signs.col_stride, sign_bytes};
  const Plan plan = plan_for(
      {source, element, rows, cols, x, other, weight, weight_element, 0, block, sign_row, false, {}, {}}, device);
  constexpr const char* kConfigs[] = {"short", "long", "any layout", "narrow"};
  const int64_t tile_cols = plan.config == Config::kNarrow ? cols : plan.warps * chunks_of(plan.config) * kChunkCols;
  return py::dict("name"_a = kConfigs[static_cast<int>(plan.config)], "tile"_a = py::make_tuple(plan.slots, tile_cols),
                  "blocks"_a = plan.pieces * plan.row_blocks, "threads"_a = plan.threads);
}

}  // namespace

void bind_hadamard(py::module_ module) {
  py::enum_<Source>(module, "Source")
      .value("plain", Source::kPlain)
      .value("norm", Source::kNorm)
      .value("add_norm", Source::kAddNorm)
      .value("swiglu", Source::kSwiglu);
  module.def("plan_transform", &plan_transform);
}

}  // namespace tilewright
