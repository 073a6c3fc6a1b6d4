// The gradients of the norm and of SwiGLU. A thread takes eight columns at a time, and no sum's order depends on
// timing.
#include "kernels/hadamard/gradients.h"

#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/butterflies.cuh"

namespace tilewright::hadamard {
namespace {

constexpr int kThreads = 256, kMostParts = 256;

// Eight columns of a row, as far as it reaches.
template <DType kDType>
struct Place {
  int64_t row;
  int64_t col;
  int64_t cols;
  bool aligned;

  template <DType kStored = kDType>
  TW_DEVICE ChunkValues load(const TensorView& view) const {
    using Elements = Chunk<kStored>;
    char* const first = view.at(0, row, col);
    const int count = at_most(cols - col, 8);
    return (aligned ? Elements::template load_run<true>(first, 0, count)
                    : Elements::template load_run<false>(first, view.col_stride, count))
        .widened();
  }

  TW_DEVICE void store(char* matrix, const ChunkValues& values) const {
    char* const first = matrix + (row * cols + col) * element_bytes(kDType);
    const auto elements = Chunk<kDType>::nearest(values);
    aligned ? elements.template store_run<true>(first, 8)
            : elements.template store_run<false>(first, at_most(cols - col, 8));
  }
};

bool is_aligned(const Backward& problem, const TensorView& third) {
  return problem.x.cols % 8 == 0 &&
         std::min({problem.grad.alignment(), problem.x.alignment(), third.alignment()}) >= 16;
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const SwigluBackward problem, bool aligned) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, per_row = ceil_div(problem.x.cols, 8);
  const Place<kDType> place{index / per_row, index % per_row * 8, problem.x.cols, aligned};
  pdl_wait();
  if (place.row >= problem.x.rows) return;
  const ChunkValues grad = place.load(problem.grad);
  ChunkValues gate = place.load(problem.x), up = place.load(problem.up);
#pragma unroll
  for (int col = 0; col < 8; ++col) {
    const auto gradients = Swiglu().backward(gate[col], up[col], grad[col]);
    gate[col] = gradients.gate;
    up[col] = gradients.up;
  }
  place.store(problem.grad_x, gate);
  place.store(problem.grad_up, up);
}

// Up to 32 lanes read their row twice, the second time from the cache.
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    norm_input_kernel(const NormBackward problem, bool aligned, int lanes, float* factors) {
  const int64_t row = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const auto for_each_eight = [&](auto body) {
#pragma unroll 2
    for (int col = lane * 8; col < problem.x.cols && row < problem.x.rows; col += lanes * 8) {
      const Place<kDType> place{row, col, problem.x.cols, aligned};
      ChunkValues weighted = place.load(problem.grad);
      const ChunkValues weight = place.template load<DType::kFloat32>(problem.weight);
#pragma unroll
      for (int index = 0; index < 8; ++index) weighted[index] = math::multiply(weighted[index], weight[index]);
      body(place, weighted, place.load(problem.x));
    }
  };
  pdl_wait();

  float squares = 0, products = 0;
  for_each_eight([&](const auto&, const ChunkValues& weighted, const ChunkValues& x) {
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
  if (factors && row < problem.x.rows && lane == 0) factors[row] = statistics.factor;
  for_each_eight([&](const auto& place, ChunkValues weighted, const ChunkValues& x) {
#pragma unroll
    for (int index = 0; index < 8; ++index) weighted[index] = statistics.gradient(weighted[index], x[index]);
    place.store(problem.grad_x, weighted);
  });
}

// Part p sums rows p, p + parts, ...
template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    norm_weight_kernel(const NormBackward problem, bool aligned, const float* factors, int parts, char* partial_sums) {
  const int index = blockIdx.x * kThreads + threadIdx.x, per_row = ceil_div(problem.x.cols, 8);
  const int part = index / per_row, col = index % per_row * 8;
  pdl_wait();
  if (part >= parts) return;
  ChunkValues sums{};
#pragma unroll 2
  for (int64_t row = part; row < problem.x.rows; row += parts) {
    const Place<kDType> place{row, col, problem.x.cols, aligned};
    const ChunkValues grad = place.load(problem.grad), x = place.load(problem.x);
#pragma unroll
    for (int at = 0; at < 8; ++at) sums[at] = math::multiply_add(grad[at], x[at] * factors[row], sums[at]);
  }
  Place<DType::kFloat32>{part, col, problem.x.cols, aligned}.store(partial_sums, sums);
}

LaunchShape with_threads(int64_t threads) { return pdl_launch(ceil_div(threads, kThreads), kThreads); }

}  // namespace

void run_on_gpu(const SwigluBackward& problem, Gpu& gpu) {
  const bool aligned = is_aligned(problem, problem.up);
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    launch<swiglu_kernel<kDType>>(gpu, with_threads(problem.x.rows * ceil_div(problem.x.cols, 8)), problem, aligned);
  });
}

void run_on_gpu(const NormBackward& problem, Gpu& gpu) {
  const bool aligned = is_aligned(problem, problem.weight);
  // Narrow rows need more parts to occupy the GPU, but leave few blocks to add them up.
  const int parts = at_most(ceil_div(problem.x.rows, 8), kMostParts * larger(at_most(4096 / problem.x.cols, 16), 1));
  const int lanes = lanes_of_row(problem.x.cols);
  const bool sums = problem.grad_weight.data && parts > 0;
  auto* const factors = static_cast<float*>(sums ? gpu.scratch(4 * problem.x.rows) : nullptr);
  auto* const partial_sums = static_cast<char*>(sums ? gpu.scratch(4 * parts * problem.x.cols) : nullptr);
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    if (parts > 0)
      launch<norm_input_kernel<kDType>>(gpu, with_threads(problem.x.rows * lanes), problem, aligned, lanes, factors);
    const LaunchShape shape = with_threads(parts * ceil_div(problem.x.cols, 8));
    if (sums) launch<norm_weight_kernel<kDType>>(gpu, shape, problem, aligned, factors, parts, partial_sums);
  });
  add_partial_sums(reinterpret_cast<float*>(partial_sums), parts, problem.grad_weight, gpu);
}

}  // namespace tilewright::hadamard
