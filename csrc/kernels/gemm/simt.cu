// float64 products on the ordinary arithmetic units, one output element per thread and row step.
#include "kernels/gemm/tile_sources.cuh"

namespace tilewright::gemm {
namespace {

struct SimtMultiplier {
  static constexpr int kTile = kSimtTile;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedBytes = 0;
  static constexpr int kRowStep = kThreads / kTile;

  static TW_DEVICE void multiply(const Product& tile) {
    __shared__ double a[kTile][kTile], b[kTile][kTile];
    const int col = threadIdx.x % kTile, first_row = threadIdx.x / kTile;
    double sums[kTile / kRowStep] = {};
    for (int64_t depth = 0; depth < tile.a.cols; depth += kTile) {
      __syncthreads();
      for (int row = first_row; row < kTile; row += kRowStep) {
        a[row][col] = row < tile.a.rows && depth + col < tile.a.cols ? element<double>(tile.a, row, depth + col) : 0;
        b[row][col] = depth + row < tile.b.rows && col < tile.b.cols ? element<double>(tile.b, depth + row, col) : 0;
      }
      __syncthreads();
#pragma unroll 4
      for (int inner = 0; inner < kTile; ++inner) {
#pragma unroll
        for (int step = 0; step < kTile / kRowStep; ++step) {
          sums[step] += a[first_row + step * kRowStep][inner] * b[inner][col];
        }
      }
    }
    if (col >= tile.out.cols) return;
    const double bias = tile.bias.data ? element<double>(tile.bias, 0, col) : 0;
#pragma unroll
    for (int step = 0; step < kTile / kRowStep; ++step) {
      const int row = first_row + step * kRowStep;
      if (row < tile.out.rows) element<double>(tile.out, row, col) = sums[step] + bias;
    }
  }
};

}  // namespace

void launch_simt(const SegmentProduct& problem, const Plan& plan, Gpu& gpu) {
  launch_tiles<SimtMultiplier>(ProductTiles{problem, plan.partition}, plan, gpu);
}

void launch_simt(const SegmentOuter& problem, const SumTarget& target, const Plan& plan, Gpu& gpu) {
  launch_tiles<SimtMultiplier>(OuterTiles{problem.left, problem.right, target}, plan, gpu);
}

void launch_simt(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  launch_tiles<SimtMultiplier>(GroupedTiles{table}, grouped.plan, gpu);
}

}  // namespace tilewright::gemm
