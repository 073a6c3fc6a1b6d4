// Models of the AMD instructions that the kernels name, after AMD's documentation.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "threads.h"

namespace emulation {

// gfx942's formats. Code 128 is NaN, which is also what an overflow gives.
template <int kMantissaBits>
struct Fnuz {
  static float value(uint8_t code) {
    if (code == 128) return NAN;
    const int exponent = code % 128 >> kMantissaBits, bias = 1 << (6 - kMantissaBits);
    const int mantissa = code % (1 << kMantissaBits) + (exponent > 0) * (1 << kMantissaBits);
    return std::ldexp(code > 128 ? -mantissa : mantissa, std::max(exponent, 1) - bias - kMantissaBits);
  }

  static uint32_t code(float number) {
    const float magnitude = std::fabs(number);
    if (!(magnitude <= value(127))) return 128;
    int below = 0;
    for (int step = 64; step > 0; step /= 2) below += value(below + step) <= magnitude ? step : 0;
    const float middle = below < 127 ? (value(below) + value(below + 1)) / 2 : INFINITY;
    const int nearest = below + (magnitude > middle || (magnitude == middle && below % 2));
    return nearest + (nearest > 0 && number < 0) * 128;
  }

  static uint32_t pack(float a, float b, uint32_t old, bool high) {
    const uint32_t pair = code(a) | code(b) << 8;
    return high ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
  }

  static auto unpack(uint32_t codes, bool high) {
    using Pair = float __attribute__((vector_size(8)));
    return Pair{value(codes >> 16 * high), value(codes >> (16 * high + 8))};
  }
};

template <class Scalar>
double number(Scalar scalar) {
  if constexpr (std::is_same_v<Scalar, short>) return __builtin_bit_cast(float, static_cast<uint32_t>(scalar) << 16);
  return scalar;
}

// A 16 x 16 MMA. Lane l holds line l % 16 of each operand: with 64 lanes the l / 16'th quarter of K, with
// 32 all of it. It gets column l % 16 of the result, whose rows go to the lanes in runs or alternately.
template <bool kInTurns, class Operand, class Sums>
Sums matrix_product(Operand a, Operand b, Sums sums) {
  const Operand own[] = {a, b};
  meet_warp(own, [&sums](const void* const* lanes) {
    constexpr int kGroups = kLanes / 16, kRows = 16 / kGroups;
    const int col = threadIdx.x % 16, group = threadIdx.x % kLanes / 16;
    for (int index = 0; index < kRows; ++index) {
      const int row = kInTurns ? index * kGroups + group : group * kRows + index;
      for (int first = kLanes == 64 ? 0 : 16 * group; first < kLanes; first += kLanes == 64 ? 16 : kLanes) {
        const Operand &left = static_cast<const Operand*>(lanes[first + row])[0],
                      &right = static_cast<const Operand*>(lanes[first + col])[1];
        if constexpr (std::is_floating_point_v<Operand>) {
          sums[index] = std::fma(left, right, sums[index]);
        } else {
          for (unsigned step = 0; step < sizeof(Operand) / 2; ++step)
            sums[index] += number(left[step]) * number(right[step]);
        }
      }
    }
  });
  return sums;
}

}  // namespace emulation

// A NaN gives the smallest of the three.
#define __builtin_amdgcn_fmed3f(value, high, low) std::fmin(std::fmax(value, low), high)
#define __builtin_amdgcn_cvt_pk_fp8_f32 emulation::Fnuz<3>::pack
#define __builtin_amdgcn_cvt_pk_bf8_f32 emulation::Fnuz<2>::pack
#define __builtin_amdgcn_cvt_pk_f32_fp8 emulation::Fnuz<3>::unpack
#define __builtin_amdgcn_cvt_pk_f32_bf8 emulation::Fnuz<2>::unpack
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) emulation::matrix_product<false>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) emulation::matrix_product<false>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, ...) emulation::matrix_product<false>(a, b, c)
#define __builtin_amdgcn_mfma_f64_16x16x4f64(a, b, c, ...) emulation::matrix_product<true>(a, b, c)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 emulation::matrix_product<true>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 emulation::matrix_product<true>
