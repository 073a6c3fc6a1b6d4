// Restates a problem in the shape that its memory suits best. The same bits go to the same places.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/mxfp8/mxfp8.h"

namespace tilewright::mxfp8 {

// Makes one matrix of a stack whose rows are evenly spaced in every plane.
inline void join_layers(Extents& extents, std::initializer_list<Plane*> planes) {
  const int64_t rows = extents.rows;
  const auto even = [rows](const Plane* plane) { return plane->layer_stride == rows * plane->row_stride; };
  if (extents.layers == 1 || (rows > 1 && !std::ranges::all_of(planes, even))) return;
  for (Plane* plane : planes) plane->row_stride = plane->layer_stride / rows;
  extents.rows *= std::exchange(extents.layers, 1);
}

// Cuts a dense matrix of whole blocks into rows of `cols`. The widest tile is then one run of memory, in the
// scales too, and is full however narrow or short the matrix was.
inline void fold_rows(Extents& extents, int cols, Plane& from, Plane& to, Plane& scales) {
  const auto dense = [&](const Plane& plane, int step) {
    return extents.rows == 1 || plane.row_stride == extents.cols / step * plane.col_stride;
  };
  if (extents.cols % kBlockSize || extents.rows * extents.cols % cols) return;
  if (!dense(from, 1) || !dense(to, 1) || !dense(scales, kBlockSize)) return;
  extents = {extents.layers, extents.rows * extents.cols / cols, cols};
  from.row_stride = cols * from.col_stride;
  to.row_stride = cols * to.col_stride;
  scales.row_stride = cols / kBlockSize * scales.col_stride;
}

inline void simplify(Quantize& problem) {
  Output &along_rows = problem.along_rows, &along_cols = problem.along_cols;
  const int bytes = element_bytes(problem.input);

  // A column-major matrix is the transpose of a row-major one.
  if (problem.mode == Mode::kPlain && problem.x.col_stride != bytes && problem.x.row_stride == bytes) {
    problem.x = problem.x.transposed();
    std::swap(problem.extents.rows, problem.extents.cols);
    std::swap(along_rows, along_cols);
    for (Output* output : {&along_rows, &along_cols}) output->transposed ^= true;
  }

  if (along_cols.data.data || along_rows.transposed || along_rows.scales.swizzled) return;
  join_layers(problem.extents, {&problem.x, &problem.up, &problem.grad, &along_rows.data, &along_rows.scales.plane});
  if (problem.mode == Mode::kPlain) {
    fold_rows(problem.extents, 128, problem.x, along_rows.data, along_rows.scales.plane);
  }
}

inline void simplify(Dequantize& problem) {
  if (problem.along_cols || problem.scales.swizzled) return;
  join_layers(problem.extents, {&problem.data, &problem.out, &problem.scales.plane});
  fold_rows(problem.extents, 256, problem.data, problem.out, problem.scales.plane);
}

}  // namespace tilewright::mxfp8
