// The loops that the memory-bound families share on the CPU.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/fp8.h"
#include "core/tiling.h"
#include "kernels/common/casts.h"
#include "runtime/cpu.h"

#if defined(__x86_64__)
#define TW_VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define TW_VECTORISED
#endif

namespace tilewright {

inline constexpr int64_t kElementsPerTask = 1 << 16;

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
void store_tile(Window buffer, const Tile& tile, const Plane& plane, bool transposed) {
  if (transposed) std::swap(buffer.row_stride, buffer.col_stride);
  copy_window<kBytes>(buffer, (transposed ? tile.transposed() : tile).in(plane));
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
template <int kTile, class Extents, class MakeBody>
void for_each_tile(const Extents& extents, MakeBody&& make_body) {
  const int64_t tiles = tile_count(extents, kTile, kTile);
  if (tiles == 0) return;
  check_tile_count(tiles);
  const int64_t grain = kElementsPerTask / (at_most(extents.rows, kTile) * at_most(extents.cols, kTile));
  cpu::parallel_for(tiles, grain, [&](int64_t begin, int64_t end) {
    const auto body = make_body();
    for (int64_t index = begin; index < end; ++index) body(locate_tile<kTile, kTile, true>(extents, index));
  });
}

// The value of each of the 256 codes.
inline const float* decoding_table(Fp8 format) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 4> values;
    for (int index = 0; index < 4 * 256; ++index)
      values[index / 256][index % 256] = decode_fp8(index % 256, Fp8{index / 256});
    return values;
  }();
  return tables[static_cast<int>(format)].data();
}

// `partial_sums` is rows of `cols`.
inline void add_partial_sums(const std::vector<float>& partial_sums, int64_t cols, Element element, char* sums) {
  with_float_element(element, [&]<Element kElement>() {
    cpu::parallel_for(cols, 1024, [&](int64_t begin, int64_t end) {
      for (int64_t col = begin; col < end; ++col) {
        double sum = 0;
        for (size_t index = col; index < partial_sums.size(); index += cols) sum += partial_sums[index];
        bits_at<element_bytes(kElement)>(sums + col * element_bytes(kElement)) = narrow<kElement>(sum);
      }
    });
  });
}

}  // namespace tilewright
