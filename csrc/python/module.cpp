// tilewright._host: the schedulers and NVRTC, runnable without a GPU, and what this build holds.
#include "kernels/ternary/config.h"
#include "python/bindings.h"
#include "runtime/nvrtc_compiler.h"

namespace py = pybind11;
using namespace py::literals;
using namespace tilewright;

PYBIND11_MODULE(_host, module) {
  module.attr("backend") = TILEWRIGHT_CUDA ? "cuda" : TILEWRIGHT_HIP ? "hip" : "cpu";
  module.attr("architectures") = TILEWRIGHT_ARCHITECTURES;

  module.attr("ternary_row_tiles") = ternary::kRowTiles;

  py::module_ compiler = module.def_submodule("nvrtc");
  compiler.def("compile", [](const std::string& source, int capability) {
    std::string cubin;
    {
      const py::gil_scoped_release other_threads_may_run;
      cubin = nvrtc::compile_cached(source, capability);
    }
    return py::bytes(cubin);
  });

  bind_attention(module.def_submodule("attention"));
  bind_gemm(module.def_submodule("gemm"));
}
