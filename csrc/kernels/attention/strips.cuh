// A warp's strip of results, from its registers to a tensor.
#pragma once

#include "kernels/attention/attention.h"
#include "tile/mma.cuh"

namespace tilewright::attention {

// The strip starts at `row` of `rows` and at feature `col`, and is stored as far as `cols` reaches.
template <class T, int kCount>
TW_DEVICE void store_strip(const float (&values)[kCount], const Heads& tensor, const HeadRows& rows, int row, int col,
                           int cols) {
#pragma unroll
  for (int own_row = 0; own_row < FragmentLayout::kRows; ++own_row) {
    const int at = row + FragmentLayout::row(own_row);
    if (at < rows.count)
      store_row<T>(values, own_row, tensor.at(rows.batch, rows.first + at, rows.head) + 2 * col, cols);
  }
}

}  // namespace tilewright::attention
