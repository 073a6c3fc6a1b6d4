// CUDA's floating-point types, and fp32 as a sum of two TF32 terms.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "arch/vector.cuh"
#include "core/tensor_view.h"

namespace tilewright {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

template <class T>
using AccumulatorOf = typename SizeTraits<sizeof(T)>::Real;

// Between these types and DType.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Float16> ? DType::kFloat16 : dtype_of_size(sizeof(T));
template <DType kDType>
using TypeOf = std::conditional_t<element_bytes(kDType) != 2, RealOf<kDType>,
                                  std::conditional_t<kDType == DType::kFloat16, Float16, BFloat16>>;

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
