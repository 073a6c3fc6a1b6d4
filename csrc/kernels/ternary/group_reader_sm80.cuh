// How a warp reads its group of a step's rows, straight from the GGUF bytes in shared memory.
//
// A group's codes start at any even byte. The warp loads whole units of 16 bytes, and fills the start of each from the
// start of the next. That rotates each unit's columns, and x is read with the same rotation.
#pragma once

#include "arch/shared_memory_sm80.cuh"
#include "kernels/ternary/mat_vec_plan.h"

namespace tilewright::ternary {

template <Format kFormat, int kPitch>
class GroupReader {
 public:
  static constexpr int kUnits = kFormat.group * kFormat.bits / 128;

  TW_DEVICE GroupReader(const MatVecPlan& plan, int shift, int warp) {
    const int lane = threadIdx.x % 32, start = shift + warp * kFormat.group_bytes();
    codes_offset_ = plan.stage_x_bytes + lane % 16 * kPitch + (start / 16 + lane / 16) * 16;
    scale_offset_ = plan.stage_x_bytes + lane / 4 * kPitch + start;
    first_halfword_ = lane % 4 * 2 - (start % 16 / 2 + 1);
    from_next_ = (first_halfword_ < 0 ? 0xffff : 0) | (first_halfword_ + 1 < 0 ? 0xffff0000 : 0);
  }

  // Which of `count` rotated halfwords lies in the low or the high half of this lane's word of a unit.
  TW_DEVICE int halfword(int high, int unit = 0, int count = 8) const {
    return (first_halfword_ + high + 8 * unit) & (count - 1);
  }

  // A word of the unit for each of kEights rows: row 8 * (first_eight + i) + lane / 4. Its start comes from the unit
  // that is `further` on, if that is not 0.
  template <int kEights>
  TW_DEVICE void load_codes(uint32_t (&codes)[kEights], uint32_t stage, int unit, int further,
                            int first_eight = 0) const {
    const uint32_t first =
        stage + codes_offset_ + unit * 16 + (further > 1 ? threadIdx.x % 32 / 16 * (further - 1) * 16 : 0);
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      const uint32_t address = first + (first_eight + eight) * 8 * kPitch;
      uint32_t words[4];
      if (eight + 1 == kEights) {
        load_matrix(words[0], address);
        if (further) load_matrix(words[2], address + further * 16);
      } else if (further) {
        load_matrices<false>(words, address);
      } else {
        load_matrices(reinterpret_cast<uint32_t (&)[2]>(words), address);
      }
#pragma unroll
      for (int half = 0; half < smaller(kEights - eight, 2); ++half)
        codes[eight + half] = further ? (words[half] & ~from_next_) | (words[2 + half] & from_next_) : words[half];
    }
  }

  template <int kEights>
  TW_DEVICE void load_scales(uint16_t (&scales)[kEights], uint32_t stage, int first_eight = 0) const {
#pragma unroll
    for (int eight = kEights - 1; eight >= 0; --eight)
      scales[eight] = load_shared_halfword(stage + scale_offset_ + (first_eight + eight) * 8 * kPitch);
  }

 private:
  int codes_offset_;
  int scale_offset_;
  int first_halfword_;
  uint32_t from_next_;
};

}  // namespace tilewright::ternary
