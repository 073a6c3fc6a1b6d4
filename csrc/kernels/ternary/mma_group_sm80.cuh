// One warp's MMAs in 16 bits, on one group of some rows with tiles of 8 tokens.
//
// A word yields pairs of codes that are eight columns apart, or sixteen with one bit to a weight, and x is paired
// likewise. An MMA sums the same columns however a unit is rotated, so a row's address changes no bit.
#pragma once

#include "arch/mma_sm80.cuh"
#include "arch/prmt_sm80.cuh"
#include "kernels/ternary/group_reader_sm80.cuh"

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
template <DType kDType, Format kFormat, int kPitch>
class GroupMma : public GroupReader<kFormat, kPitch> {
 public:
  using Levels = LevelPairs<kDType, kFormat.bits>;
  static constexpr int kParts = kFormat.group / 64;

  // Element [i][j] belongs to row 8 * i + lane / 4 and token lane % 4 * 2 + j, in units of Levels::kUnit.
  template <int kEights>
  using Accumulator = float[round_up(kEights, 2)][2];
  using XPart = uint32_t[kHalfwordCodes];

  TW_DEVICE GroupMma(const MatVecPlan& plan, int shift, int warp)
      : GroupReader<kFormat, kPitch>(plan, shift, warp), tokens_(plan.tokens) {
    // Odd tokens load the two halfwords' columns in the other order, which puts them in other banks.
    const int odd = token_of(0) % 2;
    pairing_ = odd ? 0x1054 : 0x5410;
    byte_selector_ = first_byte(this->halfword(0)) | (2 + first_byte(this->halfword(1))) << 8;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const int own = this->halfword(index ^ odd);
      x_offsets_[index] =
          (warp * tokens_ + token_of(0)) * kFormat.group * 2 + (kOneBit ? 2 * own + first_byte(own) : own) * 16;
    }
  }

  // From a step of x, which starts on a multiple of 256 bytes.
  TW_DEVICE void load_x(XPart& x, uint32_t step, int part, int token_tile = 0) const {
    uint32_t first[4], second[4];
    step += (token_of(token_tile) - token_of(0)) * kFormat.group * 2;
    load_shared((step + x_offsets_[0]) ^ part * (kOneBit ? 16 : 128), first);
    load_shared((step + x_offsets_[1]) ^ part * (kOneBit ? 16 : 128), second);
#pragma unroll
    for (int index = 0; index < kHalfwordCodes; ++index)
      x[index] = permute_bytes(first[index / 2], second[index / 2], pairing_ + index % 2 * 0x2222);
  }

  template <int kEights>
  TW_DEVICE void load_part(uint32_t (&codes)[kEights], uint32_t stage, int part, int first_eight = 0) const {
    this->load_codes(codes, stage, kOneBit ? 0 : part, 1, first_eight);
#pragma unroll
    for (int eight = 0; kOneBit && eight < kEights; ++eight)
      codes[eight] = permute_bytes(codes[eight], 0, byte_selector_ ^ part * 0x101);
  }

  // Going up the rows, here and for the scales, gets a schedule from the assembler with a tenth fewer stalls.
  template <int kEights, int kTokenTiles>
  TW_DEVICE static void multiply(Accumulator<kEights> (&group_sums)[kTokenTiles], const uint32_t (&codes)[kEights],
                                 const XPart (&x)[kTokenTiles]) {
#pragma unroll
    for (int index = 0; index < kHalfwordCodes; index += 2) {
#pragma unroll
      for (int eight = (kEights - 1) / 2 * 2; eight >= 0; eight -= 2) {
        uint32_t levels[4];
#pragma unroll
        for (int at = 3; at >= 0; --at) {
          levels[at] = eight + at % 2 < kEights ? Levels::at(codes[eight + at % 2], index + at / 2) : 0;
        }
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          warp_mma<TypeOf<kDType>>(reinterpret_cast<float (&)[4]>(group_sums[tile][eight]), levels, x[tile][index],
                                   x[tile][index + 1]);
        }
      }
    }
  }

  // Leaves `group_sums` zero.
  template <int kEights>
  TW_DEVICE static void add_scaled(Accumulator<kEights>& sums, Accumulator<kEights>& group_sums,
                                   const uint16_t (&scales)[kEights]) {
#pragma unroll
    for (int index = 2 * round_up(kEights, 2) - 1; index >= 0; --index) {
      float &sum = sums[index / 2][index % 2], &group_sum = group_sums[index / 2][index % 2];
      if (index < 2 * kEights) sum = math::multiply_add(group_sum, widen<DType::kFloat16>(scales[index / 2]), sum);
      group_sum = 0;
    }
  }

 private:
  static constexpr bool kOneBit = kFormat.bits == 1;

  // Half the halfwords give their bytes in the other order, which puts their x in other banks.
  TW_DEVICE static int first_byte(int halfword) { return halfword / 4; }

  // Tokens that are not there repeat the last; each has its own column of the accumulator.
  TW_DEVICE int token_of(int token_tile) const {
    return smaller<int>(token_tile * kMmaTokens + threadIdx.x % 32 / 4, tokens_ - 1);
  }

  int tokens_;
  uint32_t pairing_;
  uint32_t byte_selector_;
  int x_offsets_[2];
};

// The steps of FewTokenMultipliers, for up to 8 tokens.
template <DType kDType, Format kFormat, int kRows, int kPitch>
class ExactSteps {
 public:
  using Mma = GroupMma<kDType, kFormat, kPitch>;

  TW_DEVICE ExactSteps(const MatVecPlan& plan, int shift, int warp) : mma_(plan, shift, warp) {}

  template <bool kFollows, class Release>
  TW_DEVICE void begin(uint32_t stage, Release release) {
    const Part first = load(stage, 0);
    if (kFollows) finish();
    if constexpr (Mma::kParts == 2) second_ = load(stage, 1);
    mma_.load_scales(scales_, stage);
    release();
    Mma::multiply(group_sums_, first.codes, first.x);
  }

  TW_DEVICE void finish() {
    if constexpr (Mma::kParts == 2) Mma::multiply(group_sums_, second_.codes, second_.x);
    Mma::add_scaled(sums_, group_sums_[0], scales_);
  }

  template <class Store>
  TW_DEVICE void drain(Store store) {
    int lane;  // read afresh, or the addresses below would hold registers during the steps
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll
    for (int index = 0; index < 2 * kEights; ++index) {
      store(lane % 4 * 2 + index % 2, index / 2 * 8 + lane / 4, sums_[index / 2][index % 2]);
      sums_[index / 2][index % 2] = 0;
    }
  }

 private:
  static constexpr int kEights = kRows / 8;

  struct Part {
    typename Mma::XPart x[1];
    uint32_t codes[kEights];
  };

  TW_DEVICE Part load(uint32_t stage, int index) const {
    Part part;
    mma_.load_x(part.x[0], stage, index);
    mma_.load_part(part.codes, stage, index);
    return part;
  }

  const Mma mma_;
  typename Mma::template Accumulator<kEights> sums_ = {}, group_sums_[1] = {};
  uint16_t scales_[kEights];
  Part second_;
};

}  // namespace tilewright::ternary
