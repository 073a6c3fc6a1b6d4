// FP8 back to a wider type. Rows are cut into runs of eight elements, which never cross a block's edge.
#include "device/dependent_launch.cuh"
#include "device/fp8_words.cuh"
#include "kernels/fp8/launchers.cuh"

namespace tilewright::fp8 {
namespace {

constexpr int kRun = 8, kRunsPerThread = 4, kThreads = 256;

template <Element kOutput, bool kAligned>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Dequantize problem) {
  constexpr int kBytes = element_bytes(kOutput);
  const uint64_t runs_per_row = ceil_div(problem.cols, kRun), rows = problem.rows;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Patch<1, kRun, 1> codes[kRunsPerThread];
  float scale_inv[kRunsPerThread];
  Window out[kRunsPerThread];
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    const uint64_t index = (uint64_t{blockIdx.x} * kRunsPerThread + run) * kThreads + threadIdx.x;
    const uint64_t line = index / runs_per_row, col = (index - line * runs_per_row) * kRun;
    const int64_t layer = line < rows ? 0 : line / rows, row = line - layer * rows;
    const int cols = layer < problem.layers ? at_most(problem.cols - col, 2 * kRun) : 0;
    codes[run].template load<kAligned ? kRun : kAnyAlignment>(
        {problem.data.at(layer, row, col), 0, problem.data.col_stride, 1, cols});
    scale_inv[run] = cols ? problem.scale_inv.float_at(layer, row >> problem.row_shift, col >> problem.col_shift) : 0;
    out[run] = {problem.out + (line * problem.cols + col) * kBytes, 0, kBytes, 1, cols};
  }
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    float values[kRun];
    decode_fp8_words(codes[run].words[0], problem.format, values);
    Patch<1, kRun, kBytes> result{};
#pragma unroll
    for (int col = 0; col < kRun; ++col) {
      const uint32_t bits = narrow<kOutput>(values[col] * scale_inv[run]);
      result.words[0][col * kBytes / 4] |= bits << col * kBytes % 4 * 8;
      if (!kAligned && col < out[run].cols) bits_at<kBytes>(out[run].at(0, col)) = bits;
    }
    if (kAligned) result.template store<16>(out[run]);
  }
}

}  // namespace

void run_on_gpu(const Dequantize& problem, Gpu& gpu) {
  const int64_t runs = problem.layers * problem.rows * ceil_div(problem.cols, kRun);
  if (runs == 0) return;
  const LaunchShape shape = early_launch(ceil_div(runs, kRunsPerThread * kThreads), kThreads);
  const bool aligned = row_alignment(problem.data, problem.layers, problem.rows, problem.cols, 1) >= kRun;
  with_float_element(problem.output, [&]<Element kOutput>() {
    with_constant<false, true>(
        aligned, [&]<bool kAligned>() { launch<dequantize_kernel<kOutput, kAligned>>(gpu, shape, problem); });
  });
}

}  // namespace tilewright::fp8
