// The loops that the memory-bound families share on the CPU.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/fp8.h"
#include "core/tiling.h"
#include "kernels/common/casts.h"
#include "runtime/cpu.h"

namespace tilewright {

using cpu::kElementsPerTask;

// Calls body(col, bits) for each element of a row. The contiguous case stands apart in order to be vectorised.
template <int kBytes, class Body>
void for_each_element(const Window& window, int row, Body&& body) {
  char* const start = window.at(row, 0);
  const int64_t stride = window.col_stride, cols = window.cols;
  if (stride == kBytes) {
    for (int64_t col = 0; col < cols; ++col) body(col, bits_at<kBytes>(start + col * kBytes));
  } else {
    for (int64_t col = 0; col < cols; ++col) body(col, bits_at<kBytes>(start + col * stride));
  }
}

template <int kBytes>
void copy_window(const Window& from, const Window& to) {
  for (int row = 0; row < to.rows; ++row) {
    char* const source = from.at(row, 0);
    const int64_t stride = from.col_stride;
    if (stride == kBytes && to.col_stride == kBytes) {
      std::memcpy(to.at(row, 0), source, to.cols * kBytes);
    } else {
      for_each_element<kBytes>(to, row,
                               [=](int64_t col, auto& bits) { bits = bits_at<kBytes>(source + col * stride); });
    }
  }
}

// Writes a tile from a buffer, as it lies or transposed.
template <int kBytes>
void store_tile(Window buffer, const Tile& tile, const TensorView& view, bool transposed) {
  if (transposed) std::swap(buffer.row_stride, buffer.col_stride);
  copy_window<kBytes>(buffer, (transposed ? tile.transposed() : tile).in(view));
}

template <int kTile>
void sum_columns(const float (&values)[kTile][kTile], const Tile& tile, float* out) {
  const int rows = tile.rows, cols = tile.cols;
  double sums[kTile] = {};
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) sums[col] += values[row][col];
  }
  std::copy_n(sums, cols, out);
}

// Calls a body, which make_body() gives each task, with every tile.
template <int kTile, class Sizes, class MakeBody>
void for_each_tile(const Sizes& extents, MakeBody&& make_body) {
  const int64_t tiles = tile_count(extents, kTile, kTile);
  if (tiles == 0) return;
  check_tile_count(tiles);
  const int64_t grain = kElementsPerTask / (at_most(extents.rows, kTile) * at_most(extents.cols, kTile));
  cpu::parallel_for(tiles, grain, [&](int64_t begin, int64_t end) {
    const auto body = make_body();
    for (int64_t index = begin; index < end; ++index) body(locate_tile<kTile, kTile, true>(extents, index));
  });
}

// The elements of one contiguous row, as the type that they are computed in.
template <DType kDType>
struct Row {
  char* data;

  Row(const TensorView& matrix, int64_t row, int64_t first_col = 0) : data(matrix.at(row, first_col)) {}
  RealOf<kDType> operator[](int64_t col) const { return load_element<kDType>(data + col * element_bytes(kDType)); }
  void set(int64_t col, RealOf<kDType> value) const {
    store_element<kDType>(data + col * element_bytes(kDType), value);
  }
};

// `partial_sums` is rows as long as `sums`.
inline void add_partial_sums(const std::vector<float>& partial_sums, const TensorView& sums) {
  cpu::for_each_row(sums.cols, 64, [&](int64_t col) {
    double sum = 0;
    for (size_t index = col; index < partial_sums.size(); index += sums.cols) sum += partial_sums[index];
    set_weight<float>(sums, 0, col, sum);
  });
}

}  // namespace tilewright
