// Restates a problem in the shape that its memory suits best. The same bits go to the same places.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/mxfp8/mxfp8.h"

namespace tilewright::mxfp8 {

// Makes one matrix of a stack whose rows are evenly spaced in every view.
inline void join_layers(std::initializer_list<TensorView*> views) {
  if ((*views.begin())->layers == 1 || !std::ranges::all_of(views, &TensorView::layers_join)) return;
  for (TensorView* view : views) *view = view->joined_layers();
}

// Cuts a dense matrix of whole blocks into rows of `cols`. The widest tile is then one run of memory, in the
// scales too, and is full however narrow or short the matrix was.
inline void fold_rows(int cols, TensorView& from, TensorView& to, TensorView& scales) {
  if (from.cols % kBlockSize || from.rows * from.cols % cols) return;
  if (!from.rows_join() || !to.rows_join() || !scales.rows_join()) return;
  from = from.with_cols(cols);
  to = to.with_cols(cols);
  scales = scales.with_cols(cols / kBlockSize);
}

inline void simplify(Quantize& problem) {
  Output &along_rows = problem.along_rows, &along_cols = problem.along_cols;
  TensorView& x = problem.x;
  // A column-major matrix is the transpose of a row-major one.
  if (problem.mode == Mode::kPlain && x.is_transposed()) {
    x = x.transposed();
    std::swap(along_rows, along_cols);
    for (Output* output : {&along_rows, &along_cols}) output->transposed ^= true;
  }
  if (!along_cols.data.data && !along_rows.transposed && !along_rows.scales.swizzled) {
    join_layers({&x, &problem.up, &problem.grad, &along_rows.data, &along_rows.scales.view});
    if (problem.mode == Mode::kPlain) fold_rows(128, x, along_rows.data, along_rows.scales.view);
  }
  problem.extents = {x.layers, x.rows, problem.mode == Mode::kGatedBackward ? 2 * x.cols : x.cols};
}

inline void simplify(Dequantize& problem) {
  if (problem.along_cols || problem.scales.swizzled) return;
  join_layers({&problem.data, &problem.out, &problem.scales.view});
  fold_rows(256, problem.data, problem.out, problem.scales.view);
}

}  // namespace tilewright::mxfp8
