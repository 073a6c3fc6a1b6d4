// The FP8 GEMM on the CPU: blocks of both operands are dequantised to float32 and multiplied by ATen.
#include "gemm/problem.h"
#include "runtime/cpu.h"

namespace tilewright::gemm {
namespace {

// Enough for ATen's full speed, and few enough that the dequantised copies stay small.
constexpr int kBlockRows = 1024, kBlockCols = 2048;

TensorView float_matrix(std::vector<float>& buffer, int64_t rows, int64_t cols) {
  buffer.resize(larger<size_t>(buffer.size(), rows * cols));
  return TensorView::dense(buffer.data(), DType::kFloat32, rows, cols);
}

// `rows_per_scale` rows of the codes share a row of `scales`.
TensorView dequantized(const TensorView& codes, const TensorView& scales, int rows_per_scale,
                       std::vector<float>& buffer) {
  const float* const table = cpu::decoding_table(codes.dtype);
  const TensorView out = float_matrix(buffer, codes.rows, codes.cols);
  cpu::for_each_row(out.rows, out.cols, [&](int64_t row) {
    for (int64_t begin = 0; begin < out.cols; begin += kScaleBlock) {
      const float scale = element<float>(scales, row / rows_per_scale, begin / kScaleBlock);
      for (int64_t col = begin; col < smaller(begin + kScaleBlock, out.cols); ++col)
        buffer[row * out.cols + col] = table[element<uint8_t>(codes, row, col)] * scale;
    }
  });
  return out;
}

}  // namespace

void run_on_cpu(const Fp8SegmentGemm& problem) {
  const Offsets& ptr = problem.ptr;
  zero_unowned_rows(problem);
  std::vector<float> input_buffer, weight_buffer, bias_buffer, sum_buffer;
  for (int group = 0; group < ptr.groups(); ++group) {
    for (int64_t col = 0; col < problem.out.cols && ptr[group] < ptr[group + 1]; col += kBlockCols) {
      const int cols = at_most(problem.out.cols - col, kBlockCols);
      const TensorView scales = problem.weight_scales[group].slice_cols(col / kScaleBlock, ceil_div(cols, kScaleBlock));
      const TensorView weights = dequantized(problem.weights[group].slice_cols(col, cols).transposed(),
                                             scales.transposed(), kScaleBlock, weight_buffer);
      const TensorView bias = problem.bias.data ? float_matrix(bias_buffer, 1, cols) : TensorView{};
      if (bias.data) cpu::convert(problem.bias.slice_rows(group, 1).slice_cols(col, cols), bias);
      for (int64_t row = ptr[group]; row < ptr[group + 1]; row += kBlockRows) {
        const int rows = at_most(ptr[group + 1] - row, kBlockRows);
        const TensorView accumulator = float_matrix(sum_buffer, rows, cols);
        multiply_rows_on_cpu({dequantized(problem.inputs.slice_rows(row, rows),
                                          problem.input_scales.slice_rows(row, rows), 1, input_buffer),
                              weights.transposed(), bias, accumulator});
        cpu::convert(accumulator, problem.out.slice_rows(row, rows).slice_cols(col, cols));
      }
    }
  }
}

void run_on_cpu(const Fp8SegmentWgrad& problem) {
  std::vector<float> left_buffer, right_buffer, sum_buffer;
  const TensorView accumulator = float_matrix(sum_buffer, problem.out.rows, problem.out.cols);
  for (int group = 0; group < problem.ptr.groups(); ++group) {
    const Fp8Columns left = problem.left.of_group(problem.ptr, group),
                     right = problem.right.of_group(problem.ptr, group);
    std::ranges::fill(sum_buffer, 0);
    for (int64_t row = 0; row < left.codes.cols; row += kBlockRows) {
      const auto part = [&](const Fp8Columns& columns, std::vector<float>& buffer) {
        const int rows = at_most(columns.codes.cols - row, kBlockRows);
        return dequantized(columns.codes.slice_cols(row, rows),
                           columns.scales.slice_cols(row / kScaleBlock, rows / kScaleBlock), 1, buffer);
      };
      cpu::gemm(part(left, left_buffer), part(right, right_buffer).transposed(), accumulator, accumulator);
    }
    cpu::convert(accumulator, problem.out[group]);
  }
}

}  // namespace tilewright::gemm
