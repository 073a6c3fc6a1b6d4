#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace tilewright {

void bind_attention(pybind11::module_ module);
void bind_gemm(pybind11::module_ module);

}  // namespace tilewright
