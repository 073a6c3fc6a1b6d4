// MXFP8 back to a wider type. Each thread has a patch of codes, which lies within one block either way.
#include "arch/fp8_conversions.cuh"
#include "arch/pdl.cuh"
#include "kernels/mxfp8/launchers.cuh"
#include "tile/staged_tile.cuh"

namespace tilewright::mxfp8 {
namespace {

constexpr int kPatchRows = kDequantizing.patch_rows, kRows = kDequantizing.rows, kCols = kDequantizing.cols;
constexpr int kThreads = kDequantizing.threads(), kLanes = kCols / kPatchCols;
static_assert(kPatchRows != kPatchCols);
using Codes = RegTile<DType::kByte, kPatchRows, kPatchCols>;

// Whether the output goes through shared memory. From registers, float32 would leave in halves of sectors.
TW_HOST_DEVICE constexpr bool is_staged(DType output, bool aligned) { return !aligned || element_bytes(output) == 4; }

// `scales` has one for each of the patch's rows, or columns.
template <DType kOutput, bool kSaturates, int kLines>
TW_DEVICE auto decode_patch(const Codes& codes, DType format, const uint32_t (&scales)[kLines]) {
  constexpr int kBytes = element_bytes(kOutput);
  RegTile<kOutput, kPatchRows, kPatchCols> result{};
#pragma unroll
  for (int row = 0; row < kPatchRows; ++row) {
    float values[kPatchCols];
    decode_fp8_words(codes.words[row], format, values);
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const uint32_t scale = scales[kLines == kPatchCols ? col : row];
      const uint32_t bits = kSaturates ? scaled_element<kOutput>(values[col], value_of(scale))
                                       : narrow<kOutput>(values[col] * from_bits(scale << 23));
      result.words[row][col * kBytes / 4] |= bits << col * kBytes % 4 * 8;
    }
  }
  return result;
}

template <DType kOutput, bool kAligned, bool kAlongCols>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ Dequantize problem, uint32_t prefetching_blocks) {
  const Tile tile = locate_tile<kRows, kCols, true>(problem.data, blockIdx.x);
  const int first_row = threadIdx.x / kLanes * kPatchRows, first_col = threadIdx.x % kLanes * kPatchCols;
  const Window data = tile.in(problem.data).from(first_row, first_col);
  if (kAligned && blockIdx.x < prefetching_blocks) Codes::prefetch(data, first_col);
  pdl_wait();
  pdl_launch_dependents();

  Codes codes;
  codes.load<kAligned ? kPatchCols : kAnyAlignment>(data);

  constexpr int kLines = kAlongCols ? kPatchCols : kPatchRows;
  const uint64_t row = tile.row + first_row, col = tile.col + first_col;
  const uint8_t* first = problem.scales.at(tile.layer, kAlongCols ? col : row, (kAlongCols ? row : col) / kBlockSize);
  const int lines = data.rows <= 0 || data.cols <= 0 ? 0 : kAlongCols ? data.cols : data.rows;
  const int64_t stride = problem.scales.line_stride();
  uint32_t scales[kLines], highest = 0;
  if (kAlongCols && kAligned && lines > 0 && stride == 1 && reinterpret_cast<uintptr_t>(first) % kPatchCols == 0) {
    uint32_t words[kPatchCols / 4];
    load_words<kPatchCols>(words, reinterpret_cast<const char*>(first));
#pragma unroll
    for (int line = 0; line < kLines; ++line) scales[line] = words[line / 4] >> line % 4 * 8 & 0xff;
  } else {
#pragma unroll
    for (int line = 0; line < kLines; ++line) scales[line] = line < lines ? first[line * stride] : 1;
  }

  // Saturating takes more instructions than memory hides, and few scales need it. A scale of 0 wraps around.
#pragma unroll
  for (const uint32_t scale : scales) highest = max(highest, scale - 1);
  const DType format = ocp_only(problem.data.dtype);
  const auto result = highest < largest_harmless_scale(format, kOutput)
                          ? decode_patch<kOutput, false>(codes, format, scales)
                          : decode_patch<kOutput, true>(codes, format, scales);
  if constexpr (!is_staged(kOutput, kAligned)) {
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
  Dequantize problem = given;
  simplify(problem);
  const Plan plan = plan_for(problem, gpu.info);
  const bool aligned = plan.config != Config::kAnyLayout;
  LaunchShape shape = pdl_launch(plan.tiles, kThreads);
  // Hopper's memory is 1% faster with seven blocks writing from an SM than with eight, so the eighth is
  // given no room.
  if (gpu.info.hopper_kernels && !is_staged(problem.out.dtype, aligned)) shape.shared_bytes = gpu.info.shared_bytes / 8;
  const uint32_t prefetching = prefetching_blocks(gpu, kRows * kCols, /*resident_blocks=*/6);
  with_float_dtype(problem.out.dtype, [&]<DType kOutput>() {
    with_constant<false, true>(aligned, [&]<bool kAligned>() {
      with_constant<false, true>(problem.along_cols, [&]<bool kAlongCols>() {
        launch<dequantize_kernel<kOutput, kAligned, kAlongCols>>(gpu, shape, problem, prefetching);
      });
    });
  });
}

}  // namespace tilewright::mxfp8
