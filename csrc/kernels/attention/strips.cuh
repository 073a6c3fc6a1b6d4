// A warp's strip of results, from its registers to a tensor.
#pragma once

#include "kernels/attention/attention.h"
#include "tile/mma.cuh"

namespace tilewright::attention {

// Lane i of each four gets word i of all four.
TW_DEVICE void transpose_among_peers(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t received = from_other_lane(upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? received : words[low];
      words[low + distance] = upper ? words[low + distance] : received;
    }
  }
}

// The strip starts at `row` of `rows` and at feature `col`, and is stored as far as `cols` reaches. The whole warp
// calls it. Stores of NVIDIA's runs of 4 bytes would take longer than a short item's GEMMs, so its lanes gather 16
// first.
template <class T, int kCount>
TW_DEVICE void store_strip(const float (&values)[kCount], const Heads& tensor, const HeadRows& rows, int row, int col,
                           int cols) {
#pragma unroll
  for (int own_row = 0; own_row < FragmentLayout::kRows; ++own_row) {
    const int at = row + FragmentLayout::row(own_row);
    char* const first = tensor.at(rows.batch, rows.first + at, rows.head) + 2 * col;
    if constexpr (kForAmd) {
      if (at < rows.count) store_row<T>(values, own_row, first, cols);
    } else {
      const int own_col = 8 * FragmentLayout::peer(), own_cols = at < rows.count ? cols - own_col : 0;
#pragma unroll
      for (int run = 0; run < kCount / 4; run += 4) {
        uint32_t words[4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const float* const pair = values + FragmentLayout::index(own_row, 2 * (run + index));
          words[index] = narrow_pair<kDTypeOf<T>>(pair[0], pair[1]);
        }
        transpose_among_peers(words);
        if (8 * run < own_cols) store_words<16>(first + 2 * (own_col + 8 * run), words);
      }
    }
  }
}

}  // namespace tilewright::attention
