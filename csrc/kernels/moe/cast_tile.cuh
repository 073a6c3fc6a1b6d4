// The cast of sorted rows to FP8. A block takes 128 rows of one expert by 128 columns, and a thread 8 by 8 of them.
// Each 32 lanes take 32 rows by 64 columns, so that both casts are stored in whole sectors.
#pragma once

#include "gemm/scheduler.h"
#include "kernels/common/spans.cuh"
#include "kernels/moe/moe.h"
#include "tile/fp8_encoding.cuh"

namespace tilewright::moe {

using gemm::kScaleBlock;

template <DType kDType>
class CastTile {
 public:
  static constexpr int kPatch = 8, kThreads = 2 * kScaleBlock;
  using Patch = RegTile<kDType, kPatch, kPatch>;
  using Run = RegTile<kDType, 1, kPatch>;

  static LaunchShape launch_shape(int64_t blocks, int64_t cols) {
    return pdl_launch(blocks * ceil_div(cols, kScaleBlock), kThreads);
  }

  // Also waits for the kernel before.
  TW_DEVICE CastTile(const Offsets& ptr, int width) {
    // In bands of columns. One band of every token stays in L2, where all of them would be read from memory k times.
    const uint32_t col_tiles = ceil_div(width, kScaleBlock);
    const auto at = gemm::banded_tile<uint32_t, 4>(blockIdx.x, col_tiles, gridDim.x / col_tiles);
    block_ = at.col;
    first_col_ = at.row * kScaleBlock;
    cols_ = min(width - first_col_, kScaleBlock);
    pdl_wait();
    pdl_launch_dependents();
    rows_ = gemm::Fp8Columns::rows_of(ptr, block_);
  }

  TW_DEVICE bool empty() const { return rows_.count <= 0; }
  TW_DEVICE bool has_row(int index) const { return own_row() + index < rows_.count; }

  // Of the matrix. The tile's last row stands in for those past it.
  TW_DEVICE int row(int index) const { return rows_.first + min(own_row() + index, rows_.count - 1); }
  TW_DEVICE int col() const { return first_col_ + own_col(); }

  // With zeros beyond the tile.
  TW_DEVICE Run load(const TensorView& values, int source, int index, int col_shift = 0) const {
    return Run::template load_run<true>(values.byte_in_row(source, (col() + col_shift) * Run::kBytes), Run::kBytes,
                                        has_row(index) ? cols_ - own_col() : 0);
  }

  TW_DEVICE static void put(Patch& patch, int index, const Run& run) {
#pragma unroll
    for (int word = 0; word < Run::kWords; ++word) patch.words[index][word] = run.words[0][word];
  }

  // For all threads together. The tile goes `col_shift` columns to the right, a multiple of its width.
  TW_DEVICE void store(Patch values, const RowCasts& out, int col_shift = 0) const {
    // Of each row in two parts, and of each column in four.
    __shared__ uint32_t row_largest[2][kScaleBlock], col_largest[4][kScaleBlock];
    alignas(16) __shared__ float row_scales[kScaleBlock];
    alignas(16) __shared__ float col_scales[kScaleBlock];
    const int row = own_row(), col = own_col(), first_col = first_col_ + col_shift;
    const bool by_rows = out.codes.data, by_cols = out.columns.codes.data;
    if (by_rows) share_magnitudes<1, 4>(values.row_magnitudes(), row_largest[col / 64] + row);
    if (by_cols) share_magnitudes<8, 16>(values.column_magnitudes(), col_largest[row / 32] + col);
    __syncthreads();
    if (const int line = threadIdx.x % kScaleBlock; threadIdx.x < kScaleBlock && by_rows) {
      const float scale = row_scales[line] =
          ScaleRule(kCastRule).of_block(max(row_largest[0][line], row_largest[1][line]));
      if (line < rows_.count) element<float>(out.scales, rows_.first + line, first_col / kScaleBlock) = 1 / scale;
    } else if (threadIdx.x >= kScaleBlock && by_cols) {
      const float scale = col_scales[line] = ScaleRule(kCastRule).of_block(
          max(max(col_largest[0][line], col_largest[1][line]), max(col_largest[2][line], col_largest[3][line])));
      if (line < cols_) element<float>(out.columns.scales, first_col + line, block_) = 1 / scale;
    }
    __syncthreads();

    if (const TensorView& codes = out.codes; by_rows) {
      const Window window{codes.at(rows_.first, first_col), codes.row_stride, 1, rows_.count, cols_};
      encode_tile(values, kCastFormat, [&](int index, int) {
        return row_scales[row + index];
      }).template store<kPatch>(window.from(row, col));
    }
    values.forget_widened();
    if (const TensorView& codes = out.columns.codes; by_cols) {
      const Window window{codes.at(first_col, int64_t{block_} * kScaleBlock), codes.row_stride, 1, cols_, kScaleBlock};
      encode_tile(values, kCastFormat, [&](int, int index) { return col_scales[col + index]; })
          .transposed()
          .template store<kPatch>(window.from(col, row));
    }
  }

 private:
  TW_DEVICE static int own_row() { return threadIdx.x / 64 * 32 + threadIdx.x % 32 / 8 * kPatch; }
  TW_DEVICE static int own_col() { return threadIdx.x / 32 % 2 * 64 + threadIdx.x % 8 * kPatch; }

  // Gives the lanes that differ in these bits the largest of their magnitudes, and has one of them store those.
  template <int kNearest, int kFurthest>
  TW_DEVICE static void share_magnitudes(Run magnitudes, uint32_t* largest) {
#pragma unroll
    for (int distance = kNearest; distance <= kFurthest; distance *= 2) magnitudes.raise_to_other_lane(distance);
    if (threadIdx.x & (2 * kFurthest - kNearest)) return;
#pragma unroll
    for (int index = 0; index < kPatch; ++index) largest[index] = to_bits(magnitudes.value(0, index)) & kMagnitudeBits;
  }

  int block_, first_col_, cols_;
  gemm::Fp8Columns::Rows rows_;
};

}  // namespace tilewright::moe
