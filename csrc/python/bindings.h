#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace tilewright {

namespace gemm {
struct Plan;
}

pybind11::dict describe_gemm_plan(const gemm::Plan& plan);

void bind_attention(pybind11::module_ module);
void bind_fp8(pybind11::module_ module);
void bind_gemm(pybind11::module_ module);
void bind_hadamard(pybind11::module_ module);
void bind_moe(pybind11::module_ module);
void bind_mxfp8(pybind11::module_ module);
void bind_ternary(pybind11::module_ module);

}  // namespace tilewright
