// The gradient of the activated rows on the warp-specialised mainloop. The epilogue takes it through the gate without
// storing it.
#include "kernels/moe/gated_sm90.cuh"

namespace tilewright::moe {
namespace {

static_assert(kDotCols == kTmaTile);

template <class Half, bool kInterleaved>
struct GradientPolicy : GatedEpilogue {
  using T = Half;
  using R = RunOf<T>;
  using Float = RegTile<DType::kFloat32, 1, 1>;
  static constexpr bool kColsTransposed = !kInterleaved;
  static constexpr int kLinesAtOnce = kWarpgroupThreads / 8, kOwnLines = kTmaTile / kLinesAtOnce;

  TensorMap first_map;
  GateBackward gate;
  float limit;

  TW_DEVICE static bool begin() { return true; }

  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const {
    return kInterleaved ? TmaCorner{k, col, work.group} : TmaCorner{col, k, work.group};
  }

  TW_DEVICE void prefetch(const Work& work, int first_col) const {
    const int inner = gate.weighted.cols;
    for (int row = 0; row < work.rows; row += kTmaTile) {
      for (int col = first_col; col < min(first_col + gemm::kWsCols, inner); col += kTmaTile) {
        first_map.prefetch(row_corner(work, row, col << kInterleaved));
        first_map.prefetch(row_corner(work, row, kInterleaved ? 2 * col + kTmaTile : inner + col));
      }
    }
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    const int first_line = threadIdx.x % kWarpgroupThreads / 8, unit = threadIdx.x % 8,
              own_rows = col + 8 * unit < gate.weighted.cols ? work.rows : 0;
    const int own_col = own_rows ? col + 8 * unit : col;  // every thread loads, which spares the loop its branches
    const NearbyRows first(gate.first, work.first_row, own_col << kInterleaved, 2),
        grad_first(gate.grad_first, work.first_row, own_col << kInterleaved, 2),
        weighted(gate.weighted, work.first_row, own_col, 2);
    const NearbyRows row_weights(gate.row_weights, work.first_row, 0, 4),
        dots(gate.dots, work.first_row, col / kDotCols, 4);
    GateInputs<R> pairs[kOwnLines];
    float weights[kOwnLines];
    // Each line's registers are filled for the next TMA tile as soon as they are free.
    const auto load = [&](int index, int row) {
      pairs[index] = GateInputs<R>::load(first, kInterleaved, min(row, work.rows - 1));
      weights[index] = Float::at(row_weights, min(row, work.rows - 1), 0).value(0, 0);
    };
#pragma unroll
    for (int index = 0; index < kOwnLines; ++index) load(index, first_line + index * kLinesAtOnce);

    const auto unchanged = [](float sum, int) { return sum; };
    for_each_staged_tma_tile(accumulator, work.rows, output, unchanged, [&](int first_row, int tma_tile) {
      output.sync_warpgroup();
      with_quickest_unit(gate.gating, limit, [&](auto gated_unit) {
#pragma unroll
        for (int index = 0; index < kOwnLines; ++index) {
          const int line = first_line + index * kLinesAtOnce, row = first_row + line;
          const auto grad = staged_run<R>(output.tma_tiles[output.warp / 4][tma_tile], line, unit);
          const auto gradients = pairs[index].gradients(gated_unit, grad, weights[index]);
          load(index, row + kTmaTile);
          if (row < own_rows) gradients.store(grad_first, weighted, kInterleaved, row);
          const float dot = sum_over_lanes<8>(own_rows ? gradients.dot : 0);
          if (unit == 0 && row < own_rows) Float::at(dots, row, 0) = {to_bits(dot)};
        }
      });
    });
  }
};

}  // namespace

void run_on_gpu(const GatedGradient& problem, Gpu& gpu) {
  const GateBackward& gate = problem.gate;
  launch_gated<GradientPolicy>(problem, gpu, TensorMap::ragged(gate.first, kTmaTile), gate,
                               static_cast<float>(gate.gating.limit));
}

}  // namespace tilewright::moe
