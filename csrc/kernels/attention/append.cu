// The kernel of append.h, whose time is all latency: a block for each head, and a thread for each feature.
#include "kernels/attention/append.h"

#include "arch/pdl.cuh"
#include "arch/shuffle.cuh"
#include "kernels/attention/config.h"
#include "kernels/common/launchers.cuh"

namespace tilewright::attention {
namespace {

template <DType kDType>
__global__ void __launch_bounds__(kMaxDim) append_kernel(const __grid_constant__ Append problem) {
  pdl_launch_dependents();
  const int sequence = blockIdx.x / problem.heads(), feature = smaller<int>(threadIdx.x, problem.layout.dim - 1);
  const bool present = feature == static_cast<int>(threadIdx.x);
  const Append::Head head = problem.head(sequence, blockIdx.x % problem.heads());
  if (head.weights && head.index == 0 && threadIdx.x % 16 == 0) prefetch_to_l2(head.weights + feature);
  pdl_wait();
  const Append::Pair pair = problem.load<kDType>(head, feature);
  const int position = problem.position(sequence);

  __shared__ float of_warps[kMaxDim / 32];
  const float sum = sum_over_lanes<32>(present ? math::multiply(pair.values[0], pair.values[0]) : 0);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  float squares = 0;
#pragma unroll
  for (uint32_t warp = 0; warp < kMaxDim / 32; ++warp) squares += warp * 32 < blockDim.x ? of_warps[warp] : 0;
  if (present) problem.store<kDType>(sequence, head, feature, pair, squares, position);
}

}  // namespace

void run_on_gpu(const Append& problem, Gpu& gpu) {
  require_half_precision(problem.layout);
  LaunchShape shape = pdl_launch(int64_t{problem.layout.batch} * problem.heads(), round_up(problem.layout.dim, 64));
  shape.beside_large_blocks = true;
  with_half_dtype(problem.layout.dtype, [&]<DType kDType>() { launch<append_kernel<kDType>>(gpu, shape, problem); });
}

}  // namespace tilewright::attention
