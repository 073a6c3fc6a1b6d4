// Element types, their conversions, and fp32 as a sum of two TF32 terms.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/element.h"
#include "core/matrix.h"

namespace tilewright {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

template <class T>
using AccumulatorOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Of a 16-bit type.
template <class T>
inline constexpr Element kElementOf = std::is_same_v<T, Float16> ? Element::kFloat16 : Element::kBFloat16;

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
void with_element_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat16:
      return body(Float16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
  }
}

// Elements that move in one access.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(smaller<int>(sizeof(T) * kCount, 16)) Vector {
  T values[kCount];
};

template <class T>
TW_DEVICE T& element(const Matrix& matrix, int64_t row, int64_t col) {
  return reinterpret_cast<T*>(matrix.data)[row * matrix.row_stride + col * matrix.col_stride];
}

// The bits of two terms whose sum is an fp32 value to within 2^-21. The tensor cores ignore the last 13 bits
// of each. The high term of an infinity or a NaN is itself, and the low term NaN: see add_cross_terms.
struct Tf32Terms {
  uint32_t high;
  uint32_t low;
};

TW_DEVICE Tf32Terms terms_with_high(uint32_t bits, uint32_t high) {
  return {high, __float_as_uint(__uint_as_float(bits) - __uint_as_float(high & 0xffffe000u))};
}

TW_DEVICE Tf32Terms split_truncated(uint32_t bits) { return terms_with_high(bits, bits); }

// Gives the low term a random sign. With one operand split so, the product of the low terms can be dropped
// without bias. Values that would round up to infinity are truncated.
TW_DEVICE Tf32Terms split_rounded(uint32_t bits) {
  return terms_with_high(bits, fabsf(__uint_as_float(bits)) < 3.4e38f ? bits + 0x1000u : bits);
}

// `main` accumulates products of high terms, `cross` those of a high and a low one. An infinite operand makes
// `cross` NaN, while `main` is already the right answer.
TW_DEVICE float add_cross_terms(float main, float cross) { return isinf(main) ? main : main + cross; }

// For adding the high products on top of the cross products instead. NaN becomes a finite value, which the
// infinity or NaN that caused it then swallows.
TW_DEVICE float without_nan(float cross) { return fmaxf(cross, -3.4e38f); }

}  // namespace tilewright
