// The gradients of the norm and of SwiGLU on the CPU, a row at a time in fp32.
#include "kernels/hadamard/gradients.h"
#include "kernels/hadamard/rows_cpu.h"

namespace tilewright::hadamard {
namespace {

// `buffer` has room for three rows.
template <Element kElement>
TW_VECTORISED void swiglu_row(const SwigluBackward& problem, int64_t row, float* __restrict buffer) {
  const int64_t cols = problem.cols;
  float *const grad = buffer, *const gate = grad + cols, *const up = gate + cols;
  load_row<kElement>(grad, problem.grad, row, cols);
  load_row<kElement>(gate, problem.x, row, cols);
  load_row<kElement>(up, problem.up, row, cols);
  for (int64_t col = 0; col < cols; ++col) {
    const SwigluGradients gradients = swiglu_gradients(grad[col], gate[col], up[col]);
    gate[col] = gradients.gate;
    up[col] = gradients.up;
  }
  store_row<kElement>(gate, problem.grad_x, row, cols);
  store_row<kElement>(up, problem.grad_up, row, cols);
}

template <Element kElement>
TW_VECTORISED void norm_row(const NormBackward& problem, int64_t row, const float* weight, float* __restrict buffer,
                            double* __restrict sums) {
  const int64_t cols = problem.cols;
  float *const grad = buffer, *const x = grad + cols, *const weighted = x + cols;
  load_row<kElement>(grad, problem.grad, row, cols);
  load_row<kElement>(x, problem.x, row, cols);
  for (int64_t col = 0; col < cols; ++col) weighted[col] = grad[col] * weight[col];
  const auto statistics = RowStatistics::of(dot(x, x, cols), dot(x, weighted, cols), problem);
  for (int64_t col = 0; col < cols; ++col) {
    sums[col] += grad[col] * (x[col] * statistics.factor);
    weighted[col] = statistics.gradient(weighted[col], x[col]);
  }
  store_row<kElement>(weighted, problem.grad_x, row, cols);
}

}  // namespace

void run_on_cpu(const SwigluBackward& problem) {
  if (problem.cols == 0) return;
  with_float_element(problem.element, [&]<Element kElement>() {
    cpu::parallel_for(problem.rows, ceil_div(kElementsPerTask, problem.cols), [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(3 * problem.cols);
      for (int64_t row = begin; row < end; ++row) swiglu_row<kElement>(problem, row, buffer.data());
    });
  });
}

// The parts of the weight's sums depend on the shape alone, and not on the threads.
void run_on_cpu(const NormBackward& problem) {
  const int64_t cols = problem.cols;
  if (cols == 0) return;
  const int64_t part_rows = larger(ceil_div(kElementsPerTask, cols), ceil_div(problem.rows, 256));
  const int64_t parts = ceil_div(problem.rows, part_rows);
  std::vector<float> weight(cols), partial_sums(parts * cols);
  load_row<Element::kFloat32>(weight.data(), problem.weight, 0, cols);
  with_float_element(problem.element, [&]<Element kElement>() {
    cpu::parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(3 * cols);
      for (int64_t part = begin; part < end; ++part) {
        std::vector<double> sums(cols);
        for (int64_t row = part * part_rows; row < smaller((part + 1) * part_rows, problem.rows); ++row) {
          norm_row<kElement>(problem, row, weight.data(), buffer.data(), sums.data());
        }
        std::ranges::copy(sums, partial_sums.begin() + part * cols);
      }
    });
  });
  if (problem.grad_weight)
    add_partial_sums(partial_sums, cols, Element::kFloat32, reinterpret_cast<char*>(problem.grad_weight));
}

}  // namespace tilewright::hadamard
