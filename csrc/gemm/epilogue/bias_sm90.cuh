// The bias, added to wgmma's accumulator.
#pragma once

#include "arch/conversions.cuh"

namespace tilewright::gemm {

// `bias` has a row for each group, or is absent.
template <class T, int kCols>
TW_DEVICE void add_bias(float (&accumulator)[kCols / 2], const TensorView& bias, int group, int first_col) {
  if (!bias.data) return;
  const int col = first_col + threadIdx.x % 4 * 2, cols_left = static_cast<int>(bias.cols) - col;
  char* pair = bias.at(group, col);
#pragma unroll
  for (int ahead = 0; ahead < kCols; ahead += 8, pair += 8 * bias.col_stride) {
    pair = as_base_address(pair);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const float value = ahead + index < cols_left ? load_element<kDTypeOf<T>>(pair + index * bias.col_stride) : 0;
      accumulator[ahead / 2 + index] += value;
      accumulator[ahead / 2 + index + 2] += value;
    }
  }
}

}  // namespace tilewright::gemm
