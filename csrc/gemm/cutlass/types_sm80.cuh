// Our dtypes and layouts in CUTLASS's words.
#pragma once

#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include "gemm/cutlass/table_sm80.cuh"

namespace tilewright::gemm {

template <Math kMath>
using CutlassElement =
    std::conditional_t<kMath == Math::kBFloat16, cutlass::bfloat16_t,
                       std::conditional_t<kMath == Math::kFloat16, cutlass::half_t, ElementOf<kMath>>>;

template <bool kTransposed>
using CutlassLayout = std::conditional_t<kTransposed, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

}  // namespace tilewright::gemm
