// FP8 back to a wider type, in runs of eight elements of the contiguous result.
#include "arch/fp8_conversions.cuh"
#include "arch/pdl.cuh"
#include "kernels/fp8/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::fp8 {
namespace {

constexpr int kRun = 8, kRunsPerThread = 4, kThreads = 256;

struct Position {
  int64_t layer;
  int64_t row;
  int64_t col;

  TW_DEVICE static Position of(const Dequantize& problem, uint64_t index) {
    const uint64_t cols = problem.data.cols, rows = problem.data.rows;
    const uint64_t line = index / cols, layer = line < rows ? 0 : line / rows;
    return {int64_t(layer), int64_t(line - layer * rows), int64_t(index - line * cols)};
  }

  TW_DEVICE char* code(const Dequantize& problem) const { return problem.data.at(layer, row, col); }

  TW_DEVICE float scale_inv(const Dequantize& problem, int ahead = 0) const {
    return element<float>(problem.scale_inv, layer, row >> problem.row_shift, (col + ahead) >> problem.col_shift);
  }

  TW_DEVICE void advance(const Dequantize& problem) {
    if (++col < problem.data.cols) return;
    col = 0;
    if (++row == problem.data.rows) row = 0, ++layer;
  }
};

template <DType kOutput>
TW_DEVICE void store_run(const Dequantize& problem, int64_t index, const Vector<float, 8>& values) {
  RegTile<kOutput, 1, 8>::nearest(values).template store_run<true>(problem.out.data + index * element_bytes(kOutput),
                                                                   kRun);
}

// A run crosses the edge of neither a row nor a block.
template <DType kOutput>
__global__ void __launch_bounds__(kThreads) aligned_kernel(const Dequantize problem, int64_t elements) {
  const auto index_of = [](int run) {
    return ((int64_t{blockIdx.x} * kRunsPerThread + run) * kThreads + threadIdx.x) * kRun;
  };
  pdl_wait();
  pdl_launch_dependents();

  uint32_t codes[kRunsPerThread][kRun / 4];
  float scale_inv[kRunsPerThread];
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    const Position at = Position::of(problem, index_of(run) < elements ? index_of(run) : 0);
    load_words<kRun>(codes[run], at.code(problem));
    scale_inv[run] = at.scale_inv(problem);
  }
#pragma unroll
  for (int run = 0; run < kRunsPerThread; ++run) {
    Vector<float, 8> values;
    decode_fp8_words(codes[run], problem.data.dtype, values.values);
#pragma unroll
    for (float& value : values.values) value *= scale_inv[run];
    if (index_of(run) < elements) store_run<kOutput>(problem, index_of(run), values);
  }
}

template <DType kOutput>
__global__ void __launch_bounds__(kThreads) any_layout_kernel(const Dequantize problem, int64_t elements) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kRun;
  Position at = Position::of(problem, index);
  pdl_wait();
  pdl_launch_dependents();

  if (index < elements && at.col + kRun <= problem.data.cols) {
    RegTile<DType::kByte, 1, kRun> codes;
    codes.template load<kAnyAlignment>(
        {at.code(problem), 0, problem.data.col_stride, 1, at_most(problem.data.cols - at.col, 2 * kRun)});
    // A block is no narrower than a run, so there are two scales at most.
    const float first = at.scale_inv(problem), last = at.scale_inv(problem, kRun - 1);
    const int under_first = at_most((((at.col >> problem.col_shift) + 1) << problem.col_shift) - at.col, kRun);
    Vector<float, 8> values;
    decode_fp8_words(codes.words[0], problem.data.dtype, values.values);
#pragma unroll
    for (int col = 0; col < kRun; ++col) values[col] *= col < under_first ? first : last;
    return store_run<kOutput>(problem, index, values);
  }
#pragma unroll 1
  for (int64_t own = index; own < smaller(index + kRun, elements); ++own, at.advance(problem)) {
    const uint32_t code[] = {bits_at<1>(at.code(problem))};
    float values[4];
    decode_fp8_words(code, problem.data.dtype, values);
    store_element<kOutput>(problem.out.data + own * element_bytes(kOutput), values[0] * at.scale_inv(problem));
  }
}

}  // namespace

void run_on_gpu(const Dequantize& problem, Gpu& gpu) {
  const int64_t elements = problem.data.layers * problem.data.rows * problem.data.cols;
  const int64_t blocks = ceil_div(elements, kRun * kThreads);
  with_float_dtype(problem.out.dtype, [&]<DType kOutput>() {
    if (problem.data.alignment() >= kRun) {
      launch<aligned_kernel<kOutput>>(gpu, pdl_launch(ceil_div(blocks, kRunsPerThread), kThreads), problem, elements);
    } else {
      launch<any_layout_kernel<kOutput>>(gpu, pdl_launch(blocks, kThreads), problem, elements);
    }
  });
}

}  // namespace tilewright::fp8
