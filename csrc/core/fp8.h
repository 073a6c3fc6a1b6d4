// The FP8 formats: rounding to them, reading them, and the scale that fills their range.
#pragma once

#include "core/dtype.h"

namespace tilewright {

TW_HOST_DEVICE constexpr bool is_fnuz(DType format) { return format >= DType::kE4M3Fnuz; }

TW_HOST_DEVICE constexpr SmallFloat layout_of(DType format) {
  const bool e4m3 = format == DType::kE4M3 || format == DType::kE4M3Fnuz;
  return {e4m3 ? 3 : 2, (e4m3 ? 7 : 15) + is_fnuz(format)};
}

TW_HOST_DEVICE constexpr float largest_value(DType format) {
  return format == DType::kE4M3 ? 448.f : format == DType::kE4M3Fnuz ? 240.f : 57344.f;
}

// Rounds to nearest even and saturates. Every NaN gets the same code.
TW_HOST_DEVICE uint32_t encode_fp8(float value, DType format) {
  const uint32_t magnitude = to_bits(value) & kMagnitudeBits, fnuz = is_fnuz(format);
  const uint32_t code = layout_of(format).nearest_code(from_bits(smaller(magnitude, to_bits(largest_value(format)))));
  const uint32_t sign = code >= fnuz ? to_bits(value) >> 31 << 7 : 0;
  return magnitude > kInfinityBits ? 0x7f + fnuz : code | sign;
}

TW_HOST_DEVICE float decode_fp8(uint32_t byte, DType format) {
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

}  // namespace tilewright
