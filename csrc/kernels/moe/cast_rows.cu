// The cast of sorted rows to FP8. A block takes 128 rows of one expert by 128 columns, and a thread 8 by 8 of them.
// Each 32 lanes take 32 rows by 64 columns, so that both casts are stored in whole sectors.
#include "core/fp8.h"
#include "kernels/common/spans.cuh"
#include "kernels/moe/moe.h"
#include "tile/fp8_encoding.cuh"

namespace tilewright::moe {
namespace {

using gemm::kScaleBlock;

constexpr int kPatch = 8, kThreads = 2 * kScaleBlock;

// Gives the lanes that differ in these bits the largest of their magnitudes, and has one of them store those.
template <DType kDType, int kNearest, int kFurthest>
TW_DEVICE void share_magnitudes(RegTile<kDType, 1, kPatch> magnitudes, uint32_t* largest) {
#pragma unroll
  for (int distance = kNearest; distance <= kFurthest; distance *= 2) magnitudes.raise_to_other_lane(distance);
  if (threadIdx.x & (2 * kFurthest - kNearest)) return;
#pragma unroll
  for (int index = 0; index < kPatch; ++index) largest[index] = to_bits(magnitudes.value(0, index)) & kMagnitudeBits;
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) cast_rows(CastRows call, int col_tiles) {
  // Of each row in two parts, and of each column in four.
  __shared__ uint32_t row_largest[2][kScaleBlock], col_largest[4][kScaleBlock];
  __shared__ float row_scales[kScaleBlock], col_scales[kScaleBlock];
  pdl_wait();
  pdl_launch_dependents();
  const int block = blockIdx.x / col_tiles, col_tile = blockIdx.x % col_tiles, first_col = col_tile * kScaleBlock;
  const auto [first_row, rows] = gemm::Fp8Columns::rows_of(call.ptr, block);
  if (rows <= 0) return;

  const int across = threadIdx.x / 32 % 2, down = threadIdx.x / 64;
  const int row = down * 32 + threadIdx.x % 32 / 8 * kPatch, col = across * 64 + threadIdx.x % 8 * kPatch;
  const int cols = at_most(call.rows.values.cols - first_col, kScaleBlock);
  int sources[kPatch];
#pragma unroll
  for (int index = 0; index < kPatch; ++index)
    sources[index] = call.source_of(first_row + smaller(row + index, rows - 1));
  RegTile<kDType, kPatch, kPatch> values;
#pragma unroll
  for (int index = 0; index < kPatch; ++index) {
    const auto run = RegTile<kDType, 1, kPatch>::template load_run<true>(
        call.rows.values.at(sources[index], first_col + col), values.kBytes, row + index < rows ? cols - col : 0);
#pragma unroll
    for (int word = 0; word < run.kWords; ++word) values.words[index][word] = run.words[0][word];
  }

  share_magnitudes<kDType, 1, 4>(values.row_magnitudes(), row_largest[across] + row);
  share_magnitudes<kDType, 8, 16>(values.column_magnitudes(), col_largest[down] + col);
  __syncthreads();
  if (const int line = threadIdx.x % kScaleBlock; threadIdx.x < kScaleBlock) {
    const float scale = row_scales[line] =
        ScaleRule(kCastRule).of_block(max(row_largest[0][line], row_largest[1][line]));
    if (call.codes.data && line < rows) element<float>(call.scales, first_row + line, col_tile) = 1 / scale;
  } else if (call.columns.codes.data) {
    const float scale = col_scales[line] = ScaleRule(kCastRule).of_block(
        max(max(col_largest[0][line], col_largest[1][line]), max(col_largest[2][line], col_largest[3][line])));
    if (line < cols) element<float>(call.columns.scales, first_col + line, block) = 1 / scale;
  }
  __syncthreads();

  if (const TensorView& codes = call.codes; codes.data) {
    const Window window{codes.at(first_row, first_col), codes.row_stride, 1, rows, cols};
    encode_tile(values, kCastFormat, [&](int index, int) {
      return row_scales[row + index];
    }).template store<kPatch>(window.from(row, col));
  }
  values.forget_widened();
  if (const TensorView& codes = call.columns.codes; codes.data) {
    const Window window{codes.at(first_col, int64_t{block} * kScaleBlock), codes.row_stride, 1, cols, kScaleBlock};
    encode_tile(values, kCastFormat, [&](int, int index) { return col_scales[col + index]; })
        .transposed()
        .template store<kPatch>(window.from(col, row));
  }
}

}  // namespace

void run_on_gpu(const CastRows& problem, Gpu& gpu) {
  const int64_t col_tiles = ceil_div(problem.rows.values.cols, kScaleBlock);
  const LaunchShape shape = pdl_launch(problem.blocks * col_tiles, kThreads);
  with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32>(
      problem.rows.values.dtype, [&]<DType kDType>() { launch<cast_rows<kDType>>(gpu, shape, problem, col_tiles); });
}

}  // namespace tilewright::moe
