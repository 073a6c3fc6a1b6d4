// The rows of a tile's accumulator on their way from shared memory to the output, with the bias.
#pragma once

#include "arch/conversions.cuh"
#include "arch/register_hints.cuh"
#include "gemm/problem.h"

namespace tilewright::gemm {

template <class T, int kTile, int kThreads>
class StagedOutput {
 public:
  using Sum = AccumulatorOf<T>;
  static constexpr int kStride = kTile + 4;

  static TW_DEVICE void write(const Gemm& tile, const Sum* staged) {
    if (sizeof(T) == 2 && tile.out.dtype == DType::kFloat32) {
      write_as<float>(tile, staged);
    } else {
      write_as<T>(tile, staged);
    }
  }

 private:
  // For rows that take no vector stores. Neighbouring lanes write neighbouring elements, and so fill whole sectors.
  template <class Out>
  static TW_DEVICE void write_singly(const Gemm& tile, const Sum* staged) {
    static_assert(kThreads % kTile == 0);
    const int col = not_hoisted<int>(threadIdx.x % kTile);
    if (col >= tile.out.cols) return;
    const Sum bias = tile.bias.data ? static_cast<Sum>(element<T>(tile.bias, 0, col)) : Sum{};
#pragma unroll 2
    for (int row = threadIdx.x / kTile; row < tile.out.rows; row += kThreads / kTile) {
      reinterpret_cast<Out*>(tile.out.at(row, 0))[col] = static_cast<Out>(staged[row * kStride + col] + bias);
    }
  }

  template <class Out>
  static TW_DEVICE void write_as(const Gemm& tile, const Sum* staged) {
    if (!tile.out.rows_aligned(4 * sizeof(Out))) return write_singly<Out>(tile, staged);
    const int col = not_hoisted<int>(threadIdx.x % (kTile / 4) * 4), valid = at_most(tile.out.cols - col, 4);
    if (valid <= 0) return;
    Sum bias[4] = {};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (tile.bias.data && index < valid) bias[index] = static_cast<Sum>(element<T>(tile.bias, 0, col + index));
    }
    const bool whole = valid == 4;
#pragma unroll 2
    for (int row = threadIdx.x / (kTile / 4); row < tile.out.rows; row += kThreads / (kTile / 4)) {
      const auto accumulator = *reinterpret_cast<const Vector<Sum, 4>*>(staged + row * kStride + col);
      Vector<Out, 4> result;
      Out* const out = reinterpret_cast<Out*>(tile.out.at(row, 0)) + col;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        result.values[index] = static_cast<Out>(accumulator.values[index] + bias[index]);
        if (!whole && index < valid) out[index] = result.values[index];
      }
      if (whole) *reinterpret_cast<Vector<Out, 4>*>(out) = result;
    }
  }
};

}  // namespace tilewright::gemm
