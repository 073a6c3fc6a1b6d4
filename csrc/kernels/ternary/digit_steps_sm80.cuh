// One token on the integer tensor cores, where a shift and a mask unpack four weights.
//
// A warp scales its group of x so that the largest value has 30 bits, and writes each as four signed digits of 8 bits.
// Those take four of the MMA's columns. So a bfloat16 that is 2^22 times below its group's largest is still exact, and
// so is a group's sum.
#pragma once

#include "arch/mma_sm80.cuh"
#include "arch/shuffle.cuh"
#include "kernels/ternary/group_reader_sm80.cuh"

namespace tilewright::ternary {

// The steps of FewTokenMultipliers.
template <DType kType, int kGroup, int kBits, int kRows>
class DigitSteps {
 public:
  static constexpr DType kDType = kType;
  static constexpr int kRowTile = kRows;
  static constexpr float kUnit = -1;

  // Lane 4 * w + t makes the digits that lanes 4 * d + t need as word w of their operand.
  TW_DEVICE DigitSteps(const MatVecPlan& plan, int shift, int warp, uint32_t own_bytes) : reader_(plan, shift, warp) {
    const int lane = threadIdx.x % 32, word = lane / 4 % kWords;
#pragma unroll
    for (int high = 0; high < 2; ++high)
      x_offsets_[high] =
          2 * (warp * kGroup + (word / kByteCodes * 8 + reader_.halfword(high)) * 2 * kByteCodes + word % kByteCodes);
    const uint32_t digits = own_bytes + warp * kWarpDigitBytes;
    made_ = digits + lane / 16 * kHalfBytes + lane % 4 * 16 + lane / 4 % 4 * 4;
    needed_ = digits + lane % 16 * 16;
  }

  template <class Meanwhile, class Release>
  TW_DEVICE void begin(uint32_t stage, Meanwhile meanwhile, Release release) {
    float x[4];
    uint32_t largest = 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      x[byte] = widen<kDType>(load_shared_halfword(stage + x_offsets_[byte / 2] + byte % 2 * 2 * kByteCodes));
      largest = max(largest, bit_cast<uint32_t>(x[byte]) & 0x7f800000);
    }
    // The floor keeps both powers of two within range.
    const uint32_t exponent = max(warp_max(largest), 36u << 23);
    uint32_t digits[4];
    make_digits(digits, x, from_bits(((127u + 127 + 29) << 23) - exponent));
    meanwhile();

    __syncwarp();
#pragma unroll
    for (int digit = 0; digit < 4; ++digit) store_shared(made_ + digit * 64, digits[digit]);
#pragma unroll
    for (int unit = 0; unit < Reader::kUnits; ++unit) reader_.load_codes(codes_[unit], stage, unit);
    reader_.load_scales(scales_, stage);
    release();
    __syncwarp();
#pragma unroll
    for (int half = 0; half < kWords / 4; ++half) load_shared(needed_ + half * kHalfBytes, digits_[half]);
    // Odd lanes sum the upper two digits. An infinity or a NaN makes every row NaN.
    unit_ = from_bits(exponent == 0x7f800000 ? kMagnitudeBits : exponent - ((29 + 6 - threadIdx.x % 2 * 16) << 23));
  }

  TW_DEVICE void finish() {
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      uint32_t products[4] = {};
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        uint32_t levels[4];
#pragma unroll
        for (int at = 0; at < 4; ++at)
          levels[at] = levels_at(codes_[word / kByteCodes][eight + at % 2], word % kByteCodes + at / 2);
        warp_mma_int8(products, levels, digits_[word / 4][word % 4], digits_[word / 4][word % 4 + 1]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float group_sum = static_cast<int>(products[2 * half] + 256 * products[2 * half + 1]);
        sums_[eight + half] = math::multiply_add(math::multiply(group_sum, unit_),
                                                 widen<DType::kFloat16>(scales_[eight + half]), sums_[eight + half]);
      }
    }
  }

  template <class Store>
  TW_DEVICE void drain(Store store) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      store(lane % 4, eight * 8 + lane / 4, sum_over_lanes<2>(sums_[eight]));
      sums_[eight] = 0;
    }
  }

 private:
  using Reader = GroupReader<Format{kGroup, kBits}>;
  static constexpr int kEights = kRows / 8, kByteCodes = 8 / kBits, kWords = kGroup / 16;
  static constexpr int kHalfBytes = kWarpDigitBytes / 2;  // four words of each lane, padded to other banks

  // -64 * (c - 1) for the code at `index` of each byte.
  TW_DEVICE static uint32_t levels_at(uint32_t codes, int index) {
    constexpr uint32_t kTopBits = kBits == 2 ? 0xc0c0c0c0 : 0x80808080;
    uint32_t levels;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"
        : "=r"(levels)
        : "r"(codes * (1 << (8 - kBits * (index + 1)))), "n"(kTopBits), "r"(0x40404040));
    return levels;
  }

  // Byte b of word d is digit d of x[b].
  TW_DEVICE static void make_digits(uint32_t (&digits)[4], const float (&x)[4], float factor) {
    constexpr uint32_t kCarries = 0x00808080;
    uint32_t whole[4];
#pragma unroll
    for (int byte = 0; byte < 4; ++byte)
      whole[byte] = (__float2int_rn(math::multiply(x[byte], factor)) + kCarries) ^ kCarries;
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const uint32_t selector = upper ? 0x7362 : 0x5140;
      const uint32_t first = __byte_perm(whole[0], whole[1], selector),
                     second = __byte_perm(whole[2], whole[3], selector);
      digits[2 * upper] = __byte_perm(first, second, 0x5410);
      digits[2 * upper + 1] = __byte_perm(first, second, 0x7632);
    }
  }

  const Reader reader_;
  int x_offsets_[2];
  uint32_t made_;
  uint32_t needed_;
  uint32_t digits_[kWords / 4][4];
  uint32_t codes_[Reader::kUnits][kEights];
  uint16_t scales_[kEights];
  float unit_;
  float sums_[kEights] = {};
};

}  // namespace tilewright::ternary
