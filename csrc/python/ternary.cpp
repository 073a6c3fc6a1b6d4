#include "kernels/ternary/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace ternary;

py::dict describe(const char* name, int64_t rows, int64_t tokens, int64_t blocks, int64_t workspace_bytes = 0) {
  return py::dict("name"_a = name, "tile"_a = py::make_tuple(rows, tokens), "blocks"_a = blocks,
                  "workspace_bytes"_a = workspace_bytes);
}

// A slab's tile is its lines by all the tokens, and its blocks are the slabs.
py::dict plan_slabs(Element element, int64_t tokens, int64_t width, int64_t k) {
  const int64_t line_bytes = k * element_bytes(element), lines = slab_lines(width, line_bytes, kGpuSlabBytes);
  return describe("slabs", lines, tokens, ceil_div(width, lines), lines * line_bytes);
}

py::dict plan_linear(Element element, int64_t tokens, Plane weights, int64_t rows, int64_t cols, int group,
                     const DeviceInfo& device) {
  const Linear problem{element, tokens, {}, {weights.data, weights.row_stride, rows, cols, group}, {}, nullptr, 0};
  const int64_t passes = ceil_div(tokens, kPassTokens);
  if (takes_slabs_on_gpu(problem, device)) return plan_slabs(element, tokens, rows, cols);
  const auto [kernel, mat_vec, gemm] = plan_for(problem, device);
  if (kernel == Kernel::kFma) return describe("fma", kFmaRows, kPassTokens, ceil_div(rows, kFmaRows) * passes);
  const int64_t copy_bytes = padded_copy_bytes(problem);
  if (kernel == Kernel::kWgmmaSm90) {
    return describe("wgmma_sm90", gemm.warpgroups * kWarpgroupRows, gemm.tile_tokens, gemm.blocks,
                    copy_bytes + gemm.stream_k_bytes());
  }
  return describe(kernel == Kernel::kMmaSm90 ? "mma_sm90" : "mma_sm80", mat_vec.row_tile, kPassTokens,
                  mat_vec.blocks * passes, copy_bytes);
}

}  // namespace

void bind_ternary(py::module_ module) {
  module.attr("row_tiles") = kRowTiles;
  module.def("plan_linear", &plan_linear);
  module.def("plan_slabs", &plan_slabs);
}

}  // namespace tilewright
