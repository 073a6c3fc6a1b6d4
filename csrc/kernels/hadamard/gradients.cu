// The gradients of the norm and of SwiGLU. A thread takes eight columns at a time, and no sum's order depends on
// timing.
#include "kernels/hadamard/gradients.h"

#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/config.h"
#include "tile/eight_values.cuh"

namespace tilewright::hadamard {
namespace {

constexpr int kThreads = 256, kMostParts = 256;

// Eight columns of a row, as far as it reaches.
template <Element kElement>
struct Place {
  int64_t row;
  int64_t col;
  int64_t cols;
  bool aligned;

  template <Element kStored = kElement>
  TW_DEVICE EightValues load(const Plane& plane) const {
    using Elements = EightElements<kStored>;
    char* const first = plane.at(0, row, col);
    const int count = at_most(cols - col, 8);
    return (aligned ? Elements::template load<true>(first, 0, count)
                    : Elements::template load<false>(first, plane.col_stride, count))
        .widened();
  }

  TW_DEVICE void store(char* matrix, const EightValues& values) const {
    char* const first = matrix + (row * cols + col) * element_bytes(kElement);
    const auto elements = EightElements<kElement>::nearest(values);
    aligned ? elements.template store<true>(first, 8) : elements.template store<false>(first, at_most(cols - col, 8));
  }
};

bool is_aligned(const Backward& problem, const Plane& third, int64_t third_rows, int third_bytes) {
  const int bytes = element_bytes(problem.element);
  return problem.cols % 8 == 0 && row_alignment(problem.grad, 1, problem.rows, problem.cols, bytes) >= 16 &&
         row_alignment(problem.x, 1, problem.rows, problem.cols, bytes) >= 16 &&
         row_alignment(third, 1, third_rows, problem.cols, third_bytes) >= 16;
}

template <Element kElement>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const SwigluBackward problem, bool aligned) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, per_row = ceil_div(problem.cols, 8);
  const Place<kElement> place{index / per_row, index % per_row * 8, problem.cols, aligned};
  pdl_wait();
  if (place.row >= problem.rows) return;
  const EightValues grad = place.load(problem.grad);
  EightValues gate = place.load(problem.x), up = place.load(problem.up);
#pragma unroll
  for (int col = 0; col < 8; ++col) {
    const SwigluGradients gradients = swiglu_gradients(grad[col], gate[col], up[col]);
    gate[col] = gradients.gate;
    up[col] = gradients.up;
  }
  place.store(problem.grad_x, gate);
  place.store(problem.grad_up, up);
}

// Up to 32 lanes read their row twice, the second time from the cache.
template <Element kElement>
__global__ void __launch_bounds__(kThreads)
    norm_input_kernel(const NormBackward problem, bool aligned, int lanes, float* factors) {
  const int64_t row = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const auto for_each_eight = [&](auto body) {
#pragma unroll 2
    for (int col = lane * 8; col < problem.cols && row < problem.rows; col += lanes * 8) {
      const Place<kElement> place{row, col, problem.cols, aligned};
      EightValues weighted = place.load(problem.grad);
      const EightValues weight = place.template load<Element::kFloat32>(problem.weight);
#pragma unroll
      for (int index = 0; index < 8; ++index) weighted[index] = math::multiply(weighted[index], weight[index]);
      body(place, weighted, place.load(problem.x));
    }
  };
  pdl_wait();

  float squares = 0, products = 0;
  for_each_eight([&](const auto&, const EightValues& weighted, const EightValues& x) {
    float own_squares = 0, own_products = 0;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      own_squares = math::multiply_add(x[index], x[index], own_squares);
      own_products = math::multiply_add(x[index], weighted[index], own_products);
    }
    squares += own_squares;
    products += own_products;
  });
  const auto statistics = RowStatistics::of(sum_over_lanes(squares, lanes), sum_over_lanes(products, lanes), problem);
  if (factors && row < problem.rows && lane == 0) factors[row] = statistics.factor;
  for_each_eight([&](const auto& place, EightValues weighted, const EightValues& x) {
#pragma unroll
    for (int index = 0; index < 8; ++index) weighted[index] = statistics.gradient(weighted[index], x[index]);
    place.store(problem.grad_x, weighted);
  });
}

// Part p sums rows p, p + parts, ...
template <Element kElement>
__global__ void __launch_bounds__(kThreads)
    norm_weight_kernel(const NormBackward problem, bool aligned, const float* factors, int parts, char* partial_sums) {
  const int index = blockIdx.x * kThreads + threadIdx.x, per_row = ceil_div(problem.cols, 8);
  const int part = index / per_row, col = index % per_row * 8;
  pdl_wait();
  if (part >= parts) return;
  EightValues sums{};
#pragma unroll 2
  for (int64_t row = part; row < problem.rows; row += parts) {
    const Place<kElement> place{row, col, problem.cols, aligned};
    const EightValues grad = place.load(problem.grad), x = place.load(problem.x);
#pragma unroll
    for (int at = 0; at < 8; ++at) sums[at] = math::multiply_add(grad[at], x[at] * factors[row], sums[at]);
  }
  Place<Element::kFloat32>{part, col, problem.cols, aligned}.store(partial_sums, sums);
}

LaunchShape with_threads(int64_t threads) { return pdl_launch(ceil_div(threads, kThreads), kThreads); }

}  // namespace

void run_on_gpu(const SwigluBackward& problem, Gpu& gpu) {
  if (problem.rows == 0 || problem.cols == 0) return;
  const bool aligned = is_aligned(problem, problem.up, problem.rows, element_bytes(problem.element));
  with_float_element(problem.element, [&]<Element kElement>() {
    launch<swiglu_kernel<kElement>>(gpu, with_threads(problem.rows * ceil_div(problem.cols, 8)), problem, aligned);
  });
}

void run_on_gpu(const NormBackward& problem, Gpu& gpu) {
  if (problem.cols == 0) return;
  const bool aligned = is_aligned(problem, problem.weight, 1, 4);
  // Narrow rows need more parts to occupy the GPU, but leave few blocks to add them up.
  const int parts = at_most(ceil_div(problem.rows, 8), kMostParts * larger(at_most(4096 / problem.cols, 16), 1));
  const int lanes = lanes_of_row(problem.cols);
  const bool sums = problem.grad_weight && parts > 0;
  auto* const factors = static_cast<float*>(sums ? gpu.scratch(4 * problem.rows) : nullptr);
  auto* const partial_sums = static_cast<char*>(sums ? gpu.scratch(4 * parts * problem.cols) : nullptr);
  with_float_element(problem.element, [&]<Element kElement>() {
    if (parts > 0)
      launch<norm_input_kernel<kElement>>(gpu, with_threads(problem.rows * lanes), problem, aligned, lanes, factors);
    const LaunchShape shape = with_threads(parts * ceil_div(problem.cols, 8));
    if (sums) launch<norm_weight_kernel<kElement>>(gpu, shape, problem, aligned, factors, parts, partial_sums);
  });
  if (!problem.grad_weight) return;
  add_partial_sums(reinterpret_cast<float*>(partial_sums), parts, problem.cols, Element::kFloat32,
                   reinterpret_cast<char*>(problem.grad_weight), gpu);
}

}  // namespace tilewright::hadamard
