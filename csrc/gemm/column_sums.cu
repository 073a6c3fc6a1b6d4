// The bias gradient: each group's rows added up. Lanes run along a row, 16 bytes each; the block's rows of
// lanes take every so-many'th row and are then added in order.
#include "arch/arguments.cuh"
#include "gemm/prologue.cuh"

namespace tilewright::gemm {
namespace {

template <class T>
__global__ void TW_LAUNCH_BOUNDS(kSumThreads, 4)
    column_sums_kernel(const __grid_constant__ TensorView values, const __grid_constant__ SplitKTarget given,
                       int tile_cols) {
  using Sum = AccumulatorOf<T>;
  constexpr int kPerLane = 16 / sizeof(T);
  __shared__ Sum lane_sums[kSumThreads * kPerLane];
  const SplitKTarget& target = held_in_memory(given);
  if (!begin_split_k(target)) return;

  const int lanes = tile_cols / kPerLane, row_step = kSumThreads / lanes;
  const int64_t tiles = ceil_div(values.cols, tile_cols);
  const RowRanges ranges(target.ptr, target.partition);
  for (int64_t item = blockIdx.x; item < target.partition.ranges * tiles; item += gridDim.x) {
    const int64_t first_col = item % tiles * tile_cols, col = first_col + threadIdx.x % lanes * kPerLane;
    ranges.for_each_piece(item / tiles, [&](const Piece& piece) {
      Sum sums[kPerLane] = {};
      const int64_t first_row = piece.begin + threadIdx.x / lanes, end = piece.begin + piece.rows;
      if (values.rows_aligned(16) && col + kPerLane <= values.cols) {
#pragma unroll 4
        for (int64_t row = first_row; row < end; row += row_step) {
          const Vector<T> vector = reinterpret_cast<const Vector<T>&>(element<T>(values, row, col));
#pragma unroll
          for (int index = 0; index < kPerLane; ++index) sums[index] += static_cast<Sum>(vector.values[index]);
        }
      } else if (col < values.cols) {
        for (int64_t row = first_row; row < end; row += row_step) {
#pragma unroll
          for (int index = 0; index < kPerLane; ++index) {
            if (col + index < values.cols) sums[index] += static_cast<Sum>(element<T>(values, row, col + index));
          }
        }
      }

      __syncthreads();
#pragma unroll
      for (int index = 0; index < kPerLane; ++index) lane_sums[threadIdx.x * kPerLane + index] = sums[index];
      __syncthreads();
      if (static_cast<int>(threadIdx.x) >= at_most(values.cols - first_col, tile_cols)) return;
      Sum total = 0;
      for (int row = 0; row < row_step; ++row) total += lane_sums[row * tile_cols + threadIdx.x];
      const TensorView out = destination(target, piece.group, piece.slot);
      if (piece.slot < 0) {
        element<T>(out, 0, first_col + threadIdx.x) = static_cast<T>(total);
      } else {
        element<Sum>(out, 0, first_col + threadIdx.x) = total;
      }
    });
  }
}

}  // namespace

void launch_column_sums(const SegmentSum& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  with_real_dtype(problem.values.dtype, [&]<DType kDType>() {
    launch<column_sums_kernel<TypeOf<kDType>>>(gpu, {dim3(plan.blocks), kSumThreads}, problem.values, target,
                                               plan.tile_cols);
  });
}

}  // namespace tilewright::gemm
