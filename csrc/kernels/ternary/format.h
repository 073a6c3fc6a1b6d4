// PQ2_0: a group is an fp16 scale `d`, then a 2-bit code `c` for each weight, lowest bits first. The weight is
// (c - 1) * d. Groups of 64 weights in place of 128 are GGUF's Q2_0.
#pragma once

#include "core/activation.h"

namespace tilewright::ternary {

// The codes of a halfword, which is the largest unit that every group is aligned to.
inline constexpr int kHalfwordCodes = 8;

TW_HOST_DEVICE constexpr int group_bytes(int group) { return 2 + group / 4; }

// Each row is contiguous, from an even address.
struct Packed {
  char* data;
  int64_t row_stride;
  int64_t rows;
  int64_t cols;  // in weights
  int group;
  bool padded = false;  // each row starts on a multiple of 16 bytes, and goes on with zeros to a multiple of 8 groups

  TW_HOST_DEVICE int64_t groups() const { return group_of(cols); }
  TW_HOST_DEVICE int64_t row_bytes() const { return groups() * group_bytes(group); }
  TW_HOST_DEVICE char* row(int64_t index) const { return data + index * row_stride; }

  // Where, within a row, the scale and the codes of a column lie. `col` is a multiple of kHalfwordCodes.
  TW_HOST_DEVICE int64_t scale_offset(int64_t col) const { return group_of(col) * group_bytes(group); }
  TW_HOST_DEVICE int64_t codes_offset(int64_t col) const { return col / 4 + 2 * group_of(col) + 2; }

  TW_HOST_DEVICE Packed slice_rows(int64_t begin, int64_t count) const {
    return {row(begin), row_stride, count, cols, group, padded};
  }

  // What the address and length of every row are multiples of, up to 16 bytes.
  int alignment() const {
    if (padded) return 16;
    const uint64_t bits = reinterpret_cast<uintptr_t>(data) | (rows > 1 ? row_stride : 0) | row_bytes() | 16;
    return bits & -bits;
  }

 private:
  TW_HOST_DEVICE int64_t group_of(int64_t col) const { return col >> (group == 64 ? 6 : 7); }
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
