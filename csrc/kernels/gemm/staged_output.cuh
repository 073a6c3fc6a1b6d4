// The rows of a tile's sums on their way from shared memory to the output, with the bias.
#pragma once

#include "device/numeric.cuh"
#include "device/plane.h"
#include "kernels/gemm/gemm.h"

namespace tilewright::gemm {

template <class T, int kTile, int kThreads>
class StagedOutput {
 public:
  using Sum = Accumulator<T>;
  static constexpr int kStride = kTile + 4;

  static TW_DEVICE void write(const Product& tile, const Sum* staged) {
    if (sizeof(T) == 2 && tile.out.dtype == DType::kFloat32) {
      write_as<float>(tile, staged);
    } else {
      write_as<T>(tile, staged);
    }
  }

 private:
  template <class Out>
  static TW_DEVICE void write_as(const Product& tile, const Sum* staged) {
    if (tile.out.cols % 4 == 0 && tile.out.rows_aligned(larger<int>(16, 4 * sizeof(Out)))) {
      write_fours<Out>(tile, staged);
    } else {
      write_words<Out>(tile, staged);
    }
  }

  static TW_DEVICE Sum bias_of(const Product& tile, int col) {
    return tile.bias.data ? static_cast<Sum>(element<T>(tile.bias, 0, col)) : 0;
  }

  template <class Out>
  static TW_DEVICE void write_fours(const Product& tile, const Sum* staged) {
    const int col = threadIdx.x % (kTile / 4) * 4;
    if (col >= tile.out.cols) return;
    Sum bias[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) bias[index] = bias_of(tile, col + index);
#pragma unroll 2
    for (int row = threadIdx.x / (kTile / 4); row < tile.out.rows; row += kThreads / (kTile / 4)) {
      const auto sums = *reinterpret_cast<const Vector<Sum, 4>*>(staged + row * kStride + col);
      Vector<Out, 4> result;
#pragma unroll
      for (int index = 0; index < 4; ++index) result.values[index] = static_cast<Out>(sums.values[index] + bias[index]);
      *reinterpret_cast<Vector<Out, 4>*>(reinterpret_cast<Out*>(tile.out.data) + row * tile.out.row_stride + col) =
          result;
    }
  }

  // The threads step through a line in which each row of the tile starts at the same place within a sector as it does
  // in memory. A warp then writes whole sectors, also across the ends of rows that follow each other.
  template <class Out>
  static TW_DEVICE void write_words(const Product& tile, const Sum* staged) {
    constexpr int kPerSector = kSectorBytes / sizeof(Out), kPerWord = sizeof(Out) == 2 ? 2 : 1;
    const int rows = tile.out.rows, cols = tile.out.cols;
    const int pitch = cols + ((tile.out.row_stride - cols) & (kPerSector - 1));
    const int first = threadIdx.x * kPerWord - reinterpret_cast<uintptr_t>(tile.out.data) % kSectorBytes / sizeof(Out);
    const int rows_per_step = kThreads * kPerWord / pitch, cols_per_step = kThreads * kPerWord % pitch;
    int row = (first + kPerSector * pitch) / pitch - kPerSector, col = first - row * pitch;
    while (row < rows) {
      Vector<Out, kPerWord> word;
      Out* targets[kPerWord];
      bool present[kPerWord];
#pragma unroll
      for (int index = 0; index < kPerWord; ++index) {
        const int own_row = row + (col + index == pitch), own_col = col + index == pitch ? 0 : col + index;
        present[index] = own_row >= 0 && own_row < rows && own_col < cols;
        targets[index] = reinterpret_cast<Out*>(tile.out.data) + own_row * tile.out.row_stride + own_col;
        word.values[index] =
            static_cast<Out>(present[index] ? staged[own_row * kStride + own_col] + bias_of(tile, own_col) : 0);
      }
      if (present[0] && present[kPerWord - 1] && targets[kPerWord - 1] == targets[0] + (kPerWord - 1)) {
        *reinterpret_cast<Vector<Out, kPerWord>*>(targets[0]) = word;
      } else if (kPerWord == 2) {
        if (present[0]) *targets[0] = word.values[0];
        if (present[kPerWord - 1]) *targets[kPerWord - 1] = word.values[kPerWord - 1];
      }
      col += cols_per_step;
      row += rows_per_step + (col >= pitch);
      col -= col >= pitch ? pitch : 0;
    }
  }
};

}  // namespace tilewright::gemm
