// Restates a cast in the shape that its memory suits best, and finds how wide its accesses can be.
#pragma once

#include <utility>

#include "kernels/fp8/fp8.h"

namespace tilewright::fp8 {

// Gives the same bits in the same places.
inline void orient(Options& options, Operands& operands) {
  auto& [x, out, out_t, scale, amax] = operands;
  // Rows that are scaled alone need not know their matrix.
  const bool rowwise = options.mode == Mode::kBlocks && options.block != Block::kSquare && !out_t.data;
  if (rowwise && x.layers > 1 && x.layers_join()) {
    x = x.joined_layers();
    out = out.joined_layers();
  }
  // A column-major matrix is the transpose of a row-major one.
  if (!has_column_sums(options.mode) && x.is_transposed()) {
    x = x.transposed();
    std::swap(out, out_t);
    std::swap(options.scales, options.scales_t);
  }
}

// Orients, and then joins rows that follow each other into one, unless a transpose or a block needs them apart.
inline void simplify(Options& options, Operands& operands) {
  orient(options, operands);
  auto& [x, out, out_t, scale, amax] = operands;
  const auto dense = [](const TensorView& view) {
    return !view.data || (view.has_contiguous_rows() && view.rows_join());
  };
  if (options.mode == Mode::kScale && !out_t.data && dense(x) && dense(out) && out.cols <= x.cols) {
    x = x.with_cols(x.rows * x.cols);
    out = out.with_cols(x.cols);
  }
}

}  // namespace tilewright::fp8
