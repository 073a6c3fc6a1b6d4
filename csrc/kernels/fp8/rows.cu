// One scale per row, in one pass: a row's threads hold it in registers while they agree on its amax.
#include "arch/pdl.cuh"
#include "kernels/fp8/launchers.cuh"
#include "tile/fp8_encoding.cuh"

namespace tilewright::fp8 {
namespace {

template <DType kInput>
__global__ void __launch_bounds__(RowPlan::kMaxThreads) row_kernel(const TileJob job, int threads_per_row) {
  constexpr int kRun = RowPlan::kRun, kRuns = RowPlan::kRunsPerThread;
  const Options& options = job.options;
  const Operands& operands = job.operands;
  const int lane = threadIdx.x % threads_per_row;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / threads_per_row) + threadIdx.x / threads_per_row;
  const int rows = row < operands.x.rows, cols = operands.x.cols;
  const Tile line{0, row, 0, rows, cols, rows, cols};
  const auto first_col = [&](int run) { return (run * threads_per_row + lane) * kRun; };
  pdl_wait();
  pdl_launch_dependents();

  RegTile<kInput, 1, kRun> runs[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) runs[run].template load<16>(line.in(operands.x).from(0, first_col(run)));
  uint32_t largest = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) largest = max(largest, runs[run].row_magnitude(0));
  const float scale = options.rule.of_block(to_bits(widen<kInput>(max_over_threads(largest, threads_per_row))));
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    encode_tile(runs[run], options.format, [&](int, int) {
      return scale;
    }).template store<kRun>(line.in(operands.out).from(0, first_col(run)));
  }
  if (lane == 0 && line.rows > 0) store_block_scale(options.scales, Block::kLine, line, 0, scale);
}

}  // namespace

void launch_rows(const TileJob& job, const RowPlan& plan, Gpu& gpu) {
  with_float_dtype(job.options.input, [&]<DType kInput>() {
    launch<row_kernel<kInput>>(gpu, pdl_launch(plan.blocks, plan.threads), job, plan.threads_per_row);
  });
}

}  // namespace tilewright::fp8
