// One warp's product of one group of 16 rows with up to 8 tokens, straight from the GGUF bytes in shared memory.
//
// Eight groups make a whole number of 16-byte units, and the codes of the w'th start w + 1 halfwords into a unit. The
// warp loads whole units, and fills the start of its first from the start of the one after its last. That rotates the
// group's columns, and x is read with the same rotation. A word then yields pairs of codes that are eight columns
// apart, and x is paired likewise.
#pragma once

#include "device/mma_sm80.cuh"
#include "device/shared_memory.cuh"
#include "kernels/ternary/config.h"

namespace tilewright::ternary {

// Masked codes are subnormal numbers. The largest power of two brings them up to c * kUnit, and no further.
template <Element kElement>
struct LevelPairs {
  static constexpr bool kHalf = kElement == Element::kFloat16;
  static constexpr float kUnit = kHalf ? 0x1p-9f : 0x1p-6f;

  // (c - 1) * kUnit, exactly, for the codes at `index` of both halfwords.
  TW_DEVICE static uint32_t at(uint32_t codes, int index) {
    constexpr uint32_t kBoth = 0x10001, kLargest = kHalf ? 0x7800 : 0x7f00, kDoubling = kHalf ? 0x400 : 0x80;
    constexpr uint32_t kMinusUnit = (kHalf ? 0x9800 : 0xbc80) * kBoth;
    uint32_t pair = codes >> index / 4 * 8 & 3 * kBoth << index % 4 * 2;
    const uint32_t factor = (kLargest - index % 4 * 2 * kDoubling) * kBoth;
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(kMinusUnit));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(kMinusUnit));
    }
    return pair;
  }
};

template <Element kElement, int kGroup>
class GroupProduct {
 public:
  // `x_offset` is where x starts within a stage, after the weights.
  TW_DEVICE GroupProduct(int warp, int lane, int tokens, int x_offset)
      : codes_offset_(lane % 16 * kPitch + (warp + lane / 16) * kWords * 16),
        scale_offset_(lane / 4 * kPitch + warp * group_bytes(kGroup)) {
    const int halfword = lane % 4 * 2 - (warp + 1);
    from_after_ = (halfword < 0 ? 0xffff : 0) | (halfword + 1 < 0 ? 0xffff0000 : 0);
    // Tokens that are not there repeat the last. Each has its own column of sums.
    const int first = x_offset + (warp * tokens + smaller(lane / 4, tokens - 1)) * x_line_bytes(kGroup);
#pragma unroll
    for (int index = 0; index < 2 * kWords; ++index) {
      x_offsets_[index] = first + ((halfword + index / 2 * 8 + index % 2) & (8 * kWords - 1)) * 16;
    }
  }

  // Sum i of a tile belongs to row lane / 4 + i / 2 * 8 and token lane % 4 * 2 + i % 2, in units of LevelPairs::kUnit.
  template <int kTiles>
  TW_DEVICE void add(float (&sums)[kTiles][4], uint32_t stage) const {
    uint32_t x[kWords][kHalfwordCodes];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      uint32_t low[4], high[4];
      load_shared(stage + x_offsets_[2 * word], low);
      load_shared(stage + x_offsets_[2 * word + 1], high);
#pragma unroll
      for (int index = 0; index < kHalfwordCodes; ++index) {
        x[word][index] = __byte_perm(low[index / 2], high[index / 2], index % 2 ? 0x7632 : 0x5410);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) add_tile(sums[tile], stage + tile * kMmaRows * kPitch, x);
  }

 private:
  static constexpr int kWords = kGroup / 64;  // of each row, for each thread
  static constexpr int kPitch = weight_line_bytes(kGroup);
  using T = std::conditional_t<kElement == Element::kFloat16, Float16, BFloat16>;

  TW_DEVICE void add_tile(float (&sums)[4], uint32_t rows, const uint32_t (&x)[kWords][kHalfwordCodes]) const {
    uint32_t ends[4], codes[kWords][2];
    load_matrices<false>(ends, rows + codes_offset_);
    if constexpr (kWords == 2) load_matrices(codes[1], rows + codes_offset_ + 16);
    float scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      codes[0][half] = (ends[half] & ~from_after_) | (ends[2 + half] & from_after_);
      scales[half] = widen<Element::kFloat16>(load_shared_halfword(rows + scale_offset_ + half * 8 * kPitch));
    }

    float group_sums[4] = {};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int index = 0; index < kHalfwordCodes; index += 2) {
        uint32_t levels[4];
#pragma unroll
        for (int part = 0; part < 4; ++part) levels[part] = LevelPairs<kElement>::at(codes[word][part % 2], index + part / 2);
        warp_mma<T>(group_sums, levels, x[word][index], x[word][index + 1]);
      }
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) sums[part] = math::multiply_add(group_sums[part], scales[part / 2], sums[part]);
  }

  int codes_offset_;
  int scale_offset_;
  uint32_t from_after_;
  int x_offsets_[2 * kWords];
};

}  // namespace tilewright::ternary
