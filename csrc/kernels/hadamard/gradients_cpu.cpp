// The gradients of the norm and of SwiGLU on the CPU, a row at a time in fp32.
#include "kernels/hadamard/gradients.h"
#include "kernels/hadamard/rows_cpu.h"

namespace tilewright::hadamard {
namespace {

// `buffer` has room for three rows.
template <DType kDType>
TW_VECTORISED void swiglu_row(const SwigluBackward& problem, int64_t row, float* __restrict buffer) {
  const int64_t cols = problem.x.cols;
  float *const grad = buffer, *const gate = grad + cols, *const up = gate + cols;
  load_row<kDType>(grad, problem.grad, row, cols);
  load_row<kDType>(gate, problem.x, row, cols);
  load_row<kDType>(up, problem.up, row, cols);
  for (int64_t col = 0; col < cols; ++col) {
    const auto gradients = Swiglu().backward(gate[col], up[col], grad[col]);
    gate[col] = gradients.gate;
    up[col] = gradients.up;
  }
  store_row<kDType>(gate, problem.grad_x, row, cols);
  store_row<kDType>(up, problem.grad_up, row, cols);
}

template <DType kDType>
TW_VECTORISED void norm_row(const NormBackward& problem, int64_t row, const float* weight, float* __restrict buffer,
                            double* __restrict sums) {
  const int64_t cols = problem.x.cols;
  float *const grad = buffer, *const x = grad + cols, *const weighted = x + cols;
  load_row<kDType>(grad, problem.grad, row, cols);
  load_row<kDType>(x, problem.x, row, cols);
  for (int64_t col = 0; col < cols; ++col) weighted[col] = grad[col] * weight[col];
  const auto statistics = RowStatistics::of(dot(x, x, cols), dot(x, weighted, cols), problem);
  for (int64_t col = 0; col < cols; ++col) {
    sums[col] += grad[col] * (x[col] * statistics.factor);
    weighted[col] = statistics.gradient(weighted[col], x[col]);
  }
  store_row<kDType>(weighted, problem.grad_x, row, cols);
}

}  // namespace

void run_on_cpu(const SwigluBackward& problem) {
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    cpu::parallel_for(problem.x.rows, ceil_div(kElementsPerTask, problem.x.cols), [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(3 * problem.x.cols);
      for (int64_t row = begin; row < end; ++row) swiglu_row<kDType>(problem, row, buffer.data());
    });
  });
}

// The parts of the weight's sums depend on the shape alone, and not on the threads.
void run_on_cpu(const NormBackward& problem) {
  const int64_t cols = problem.x.cols;
  const int64_t part_rows = larger(ceil_div(kElementsPerTask, cols), ceil_div(problem.x.rows, 256));
  const int64_t parts = ceil_div(problem.x.rows, part_rows);
  std::vector<float> weight(cols), partial_sums(parts * cols);
  load_row<DType::kFloat32>(weight.data(), problem.weight, 0, cols);
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    cpu::parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(3 * cols);
      for (int64_t part = begin; part < end; ++part) {
        std::vector<double> sums(cols);
        for (int64_t row = part * part_rows; row < smaller((part + 1) * part_rows, problem.x.rows); ++row) {
          norm_row<kDType>(problem, row, weight.data(), buffer.data(), sums.data());
        }
        std::ranges::copy(sums, partial_sums.begin() + part * cols);
      }
    });
  });
  add_partial_sums(partial_sums, problem.grad_weight);
}

}  // namespace tilewright::hadamard
