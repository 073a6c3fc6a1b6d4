// tilewright._host: the planners and schedulers, runnable without a GPU, and what this build holds.
#include "core/matrix.h"
#include "python/bindings.h"
#include "runtime/gpu.h"
#include "runtime/nvrtc_compiler.h"
#include "runtime/switches.h"

namespace py = pybind11;
using namespace py::literals;
using namespace tilewright;

PYBIND11_MODULE(_host, module) {
  module.attr("backend") = TILEWRIGHT_CUDA ? "cuda" : TILEWRIGHT_HIP ? "hip" : "cpu";
  module.attr("architectures") = TILEWRIGHT_ARCHITECTURES;
  module.def("use_hopper_kernels", &use_hopper_kernels, "capability"_a);

  py::enum_<DType>(module, "DType")
      .value("bfloat16", DType::kBFloat16)
      .value("float16", DType::kFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64);

  py::class_<DeviceInfo>(module, "DeviceInfo")
      .def(py::init<int, int, int, bool, bool, int>(), "capability"_a, "multiprocessors"_a, "shared_bytes"_a,
           "hopper_kernels"_a, "amd"_a = false, "l2_bytes"_a = 0)
      .def_readonly("hopper_kernels", &DeviceInfo::hopper_kernels);

  // Planners look at an address for its alignment and never read through it.
  py::class_<Matrix>(module, "Matrix")
      .def(py::init<>())
      .def(py::init(
          [](uintptr_t address, DType dtype, int64_t rows, int64_t cols, int64_t row_stride, int64_t col_stride) {
            return Matrix{reinterpret_cast<char*>(address), dtype, rows, cols, row_stride, col_stride};
          }));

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
  bind_fp8(module.def_submodule("fp8"));
  bind_gemm(module.def_submodule("gemm"));
  bind_hadamard(module.def_submodule("hadamard"));
  bind_moe(module.def_submodule("moe"));
  bind_mxfp8(module.def_submodule("mxfp8"));
  bind_ternary(module.def_submodule("ternary"));
}
