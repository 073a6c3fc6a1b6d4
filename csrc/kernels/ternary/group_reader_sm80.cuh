// How a warp reads its group of a step's rows, straight from the GGUF bytes in shared memory.
//
// A group's codes start at any even byte. The warp loads whole units of 16 bytes, and fills the start of each from the
// start of the next. That rotates each unit's columns, and x is read with the same rotation.
#pragma once

#include "arch/shared_memory_sm80.cuh"
#include "kernels/ternary/mat_vec_plan.h"

namespace tilewright::ternary {

template <Format kFormat>
class GroupReader {
 public:
  static constexpr int kUnits = kFormat.group * kFormat.bits / 128;

  TW_DEVICE GroupReader(const MatVecPlan& plan, int shift, int warp) : eight_lines_(8 * plan.pitch) {
    const int lane = threadIdx.x % 32, start = shift + warp * kFormat.group_bytes();
    codes_offset_ = plan.stage_x_bytes + lane % 16 * plan.pitch + (start / 16 + lane / 16) * 16;
    scale_offset_ = plan.stage_x_bytes + lane / 4 * plan.pitch + start;
    first_halfword_ = lane % 4 * 2 - (start % 16 / 2 + 1);
    from_next_ = (first_halfword_ < 0 ? 0xffff : 0) | (first_halfword_ + 1 < 0 ? 0xffff0000 : 0);
  }

  // Which of a unit's eight halfwords lies in the low or the high half of this lane's words.
  TW_DEVICE int halfword(int high) const { return (first_halfword_ + high) & 7; }

  // A word of the unit for each of kEights rows: row 8 * (first_eight + i) + lane / 4.
  template <int kEights>
  TW_DEVICE void load_codes(uint32_t (&codes)[kEights], uint32_t stage, int unit, int first_eight = 0) const {
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      const uint32_t address = stage + codes_offset_ + (first_eight + eight) * eight_lines_ + unit * 16;
      uint32_t words[4];
      if (eight + 1 == kEights) {
        load_matrix(words[0], address);
        load_matrix(words[2], address + 16);
      } else {
        load_matrices<false>(words, address);
      }
#pragma unroll
      for (int half = 0; half < smaller(kEights - eight, 2); ++half)
        codes[eight + half] = (words[half] & ~from_next_) | (words[2 + half] & from_next_);
    }
  }

  template <int kEights>
  TW_DEVICE void load_scales(uint16_t (&scales)[kEights], uint32_t stage, int first_eight = 0) const {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight)
      scales[eight] = load_shared_halfword(stage + scale_offset_ + (first_eight + eight) * eight_lines_);
  }

 private:
  int eight_lines_;
  int codes_offset_;
  int scale_offset_;
  int first_halfword_;
  uint32_t from_next_;
};

}  // namespace tilewright::ternary
