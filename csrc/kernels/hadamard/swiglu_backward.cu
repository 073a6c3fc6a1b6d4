// The gradients of SwiGLU. A thread takes eight columns.
#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/butterflies.cuh"
#include "kernels/hadamard/gradients.h"

namespace tilewright::hadamard {
namespace {

constexpr int kThreads = 256;

template <DType kDType>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const SwigluBackward problem, bool aligned) {
  using Elements = Chunk<kDType>;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, per_row = ceil_div(problem.x.cols, kLaneCols);
  const int64_t row = index / per_row, col = index % per_row * kLaneCols;
  const int count = at_most(problem.x.cols - col, kLaneCols);
  const auto load = [&](const TensorView& view) {
    char* const first = view.at(row, col);
    return (aligned ? Elements::template load_run<true>(first, 0, count)
                    : Elements::template load_run<false>(first, view.col_stride, count))
        .widened();
  };
  const auto store = [&](char* matrix, const ChunkValues& values) {
    char* const first = matrix + (row * problem.x.cols + col) * element_bytes(kDType);
    const Elements elements = Elements::nearest(values);
    aligned ? elements.template store_run<true>(first, kLaneCols) : elements.template store_run<false>(first, count);
  };
  pdl_wait();
  if (row >= problem.x.rows) return;
  const ChunkValues grad = load(problem.grad);
  ChunkValues gate = load(problem.x), up = load(problem.up);
#pragma unroll
  for (int at = 0; at < kLaneCols; ++at) {
    const auto gradients = Swiglu().backward(gate[at], up[at], grad[at]);
    gate[at] = gradients.gate;
    up[at] = gradients.up;
  }
  store(problem.grad_x, gate);
  store(problem.grad_up, up);
}

}  // namespace

void run_on_gpu(const SwigluBackward& problem, Gpu& gpu) {
  const LaunchShape shape =
      pdl_launch(ceil_div(problem.x.rows * ceil_div(problem.x.cols, kLaneCols), kThreads), kThreads);
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    launch<swiglu_kernel<kDType>>(gpu, shape, problem, problem.is_aligned(problem.up));
  });
}

}  // namespace tilewright::hadamard
