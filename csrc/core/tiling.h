// A stack of matrices cut into tiles.
#pragma once

#include "core/tensor_view.h"

namespace tilewright {

struct Extents {
  int64_t layers;
  int64_t rows;
  int64_t cols;
};

// Where a tile lies, how much of it is inside the matrix, and how far the matrix goes on from its corner.
struct Tile {
  static constexpr int kFar = 1 << 30;

  int64_t layer;
  int64_t row;
  int64_t col;
  int rows;
  int cols;
  int rows_left;  // at most kFar
  int cols_left;

  TW_HOST_DEVICE Tile transposed() const { return {layer, col, row, cols, rows, cols_left, rows_left}; }

  TW_HOST_DEVICE Window in(const TensorView& view) const {
    return {view.at(layer, row, col), view.row_stride, view.col_stride, rows, cols};
  }
};

// Here and below, `extents` are Extents or a TensorView.
template <class Sizes>
TW_HOST_DEVICE int64_t tile_count(const Sizes& extents, int tile_rows, int tile_cols) {
  return extents.layers * ceil_div(extents.rows, tile_rows) * ceil_div(extents.cols, tile_cols);
}

// In row-major order, which beat every banded one.
template <int kRows, int kCols, bool kLayered, class Sizes>
TW_HOST_DEVICE Tile locate_tile(const Sizes& extents, uint32_t index) {
  const uint32_t down = (extents.rows + kRows - 1ul) / kRows, across = (extents.cols + kCols - 1ul) / kCols;
  const uint32_t strip = index / across, layer = kLayered ? strip / down : 0;
  const int64_t row = int64_t{strip - layer * down} * kRows, col = int64_t{index - strip * across} * kCols;
  const int rows_left = at_most(extents.rows - row, Tile::kFar), cols_left = at_most(extents.cols - col, Tile::kFar);
  return {layer, row, col, smaller(rows_left, kRows), smaller(cols_left, kCols), rows_left, cols_left};
}

}  // namespace tilewright
