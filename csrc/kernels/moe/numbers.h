// The four dtypes as they are stored and as they are computed with, on the CPU or a GPU.
#pragma once

#include <type_traits>

#include "core/element.h"
#include "core/matrix.h"

namespace tilewright::moe {

template <DType kDType>
struct Number {
  static constexpr bool kHalf = element_bytes(kDType) == 2;
  static constexpr Element kElement = kDType == DType::kFloat16 ? Element::kFloat16 : Element::kBFloat16;  // if so
  using Real = std::conditional_t<kDType == DType::kFloat64, double, float>;
  using Stored = std::conditional_t<kHalf, uint16_t, Real>;

  TW_HOST_DEVICE static Real value(Stored stored) {
    if constexpr (kHalf) return widen<kElement>(stored);
    return stored;
  }

  TW_HOST_DEVICE static Stored nearest(Real value) {
    if constexpr (kHalf) return narrow<kElement>(value);
    return value;
  }

  TW_HOST_DEVICE static Stored* at(const Matrix& matrix, int64_t row, int64_t col = 0) {
    return reinterpret_cast<Stored*>(matrix.data) + row * matrix.row_stride + col * matrix.col_stride;
  }
};

// Returns body(Number<dtype>{}).
template <class Body>
TW_HOST_DEVICE auto with_number(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) return body(Number<DType::kBFloat16>{});
  if (dtype == DType::kFloat16) return body(Number<DType::kFloat16>{});
  if (dtype == DType::kFloat32) return body(Number<DType::kFloat32>{});
  return body(Number<DType::kFloat64>{});
}

// An element of a matrix whose dtype is known only at run time, or 1 if the matrix is absent.
template <class Real>
TW_HOST_DEVICE Real weight_at(const Matrix& matrix, int64_t row, int64_t col = 0) {
  if (!matrix.data) return 1;
  return with_number(matrix.dtype, [&]<class N>(N) -> Real { return N::value(*N::at(matrix, row, col)); });
}

template <class Real>
TW_HOST_DEVICE void set_weight(const Matrix& matrix, int64_t row, int64_t col, Real value) {
  if (matrix.data) with_number(matrix.dtype, [&]<class N>(N) { *N::at(matrix, row, col) = N::nearest(value); });
}

}  // namespace tilewright::moe
