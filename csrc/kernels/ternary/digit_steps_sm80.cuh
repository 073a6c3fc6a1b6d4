// One token on the integer tensor cores, where one mask unpacks four weights. The four digits of x take four of the
// MMA's columns: see kernels/common/digits.h. Integer sums have no order, so a whole group is rotated as one.
#pragma once

#include "arch/mma_sm80.cuh"
#include "arch/prmt_sm80.cuh"
#include "arch/shuffle.cuh"
#include "kernels/ternary/group_reader_sm80.cuh"

namespace tilewright::ternary {

// The steps of FewTokenMultipliers.
template <DType kDType, Format kFormat, int kRows, int kPitch>
class DigitSteps {
 public:
  TW_DEVICE DigitSteps(const MatVecPlan& plan, int shift, int warp) : reader_(plan, shift, warp) {
    // Half the lanes load the two halfwords' digits in the other order, which puts them in other banks.
    const int lane = threadIdx.x % 32, swapped = lane / 2 % 2, slot = warp * Digits::slot_bytes(kGroup);
    pairing_ = swapped ? 0x1054 : 0x5410;
    scale_offset_ = slot + 4 * kGroup + lane % 2 * sizeof(DigitScale);
#pragma unroll
    for (int index = 0; index < 2 * kParts; ++index) {
      const int high = index % 2 ^ swapped, part = index / 2;
      const int run = kBits == 1 ? reader_.halfword(high) + 8 * part : reader_.halfword(high, part, 8 * kParts);
      digit_offsets_[index] = slot + run * 32 + lane / 4 % 4 * 8;
    }
  }

  template <bool kFollows, class Release>
  TW_DEVICE void begin(uint32_t stage, Release release) {
    if (kFollows) finish();
    load(stage, 0);
    load(stage, 1);
    reader_.load_scales(scales_, stage);
    load_shared(stage + scale_offset_, unit_, offset_);
    release();
    multiply(0);
  }

  TW_DEVICE void finish() { multiply(1), add_scaled(); }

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
  using Reader = GroupReader<kFormat, kPitch>;
  static constexpr int kGroup = kFormat.group, kBits = kFormat.bits;
  // A part is a unit of codes or, with one bit to a weight, half of each byte.
  static constexpr int kEights = kRows / 8, kParts = kGroup / 64;

  TW_DEVICE void load(uint32_t stage, int part) {
    if (part >= kParts) return;
    if (part < Reader::kUnits) reader_.load_codes(codes_[part], stage, part, part ? 0 : Reader::kUnits);
#pragma unroll
    for (int index = 0; index < 2; ++index)
      load_shared(stage + digit_offsets_[2 * part + index], digits_[part][index][0], digits_[part][index][1]);
  }

  TW_DEVICE void multiply(int part) {
    if (part >= kParts) return;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t first = digits_[part][0][pair], second = digits_[part][1][pair];
      const uint32_t x[] = {permute_bytes(first, second, pairing_), permute_bytes(first, second, pairing_ + 0x2222)};
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        uint32_t masked[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const uint32_t codes = kBits == 1 ? codes_[0][eight + at % 2] >> 4 * part : codes_[part][eight + at % 2];
          masked[at] = codes & (2 * kBits - 1) * 0x01010101u << kBits * (2 * pair + at / 2);
        }
        warp_mma_bytes(products_[eight / 2], masked, x[0], x[1]);
      }
    }
  }

  // Odd lanes sum the upper two digits.
  TW_DEVICE void add_scaled() {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      uint32_t* const pair = products_[eight / 2] + eight % 2 * 2;
      const float group_sum =
          math::multiply_add(static_cast<int>(pair[0] + 256 * pair[1]), from_bits(unit_), from_bits(offset_));
      sums_[eight] = math::multiply_add(group_sum, widen<DType::kFloat16>(scales_[eight]), sums_[eight]);
      pair[0] = pair[1] = 0;
    }
  }

  const Reader reader_;
  uint32_t pairing_;
  int scale_offset_;
  int digit_offsets_[2 * kParts];
  uint32_t digits_[kParts][2][2];
  uint32_t codes_[Reader::kUnits][kEights];
  uint32_t products_[kEights / 2][4] = {};
  uint16_t scales_[kEights];
  uint32_t unit_, offset_;
  float sums_[kEights] = {};
};

}  // namespace tilewright::ternary
