// The CPU path: each thread takes rows, and makes passes over one at a time in fp32.
#include "kernels/hadamard/hadamard.h"
#include "kernels/hadamard/rows_cpu.h"

namespace tilewright::hadamard {
namespace {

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

template <DType kDType>
TW_VECTORISED void transform_row(const Transform& problem, int64_t row, const float* weights, const float* signs,
                                 float* __restrict values) {
  const int64_t cols = problem.x.cols;
  const auto rounded = [](float value) { return widen<kDType>(narrow<kDType>(value)); };

  const auto normalise = [&](float* first, int64_t count) {
    const float factor = math::reciprocal_root(dot(first, first, count) / count + problem.eps);
    for (int64_t col = 0; col < count; ++col) first[col] = rounded(first[col] * factor * weights[col]);
  };

  load_row<kDType>(values, problem.source == Source::kGatedNorm ? problem.other : problem.x, row, cols);
  if (problem.source == Source::kGatedNorm) {
    for (int64_t first = 0; first < cols; first += problem.weight.cols) normalise(values + first, problem.weight.cols);
    for_each_value<kDType>(problem.x, row, cols, [=](int64_t col, float gate) {
      values[col] = rounded(Swiglu().forward(gate, values[col]));
    });
  } else if (problem.source == Source::kSigmoidGate) {
    for_each_value<kDType>(problem.other, row, cols, [=](int64_t col, float value) {
      values[col] = rounded(sigmoid_gated<kDType>(values[col], value));
    });
  } else if (problem.source == Source::kSwiglu) {
    for_each_value<kDType>(problem.other, row, cols,
                           [=](int64_t col, float up) { values[col] = rounded(Swiglu().forward(values[col], up)); });
  } else if (problem.source == Source::kAddNorm) {
    for_each_value<kDType>(problem.other, row, cols,
                           [=](int64_t col, float residual) { values[col] = rounded(values[col] + residual); });
    store_row<kDType>(values, problem.sum, row, cols);
  }
  if (is_norm(problem.source)) normalise(values, cols);
  if (problem.block > 1) {
    const float scale = problem.scale();
    const bool inverse = problem.inverse;
    for (int64_t col = 0; col < cols; ++col) values[col] *= inverse ? scale : scale * signs[col];
    for (int64_t first = 0; first < cols; first += problem.block) butterflies(values + first, problem.block);
    for (int64_t col = 0; inverse && col < cols; ++col) values[col] *= signs[col];
  }
  store_row<kDType>(values, problem.out, row, cols);
}

}  // namespace

void run_on_cpu(const Transform& problem) {
  const int64_t cols = problem.x.cols;
  std::vector<float> weights(has_weight(problem.source) ? problem.weight.cols : 0),
      signs(problem.block > 1 ? cols : 0, 1.f);
  with_float_dtype(problem.weight.dtype,
                   [&]<DType kDType>() { load_row<kDType>(weights.data(), problem.weight, 0, weights.size()); });
  for (int64_t col = 0; problem.signs.data && col < cols; ++col) signs[col] = problem.signs[col];

  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    cpu::parallel_for(problem.x.rows, ceil_div(kElementsPerTask, cols), [&](int64_t begin, int64_t end) {
      std::vector<float> values(cols);
      for (int64_t row = begin; row < end; ++row) {
        transform_row<kDType>(problem, row, weights.data(), signs.data(), values.data());
      }
    });
  });
}

}  // namespace tilewright::hadamard
