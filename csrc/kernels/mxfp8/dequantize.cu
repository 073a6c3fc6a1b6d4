// MXFP8 back to a wider type. Each thread has a patch of codes, which lies within one block either way.
#include "device/dependent_launch.cuh"
#include "device/fp8_words.cuh"
#include "device/staged_tile.cuh"
#include "kernels/mxfp8/launchers.cuh"

namespace tilewright::mxfp8 {
namespace {

constexpr int kPatchRows = kDequantizing.patch_rows, kRows = kDequantizing.rows, kCols = kDequantizing.cols;
constexpr int kThreads = kDequantizing.threads(), kLanes = kCols / kPatchCols;
using Codes = Patch<kPatchRows, kPatchCols, 1>;

template <Element kOutput, class ScaleOf>
TW_DEVICE auto decode_patch(const Codes& codes, Fp8 format, ScaleOf scale_of) {
  constexpr int kBytes = element_bytes(kOutput);
  Patch<kPatchRows, kPatchCols, kBytes> result{};
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) {
    float values[kPatchCols];
    decode_fp8_words(codes.words[row], format, values);
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const uint32_t bits = scaled_element<kOutput>(values[col], value_of(scale_of(row, col)));
      result.words[row][col * kBytes / 4] |= bits << col * kBytes % 4 * 8;
    }
  }
  return result;
}

template <Element kOutput, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ Dequantize problem, uint32_t prefetching_blocks) {
  const Tile tile = locate_tile<kRows, kCols, true>(problem.extents, blockIdx.x);
  const int first_row = threadIdx.x / kLanes * kPatchRows, first_col = threadIdx.x % kLanes * kPatchCols;
  const Window data = tile.in(problem.data).from(first_row, first_col);
  if (kAligned && blockIdx.x < prefetching_blocks) Codes::prefetch(data, first_col);
  wait_for_previous_kernel();
  let_next_kernel_start();

  Codes codes;
  codes.load<kAligned ? kPatchCols : kAnyAlignment>(data);

  const bool along_cols = problem.along_cols;
  const uint64_t row = tile.row + first_row, col = tile.col + first_col;
  const uint8_t* scale = problem.scales.at(tile.layer, along_cols ? col : row, (along_cols ? row : col) / kBlockSize);
  const int lines = data.rows <= 0 || data.cols <= 0 ? 0 : along_cols ? data.cols : smaller(data.rows, kPatchRows);
  uint32_t scales[kPatchCols];
#pragma unroll
  for (int line = 0; line < kPatchCols; ++line, scale += problem.scales.line_stride()) {
    scales[line] = line < lines ? *scale : 0;
  }

  const Fp8 format = ocp_only(problem.format);
  const auto result = along_cols ? decode_patch<kOutput>(codes, format, [&](int, int line) { return scales[line]; })
                                 : decode_patch<kOutput>(codes, format, [&](int line, int) { return scales[line]; });
  // A patch's row of float32 would leave in two pieces, each half of a sector.
  if constexpr (kAligned && element_bytes(kOutput) == 2) {
    result.template store<16>(tile.in(problem.out).from(first_row, first_col));
  } else {
    __shared__ StagedTile<kRows, kCols, 0, element_bytes(kOutput), kPatchRows> staged;
    staged.put(result, first_row, first_col);
    __syncthreads();
    staged.template store<kAligned ? 16 : kAnyAlignment, kThreads>(tile.in(problem.out), true);
  }
}

}  // namespace

void run_on_gpu(const Dequantize& given, Gpu& gpu) {
  if (given.extents.empty()) return;
  Dequantize problem = given;
  simplify(problem);
  const Plan plan = plan_for(problem);
  const LaunchShape shape = early_launch(gpu, plan.tiles, kThreads);
  const uint32_t prefetching = prefetching_blocks(gpu, kRows * kCols, 6);
  with_float_element(problem.output, [&]<Element kOutput>() {
    with_constant<false, true>(plan.config != Config::kAnyLayout, [&]<bool kAligned>() {
      launch<dequantize_kernel<kOutput, kAligned>>(gpu, shape, problem, prefetching);
    });
  });
}

}  // namespace tilewright::mxfp8
