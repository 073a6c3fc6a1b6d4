// The mask and the running softmax, on scores as the tensor cores leave them: a thread has two rows, and its element
// 4 * j + 2 * h + e is column 8 * j + 2 * (lane % 4) + e of row h.
#pragma once

#include "device/activation.h"
#include "device/reduce.cuh"
#include "kernels/attention/mask.h"

namespace tilewright::attention {

// Replaces what lies outside each row's span. The tile's first column is `first_col` of the sequence.
template <int kCount>
TW_DEVICE void hide_outside(float (&values)[kCount], const Span (&spans)[2], int first_col, float hidden) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // Bit 2 * j + e stands for this thread's column 8 * j + e, so each element costs one selection.
    const auto columns_below = [&](int col) {
      const int own = smaller(larger(col - first_col, 0), 2 * kCount) - int(threadIdx.x % 4) * 2 + 8;
      const int count = own / 8 * 2 + smaller(own % 8, 2) - 2;
      return __funnelshift_lc(~0u, 0, count);
    };
    const uint32_t shown = columns_below(spans[half].end) & ~columns_below(spans[half].begin);
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      float& value = values[bit / 2 * 4 + 2 * half + bit % 2];
      value = shown >> bit & 1 ? value : hidden;
    }
  }
}

// Weights are 2^(score * scale - reference). The reference follows a row's maximum only when that has outgrown it by
// kHeadroom, so the output seldom needs rescaling. 2^kHeadroom fits float16.
struct RunningSoftmax {
  static constexpr float kHeadroom = 8;

  float reference[2] = {-INFINITY, -INFINITY};
  float total[2] = {0, 0};  // of this thread's columns

  // Turns scores into weights, and gives what the sums so far must be multiplied by. `scale` is positive.
  template <int kCount>
  TW_DEVICE void absorb(float (&scores)[kCount], float scale, float (&rescale)[2]) {
    float offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int index = 4 + 2 * half; index < kCount; index += 4) {
        even = fmaxf(even, scores[index]);
        odd = fmaxf(odd, scores[index + 1]);
      }
      float peak = fmaxf(even, odd);
      peak = fmaxf(peak, from_other_lane(peak, 1));
      peak = fmaxf(peak, from_other_lane(peak, 2)) * scale;
      const bool outgrown = peak > reference[half] + kHeadroom;
      rescale[half] = outgrown ? math::exp2(reference[half] - peak) : 1;
      reference[half] = outgrown ? peak : reference[half];
      offset[half] = reference[half] == -INFINITY ? 0 : -reference[half];
      total[half] *= rescale[half];
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      scores[index] = math::exp2(math::multiply_add(scores[index], scale, offset[index / 2 % 2]));
      total[index / 2 % 2] += scores[index];
    }
  }

  // The whole warp calls this. A row without keys gets a factor of 0 and an lse of -inf.
  TW_DEVICE void finish(float (&factor)[2], float (&lse)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes<4>(total[half]);
      factor[half] = sum == 0 ? 0 : math::reciprocal(sum);
      lse[half] = (reference[half] + __log2f(sum)) * (1 / math::kLog2E);
    }
  }
};

template <int kCount>
TW_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= factor[index / 2 % 2];
}

}  // namespace tilewright::attention
