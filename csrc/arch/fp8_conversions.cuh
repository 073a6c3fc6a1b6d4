// FP8 codes, four to a word: converted in hardware where it has the format, and to the same bits in
// software where it has not.
#pragma once

#include "core/fp8.h"

// AMD's instructions have one name for both kinds of format, and each chip means one kind by it.
#if defined(__gfx942__)
#define TW_AMD_CONVERTS(format) is_fnuz(format)
#elif defined(__gfx950__)
#define TW_AMD_CONVERTS(format) (!is_fnuz(format))
#endif

namespace tilewright {

// Where hardware converts the common formats, this stays out of line and costs their kernels no registers.
#if __CUDA_ARCH__ >= 890
static __device__ __noinline__
#else
TW_DEVICE
#endif
    uint32_t encode_four_in_software(float a, float b, float c, float d, DType format) {
  return encode_fp8(a, format) | encode_fp8(b, format) << 8 | encode_fp8(c, format) << 16 | encode_fp8(d, format) << 24;
}

#if defined(TW_AMD_CONVERTS)
// The instruction does not saturate, and the clamp before it loses NaN.
TW_DEVICE uint32_t encode_four_on_amd(const float* four, DType format) {
  float clamped[4];
  uint32_t nans = 0;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    clamped[index] = __builtin_amdgcn_fmed3f(four[index], largest_value(format), -largest_value(format));
    nans |= four[index] == four[index] ? 0 : 0xffu << 8 * index;
  }
  const auto [a, b, c, d] = clamped;
  const uint32_t codes =
      layout_of(format).mantissa_bits == 3
          ? __builtin_amdgcn_cvt_pk_fp8_f32(c, d, __builtin_amdgcn_cvt_pk_fp8_f32(a, b, 0, false), true)
          : __builtin_amdgcn_cvt_pk_bf8_f32(c, d, __builtin_amdgcn_cvt_pk_bf8_f32(a, b, 0, false), true);
  return (codes & ~nans) | (nans & (is_fnuz(format) ? 0x80808080 : 0x7f7f7f7f));
}
#endif

// The codes of 4 * kWords values, the first in the lowest byte.
template <int kWords>
TW_DEVICE void encode_fp8_words(const float* values, DType format, uint32_t (&words)[kWords]) {
#if __CUDA_ARCH__ >= 890
#define TW_CONVERT_FOUR(TYPE)                                                                      \
  _Pragma("unroll") for (int word = 0; word < kWords; ++word) {                                    \
    const float* four = values + 4 * word;                                                         \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." TYPE ".f32 low, %2, %1; cvt.rn.satfinite." TYPE \
        ".f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                            \
        : "=r"(words[word])                                                                        \
        : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));                                 \
  }
  if (format == DType::kE4M3) {
    TW_CONVERT_FOUR("e4m3x2")
    return;
  }
  if (format == DType::kE5M2) {
    TW_CONVERT_FOUR("e5m2x2")
    return;
  }
#undef TW_CONVERT_FOUR
#elif defined(TW_AMD_CONVERTS)
  if (TW_AMD_CONVERTS(format)) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) words[word] = encode_four_on_amd(values + 4 * word, format);
    return;
  }
#endif
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const float* four = values + 4 * word;
    words[word] = encode_four_in_software(four[0], four[1], four[2], four[3], format);
  }
}

template <int kWords>
TW_DEVICE void decode_fp8_words(const uint32_t (&words)[kWords], DType format, float* values) {
#if __CUDA_ARCH__ >= 890
  if (!is_fnuz(format)) {
#pragma unroll
    for (int pair = 0; pair < 2 * kWords; ++pair) {
      const uint16_t codes = words[pair / 2] >> pair % 2 * 16;
      uint32_t halves = __byte_perm(codes, 0, 0x1404);  // E5M2 is the upper byte of an fp16
      if (format == DType::kE4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
      values[2 * pair] = widen<DType::kFloat16>(halves);
      values[2 * pair + 1] = widen<DType::kFloat16>(halves >> 16);
    }
    return;
  }
#elif defined(TW_AMD_CONVERTS)
  if (TW_AMD_CONVERTS(format)) {
#pragma unroll
    for (int pair = 0; pair < 2 * kWords; ++pair) {
      const uint32_t codes = words[pair / 2] >> pair % 2 * 16;
      const auto two = layout_of(format).mantissa_bits == 3 ? __builtin_amdgcn_cvt_pk_f32_fp8(codes, false)
                                                            : __builtin_amdgcn_cvt_pk_f32_bf8(codes, false);
      values[2 * pair] = two[0];
      values[2 * pair + 1] = two[1];
    }
    return;
  }
#endif
#pragma unroll
  for (int byte = 0; byte < 4 * kWords; ++byte)
    values[byte] = decode_fp8(words[byte / 4] >> byte % 4 * 8 & 0xff, format);
}

}  // namespace tilewright
