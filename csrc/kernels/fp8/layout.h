// Restates a cast in the shape that its memory suits best, and finds how wide its accesses can be.
#pragma once

#include <utility>

#include "kernels/fp8/fp8.h"

namespace tilewright::fp8 {

// Gives the same bits in the same places.
inline void orient(Options& options, Operands& operands) {
  auto& [layers, rows, cols, x, out, out_t, scale, amax] = operands;
  const int bytes = element_bytes(options.input);

  // Rows that are scaled alone need not know their matrix.
  const bool rowwise = options.mode == Mode::kBlocks && options.block != Block::kSquare && !out_t.data;
  if (rowwise && layers > 1 && (rows == 1 || x.layer_stride == rows * x.row_stride)) {
    if (rows == 1) x.row_stride = x.layer_stride;
    out.row_stride = cols;
    rows *= std::exchange(layers, 1);
  }

  // A column-major matrix is the transpose of a row-major one.
  if (!has_column_sums(options.mode) && x.col_stride != bytes && x.row_stride == bytes) {
    x = x.transposed();
    std::swap(rows, cols);
    std::swap(out, out_t);
    std::swap(options.scales, options.scales_t);
  }
}

// Orients, and then joins rows that follow each other into one, unless a transpose or a block needs them apart.
inline void simplify(Options& options, Operands& operands) {
  orient(options, operands);
  auto& [layers, rows, cols, x, out, out_t, scale, amax] = operands;
  const int bytes = element_bytes(options.input);
  const auto dense = [&operands](const Plane& plane, int size) {
    return !plane.data || (plane.col_stride == size && plane.row_stride == operands.cols * size);
  };
  const bool elementwise = options.mode == Mode::kScale && !out_t.data;
  if (elementwise && dense(x, bytes) && dense(out, 1)) cols *= std::exchange(rows, 1);
}

inline Widths row_alignments(const Options& options, const Operands& operands) {
  const auto& [layers, rows, cols, x, out, out_t, scale, amax] = operands;
  const int bytes = element_bytes(options.input), out_bytes = bytes_out(options.mode, options.input);
  return {smaller(row_alignment(x, layers, rows, cols, bytes),
                  row_alignment(options.activation_input, layers, rows, cols, bytes)),
          row_alignment(out, layers, rows, cols, out_bytes), row_alignment(out_t, layers, cols, rows, out_bytes)};
}

}  // namespace tilewright::fp8
