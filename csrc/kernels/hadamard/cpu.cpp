// The CPU path: each thread takes rows, and makes passes over one at a time in fp32.
#include "kernels/common/cpu.h"

#include "kernels/hadamard/hadamard.h"

namespace tilewright::hadamard {
namespace {

constexpr int kLanes = 8;  // of a vector register

template <Element kElement, class Body>
void for_each_value(const Plane& plane, int64_t row, int64_t cols, Body&& body) {
  constexpr int kBytes = element_bytes(kElement);
  for (int64_t first = 0; first < cols; first += INT32_MAX) {
    const Window window{plane.at(0, row, first), 0, plane.col_stride, 1, at_most(cols - first, INT32_MAX)};
    for_each_element<kBytes>(window, 0, [&](int64_t col, uint32_t bits) { body(first + col, widen<kElement>(bits)); });
  }
}

template <int kDistance>
void close_butterflies(float* values, int64_t cols) {
  for (int64_t first = 0; first < cols; first += kLanes) {
    float results[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] = values[first + (lane ^ kDistance)] + values[first + lane] * (lane & kDistance ? -1.f : 1.f);
    }
    std::copy_n(results, kLanes, values + first);
  }
}

void butterflies(float* values, int block) {
  close_butterflies<1>(values, block);
  close_butterflies<2>(values, block);
  close_butterflies<4>(values, block);
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (float* low = values; low < values + block; low += 2 * distance) {
      for (int col = 0; col < distance; ++col) {
        const float sum = low[col] + low[col + distance];
        low[col + distance] = low[col] - low[col + distance];
        low[col] = sum;
      }
    }
  }
}

float mean_square(const float* values, int64_t cols) {
  double sums[kLanes] = {};
  const int64_t whole = cols / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += values[first + lane] * values[first + lane];
  }
  double total = 0;
  for (int64_t col = whole; col < cols; ++col) total += values[col] * values[col];
  for (const double sum : sums) total += sum;
  return total / cols;
}

template <Element kElement>
TW_VECTORISED void transform_row(const Transform& problem, int64_t row, const float* weights, const float* signs,
                                 float* __restrict values) {
  constexpr int kBytes = element_bytes(kElement);
  const int64_t cols = problem.cols;
  const auto rounded = [](float value) { return widen<kElement>(narrow<kElement>(value)); };
  const auto store = [=](char* matrix) {
    char* const start = matrix + row * cols * kBytes;
    for (int64_t col = 0; col < cols; ++col) store_element<kElement>(start + col * kBytes, values[col]);
  };

  for_each_value<kElement>(problem.x, row, cols, [=](int64_t col, float x) { values[col] = x; });
  if (problem.source == Source::kSwiglu) {
    for_each_value<kElement>(problem.other, row, cols,
                             [=](int64_t col, float up) { values[col] = rounded(swiglu(values[col], up)); });
  } else if (problem.source == Source::kAddNorm) {
    for_each_value<kElement>(problem.other, row, cols,
                             [=](int64_t col, float residual) { values[col] = rounded(values[col] + residual); });
    store(problem.sum);
  }
  if (is_norm(problem.source)) {
    const float factor = math::reciprocal_root(mean_square(values, cols) + problem.eps);
    for (int64_t col = 0; col < cols; ++col) values[col] = rounded(values[col] * factor * weights[col]);
  }
  if (problem.block > 1) {
    const float scale = problem.scale();
    const bool inverse = problem.inverse;
    for (int64_t col = 0; col < cols; ++col) values[col] *= inverse ? scale : scale * signs[col];
    for (int64_t first = 0; first < cols; first += problem.block) butterflies(values + first, problem.block);
    for (int64_t col = 0; inverse && col < cols; ++col) values[col] *= signs[col];
  }
  store(problem.out);
}

}  // namespace

void run_on_cpu(const Transform& problem) {
  const int64_t cols = problem.cols;
  if (problem.rows == 0 || cols == 0) return;
  std::vector<float> weights(is_norm(problem.source) ? cols : 0), signs(problem.block > 1 ? cols : 0, 1.f);
  with_float_element(problem.weight_element, [&]<Element kElement>() {
    for_each_value<kElement>(problem.weight, 0, weights.size(), [&](int64_t col, float value) { weights[col] = value; });
  });
  for (int64_t col = 0; problem.signs.data && col < cols; ++col) signs[col] = problem.signs.bit(col) ? -1 : 1;

  with_float_element(problem.element, [&]<Element kElement>() {
    cpu::parallel_for(problem.rows, ceil_div(kElementsPerTask, cols), [&](int64_t begin, int64_t end) {
      std::vector<float> values(cols);
      for (int64_t row = begin; row < end; ++row) {
        transform_row<kElement>(problem, row, weights.data(), signs.data(), values.data());
      }
    });
  });
}

}  // namespace tilewright::hadamard
