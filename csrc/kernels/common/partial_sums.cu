// Adds up the tiles' column sums, in an order that depends on their number alone.
#include "arch/pdl.cuh"
#include "kernels/common/launchers.cuh"

namespace tilewright {
namespace {

constexpr int kCols = 16, kGroups = 16, kInFlight = 8;

template <DType kDType>
__global__ void __launch_bounds__(kCols* kGroups)
    partial_sums_kernel(const float* partial_sums, int64_t parts, int64_t cols, char* sums) {
  __shared__ float group_sums[kGroups][kCols];
  const int lane = threadIdx.x % kCols, group = threadIdx.x / kCols;
  const int64_t col = int64_t{blockIdx.x} * kCols + lane;
  pdl_launch_dependents();
  pdl_wait();

  float sum = 0;
  for (int64_t first = group; first < parts && col < cols; first += kGroups * kInFlight) {
    float batch = 0;
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int64_t part = first + step * kGroups;
      batch += part < parts ? partial_sums[part * cols + col] : 0;
    }
    sum += batch;
  }
  group_sums[group][lane] = sum;
  __syncthreads();
  if (group > 0 || col >= cols) return;
#pragma unroll
  for (int other = 1; other < kGroups; ++other) sum += group_sums[other][lane];
  store_element<kDType>(sums + col * element_bytes(kDType), sum);
}

}  // namespace

void add_partial_sums(const float* partial_sums, int64_t parts, const TensorView& sums, Gpu& gpu) {
  if (sums.empty()) return;
  with_float_dtype(sums.dtype, [&]<DType kDType>() {
    const LaunchShape shape = pdl_launch(ceil_div(sums.cols, kCols), kCols * kGroups);
    launch<partial_sums_kernel<kDType>>(gpu, shape, partial_sums, parts, sums.cols, sums.data);
  });
}

}  // namespace tilewright
