// One warp's MMAs on one group of a tile's rows with up to 8 tokens, straight from the GGUF bytes in shared memory.
//
// Eight groups make a whole number of 16-byte units, and the codes of the w'th start w + 1 halfwords into a unit. The
// warp loads whole units, and fills the start of its first from the start of the one after its last. That rotates the
// group's columns, and x is read with the same rotation. A word then yields pairs of codes that are eight columns
// apart, or sixteen with one bit to a weight, and x is paired likewise.
#pragma once

#include "arch/mma_sm80.cuh"
#include "arch/prmt_sm80.cuh"
#include "arch/shared_memory_sm80.cuh"
#include "kernels/ternary/config.h"

namespace tilewright::ternary {

// Masked codes are subnormal numbers. The largest power of two brings them up to c * kUnit, and no further.
template <DType kDType, int kBits>
struct LevelPairs {
  static constexpr bool kHalf = kDType == DType::kFloat16;
  static constexpr float kUnit = (kHalf ? 0x1p-10f : 0x1p-7f) * kBits;

  // (c - 1) * kUnit, exactly, for the codes at `index` of both halfwords. A single bit is half of c.
  TW_DEVICE static uint32_t at(uint32_t codes, int index) {
    constexpr uint32_t kBoth = 0x10001, kLargest = kHalf ? 0x7800 : 0x7f00, kDoubling = kHalf ? 0x400 : 0x80;
    constexpr uint32_t kMinusUnit = ((kHalf ? 0x9800 : 0xbc80) - (2 - kBits) * kDoubling) * kBoth;
    const int bit = index * kBits;
    uint32_t pair = codes >> bit / 8 * 8 & (2 * kBits - 1) * kBoth << bit % 8;
    const uint32_t factor = (kLargest - bit % 8 * kDoubling) * kBoth;
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(kMinusUnit));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor), "r"(kMinusUnit));
    }
    return pair;
  }
};

// A group of 128 weights is multiplied in two parts, so that each can be loaded while the other is being multiplied.
// A part is a unit of codes or, with one bit to a weight, a byte of each halfword.
template <DType kDType, Format kFormat, int kRows>
class GroupMma {
 public:
  using Levels = LevelPairs<kDType, kFormat.bits>;
  static constexpr int kParts = kFormat.group / 64, kUnits = kParts * kFormat.bits / 2;
  static constexpr int kEights = kRows / 8;

  // Element [i][j] belongs to row 8 * i + lane / 4 and token lane % 4 * 2 + j, in units of Levels::kUnit.
  using Accumulator = float[round_up(kEights, 2)][2];
  using Scales = uint16_t[kEights];

  struct Part {
    uint32_t x[kHalfwordCodes];
    uint32_t codes[kEights];
  };

  TW_DEVICE GroupMma(int warp, int lane, int tokens)
      : codes_offset_(stage_x_bytes(kFormat, tokens) + lane % 16 * kPitch + (warp + lane / 16) * kUnits * 16),
        scale_offset_(stage_x_bytes(kFormat, tokens) + lane / 4 * kPitch + warp * kFormat.group_bytes()) {
    const int halfword = lane % 4 * 2 - (warp + 1);
    from_after_ = (halfword < 0 ? 0xffff : 0) | (halfword + 1 < 0 ? 0xffff0000 : 0);
    // Tokens that are not there repeat the last; each has its own column of the accumulator. Odd ones load the two
    // halfwords' columns in the other order, which puts them in other banks.
    const int token = smaller(lane / 4, tokens - 1), odd = token % 2;
    pairing_ = odd ? 0x1054 : 0x5410;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int own = (halfword + (index ^ odd)) & (8 * kUnits - 1);
      x_offsets_[index] = (warp * tokens + token) * kFormat.group * 2 + (kOneBit ? 2 * own + first_byte() : own) * 16;
    }
  }

  // Stages start on multiples of 256 bytes.
  template <int kPart>
  TW_DEVICE Part load(uint32_t stage) const {
    constexpr int kUnit = kOneBit ? 0 : kPart;
    Part part;
    uint32_t first[4], second[4];
    load_shared((stage + x_offsets_[0]) ^ kPart * (kOneBit ? 16 : 128), first);
    load_shared((stage + x_offsets_[1]) ^ kPart * (kOneBit ? 16 : 128), second);
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      const uint32_t address = stage + codes_offset_ + eight * 8 * kPitch + kUnit * 16;
      uint32_t units[4];
      if (eight + 1 == kEights) {
        load_matrix(units[0], address);
        if (kUnit == 0) load_matrix(units[2], address + kUnits * 16);
      } else if (kUnit == 0) {
        load_matrices<false>(units, address);
      } else {
        load_matrices(reinterpret_cast<uint32_t (&)[2]>(units), address);
      }
#pragma unroll
      for (int half = 0; half < smaller(kEights - eight, 2); ++half) {
        part.codes[eight + half] = kUnit ? units[half] : (units[half] & ~from_after_) | (units[2 + half] & from_after_);
        if (kOneBit) part.codes[eight + half] >>= 8 * (kPart ^ first_byte());
      }
    }
#pragma unroll
    for (int index = 0; index < kHalfwordCodes; ++index) {
      part.x[index] = permute_bytes(first[index / 2], second[index / 2], pairing_ + index % 2 * 0x2222);
    }
    return part;
  }

  TW_DEVICE void load_scales(Scales& scales, uint32_t stage) const {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight)
      scales[eight] = load_shared_halfword(stage + scale_offset_ + eight * 8 * kPitch);
  }

  TW_DEVICE static void multiply(Accumulator& group_accumulator, const Part& part) {
#pragma unroll
    for (int index = 0; index < kHalfwordCodes; index += 2) {
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        uint32_t levels[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          levels[at] = eight + at % 2 < kEights ? Levels::at(part.codes[eight + at % 2], index + at / 2) : 0;
        }
        warp_mma<T>(reinterpret_cast<float (&)[4]>(group_accumulator[eight]), levels, part.x[index], part.x[index + 1]);
      }
    }
  }

  // Leaves `group_accumulator` zero.
  TW_DEVICE static void add_scaled(Accumulator& accumulator, Accumulator& group_accumulator, const Scales& scales) {
#pragma unroll
    for (int index = 0; index < 2 * round_up(kEights, 2); ++index) {
      float &sum = accumulator[index / 2][index % 2], &group_sum = group_accumulator[index / 2][index % 2];
      if (index < 2 * kEights) sum = math::multiply_add(group_sum, widen<DType::kFloat16>(scales[index / 2]), sum);
      group_sum = 0;
    }
  }

 private:
  static constexpr int kPitch = line_bytes(kFormat);
  static constexpr bool kOneBit = kFormat.bits == 1;
  using T = TypeOf<kDType>;

  // Half the lanes take the parts in the other order, which puts their x in other banks.
  TW_DEVICE static int first_byte() { return threadIdx.x / 2 % 2; }

  int codes_offset_;
  int scale_offset_;
  uint32_t from_after_;
  uint32_t pairing_;
  int x_offsets_[2];
};

}  // namespace tilewright::ternary
