// A stack of matrices cut into tiles.
#pragma once

#include "core/plane.h"

namespace tilewright {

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

  TW_HOST_DEVICE Window in(const Plane& plane) const {
    return {plane.at(layer, row, col), plane.row_stride, plane.col_stride, rows, cols};
  }
};

// `Extents` has layers, rows and cols.
template <class Extents>
TW_HOST_DEVICE int64_t tile_count(const Extents& extents, int tile_rows, int tile_cols) {
  return extents.layers * ceil_div(extents.rows, tile_rows) * ceil_div(extents.cols, tile_cols);
}

// In row-major order, which beat every banded one.
template <int kRows, int kCols, bool kLayered, class Extents>
TW_HOST_DEVICE Tile locate_tile(const Extents& extents, uint32_t index) {
  const uint32_t down = (extents.rows + kRows - 1ul) / kRows, across = (extents.cols + kCols - 1ul) / kCols;
  const uint32_t strip = index / across, layer = kLayered ? strip / down : 0;
  const int64_t row = int64_t{strip - layer * down} * kRows, col = int64_t{index - strip * across} * kCols;
  const int rows_left = at_most(extents.rows - row, Tile::kFar), cols_left = at_most(extents.cols - col, Tile::kFar);
  return {layer, row, col, smaller(rows_left, kRows), smaller(cols_left, kCols), rows_left, cols_left};
}

}  // namespace tilewright
