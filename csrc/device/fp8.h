// The FP8 formats: rounding to them, reading them, and the scale that fills their range.
#pragma once

#include "device/element.h"

namespace tilewright {

// The FNUZ forms have no infinity and no negative zero, whose code is their NaN.
enum class Fp8 { kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz };

TW_HOST_DEVICE constexpr bool is_fnuz(Fp8 format) { return format >= Fp8::kE4M3Fnuz; }

TW_HOST_DEVICE constexpr SmallFloat layout_of(Fp8 format) {
  const bool e4m3 = format == Fp8::kE4M3 || format == Fp8::kE4M3Fnuz;
  return {e4m3 ? 3 : 2, (e4m3 ? 7 : 15) + is_fnuz(format)};
}

TW_HOST_DEVICE constexpr float largest_value(Fp8 format) {
  return format == Fp8::kE4M3 ? 448.f : format == Fp8::kE4M3Fnuz ? 240.f : 57344.f;
}

// Rounds to nearest even and saturates. Every NaN gets the same code.
TW_HOST_DEVICE uint32_t encode_fp8(float value, Fp8 format) {
  const uint32_t magnitude = to_bits(value) & kMagnitudeBits, fnuz = is_fnuz(format);
  const uint32_t code = layout_of(format).nearest_code(from_bits(smaller(magnitude, to_bits(largest_value(format)))));
  const uint32_t sign = code >= fnuz ? to_bits(value) >> 31 << 7 : 0;
  return magnitude > kInfinityBits ? 0x7f + fnuz : code | sign;
}

TW_HOST_DEVICE float decode_fp8(uint32_t byte, Fp8 format) {
  const uint32_t code = byte & 0x7f;
  uint32_t bits = to_bits(layout_of(format).magnitude_of(code));
  if (bits > to_bits(largest_value(format))) bits = code == 0x7c ? kInfinityBits : kMagnitudeBits;
  if (is_fnuz(format) && byte == 0x80) bits = kMagnitudeBits;
  return from_bits(bits | byte >> 7 << 31);
}

TW_HOST_DEVICE bool is_positive_and_finite(float value) { return to_bits(value) - 1 < kInfinityBits - 1; }

// How an amax becomes a scale.
struct ScaleRule {
  float target;  // what the amax is scaled to
  bool power_of_two;

  TW_HOST_DEVICE float operator()(float amax) const {
    if (!is_positive_and_finite(amax)) return 1;
    uint32_t bits = smaller(to_bits(target / amax), kInfinityBits - 1);
    if (power_of_two) {
      if (bits & kInfinityBits) return from_bits(bits & kInfinityBits);
      while (bits & (bits - 1)) bits &= bits - 1;  // a subnormal keeps its highest bit
    }
    return from_bits(bits);
  }

  // For a block, from the largest of its magnitudes' bits. NaN if that is not finite, so that nothing hides it.
  TW_HOST_DEVICE float of_block(uint32_t magnitude) const {
    return magnitude < kInfinityBits ? (*this)(from_bits(magnitude)) : from_bits(kMagnitudeBits);
  }
};

#if defined(__CUDACC__)

// Where hardware converts the common formats, this stays out of line and costs their kernels no registers.
#if __CUDA_ARCH__ >= 890
static __device__ __noinline__
#else
TW_DEVICE
#endif
    uint32_t encode_four_in_software(float a, float b, float c, float d, Fp8 format) {
  return encode_fp8(a, format) | encode_fp8(b, format) << 8 | encode_fp8(c, format) << 16 | encode_fp8(d, format) << 24;
}

// The codes of 4 * kWords values, the first in the lowest byte.
template <int kWords>
TW_DEVICE void encode_fp8_words(const float* values, Fp8 format, uint32_t (&words)[kWords]) {
#if __CUDA_ARCH__ >= 890
#define TW_CONVERT_FOUR(TYPE)                                                                      \
  _Pragma("unroll") for (int word = 0; word < kWords; ++word) {                                    \
    const float* four = values + 4 * word;                                                         \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." TYPE ".f32 low, %2, %1; cvt.rn.satfinite." TYPE \
        ".f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                            \
        : "=r"(words[word])                                                                        \
        : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));                                 \
  }
  if (format == Fp8::kE4M3) {
    TW_CONVERT_FOUR("e4m3x2")
    return;
  }
  if (format == Fp8::kE5M2) {
    TW_CONVERT_FOUR("e5m2x2")
    return;
  }
#undef TW_CONVERT_FOUR
#endif
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const float* four = values + 4 * word;
    words[word] = encode_four_in_software(four[0], four[1], four[2], four[3], format);
  }
}

template <int kWords>
TW_DEVICE void decode_fp8_words(const uint32_t (&words)[kWords], Fp8 format, float* values) {
#if __CUDA_ARCH__ >= 890
  if (!is_fnuz(format)) {
#pragma unroll
    for (int pair = 0; pair < 2 * kWords; ++pair) {
      const uint16_t codes = words[pair / 2] >> pair % 2 * 16;
      uint32_t halves = __byte_perm(codes, 0, 0x1404);  // E5M2 is the upper byte of an fp16
      if (format == Fp8::kE4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
      values[2 * pair] = widen<Element::kFloat16>(halves);
      values[2 * pair + 1] = widen<Element::kFloat16>(halves >> 16);
    }
    return;
  }
#endif
#pragma unroll
  for (int byte = 0; byte < 4 * kWords; ++byte)
    values[byte] = decode_fp8(words[byte / 4] >> byte % 4 * 8 & 0xff, format);
}

#endif

}  // namespace tilewright
