// PQ2_0: a group is an fp16 scale `d`, then a 2-bit code `c` for each weight, lowest bits first. The weight is
// (c - 1) * d. Groups of 64 weights in place of 128 are GGUF's Q2_0. Q1_0 has one bit for each of 128: -d or d.
#pragma once

#include "core/activation.h"
#include "core/with_constant.h"

namespace tilewright::ternary {

// The codes of a halfword, which is the largest unit that every group is aligned to.
inline constexpr int kHalfwordCodes = 8;

struct Format {
  int group;  // the weights that share a scale
  int bits;

  TW_HOST_DEVICE constexpr int group_bytes() const { return 2 + group * bits / 8; }
  constexpr bool operator==(const Format&) const = default;
};

inline constexpr Format kPq2{128, 2}, kQ2{64, 2}, kQ1{128, 1};

template <class Body>
void with_format(Format format, Body&& body) {
  with_constant<kPq2, kQ2, kQ1>(format, body);
}

// Each row is contiguous, from an even address.
struct Packed {
  char* data;
  int64_t row_stride;
  int64_t rows;
  int64_t cols;  // in weights
  Format format;

  TW_HOST_DEVICE int64_t groups() const { return group_of(cols); }
  TW_HOST_DEVICE int64_t row_bytes() const { return groups() * format.group_bytes(); }
  TW_HOST_DEVICE char* row(int64_t index) const { return data + index * row_stride; }

  // Where, within a row, the scale and the codes of a column lie. `col` is a multiple of kHalfwordCodes.
  TW_HOST_DEVICE int64_t scale_offset(int64_t col) const { return group_of(col) * format.group_bytes(); }
  TW_HOST_DEVICE int64_t codes_offset(int64_t col) const { return col / 8 * format.bits + 2 * group_of(col) + 2; }

  // A halfword of 2-bit codes, whatever the format.
  TW_HOST_DEVICE uint32_t codes_at(char* address) const {
    if (format.bits == 2) return bits_at<2>(address);
    uint32_t bits = bits_at<1>(address);
    bits = (bits | bits << 4) & 0x0f0f;
    bits = (bits | bits << 2) & 0x3333;
    return ((bits | bits << 1) & 0x5555) << 1;
  }

  TW_HOST_DEVICE Packed slice_rows(int64_t begin, int64_t count) const {
    return {row(begin), row_stride, count, cols, format};
  }

  // What the address and length of every row are multiples of, up to 16 bytes.
  int alignment() const {
    const uint64_t bits = reinterpret_cast<uintptr_t>(data) | (rows > 1 ? row_stride : 0) | row_bytes() | 16;
    return bits & -bits;
  }

 private:
  TW_HOST_DEVICE int64_t group_of(int64_t col) const { return col >> (format.group == 64 ? 6 : 7); }
};

// c - 1 for the code at `index`. In a mantissa, the bits need no conversion.
TW_HOST_DEVICE float level_of(uint32_t codes, int index) {
  const uint32_t unit = (127u + 23 - 2 * index) << 23;
  return from_bits(unit | (codes & 3u << 2 * index)) - (from_bits(unit) + 1);
}

// `largest` holds the bits of the group's largest magnitude.
TW_HOST_DEVICE float reciprocal_scale(uint32_t largest) { return largest ? 1 / from_bits(largest) : 0; }

// Halves round away from zero, and NaN gives the code of zero.
TW_HOST_DEVICE uint32_t code_of(float weight, float reciprocal) {
  const float scaled = math::multiply(weight, reciprocal);
  return 1 + (scaled >= 0.5f) - (scaled <= -0.5f);
}

}  // namespace tilewright::ternary
