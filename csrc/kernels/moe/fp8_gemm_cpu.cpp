// The FP8 GEMM on the CPU: blocks of both operands are dequantised to float32 and multiplied by ATen.
#include "kernels/common/cpu.h"
#include "kernels/moe/moe.h"
#include "kernels/moe/numbers.h"

namespace tilewright::moe {
namespace {

// Enough for ATen's full speed, and few enough that the dequantised copies stay small.
constexpr int kBlockRows = 1024, kBlockCols = 2048;

Matrix float_matrix(std::vector<float>& buffer, int64_t rows, int64_t cols) {
  buffer.resize(larger<size_t>(buffer.size(), rows * cols));
  return Matrix::dense(buffer.data(), DType::kFloat32, rows, cols);
}

template <class Body>
void for_each_line(const Matrix& matrix, Body&& body) {
  cpu::parallel_for(matrix.rows, ceil_div(kElementsPerTask, larger<int64_t>(matrix.cols, 1)),
                    [&](int64_t begin, int64_t end) {
                      for (int64_t line = begin; line < end; ++line)
                        body(line, Number<DType::kFloat32>::at(matrix, line));
                    });
}

// Fills `out` with the lines of a layer from `first` on. `lines_per_scale` of them share their scales.
void dequantize(const Plane& codes, const Plane& scales, int lines_per_scale, int layer, int64_t first, Fp8 format,
                const Matrix& out) {
  const float* const table = decoding_table(format);
  for_each_line(out, [&](int64_t line, float* values) {
    for (int64_t begin = 0; begin < out.cols; begin += kScaleBlock) {
      const float scale = scales.float_at(layer, (first + line) / lines_per_scale, begin / kScaleBlock);
      for (int64_t at = begin; at < smaller(begin + kScaleBlock, out.cols); ++at)
        values[at] = table[bits_at<1>(codes.at(layer, first + line, at))] * scale;
    }
  });
}

}  // namespace

void run_on_cpu(const Fp8Gemm& problem) {
  const gemm::Offsets& ptr = problem.ptr;
  const Matrix& out = problem.out;
  const int64_t row_bytes = out.cols * element_bytes(out.dtype);
  std::fill(out.data, out.data + ptr[0] * row_bytes, 0);
  std::fill(out.data + ptr[ptr.groups] * row_bytes, out.data + out.rows * row_bytes, 0);

  std::vector<float> input_buffer, weight_buffer, sum_buffer;
  for (int group = 0; group < ptr.groups; ++group) {
    for (int64_t col = 0; col < out.cols && ptr[group] < ptr[group + 1]; col += kBlockCols) {
      const Matrix weights = float_matrix(weight_buffer, at_most(out.cols - col, kBlockCols), problem.k);
      dequantize(problem.weights.transposed(), problem.weight_scales.transposed(), kScaleBlock, group, col,
                 problem.format, weights);
      for (int64_t row = ptr[group]; row < ptr[group + 1]; row += kBlockRows) {
        const Matrix inputs = float_matrix(input_buffer, at_most(ptr[group + 1] - row, kBlockRows), problem.k);
        const Matrix accumulator = float_matrix(sum_buffer, inputs.rows, weights.rows);
        dequantize(problem.inputs, problem.input_scales, 1, 0, row, problem.format, inputs);
        cpu::gemm(inputs, weights.transposed(), Matrix{}, accumulator);
        with_number(out.dtype, [&]<class N>(N) {
          for_each_line(accumulator, [&](int64_t line, const float* values) {
            std::transform(values, values + accumulator.cols, N::at(out, row + line, col), N::nearest);
          });
        });
      }
    }
  }
}

}  // namespace tilewright::moe
