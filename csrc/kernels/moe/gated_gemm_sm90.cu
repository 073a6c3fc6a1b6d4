// The first GEMM of a layer on the warp-specialised mainloop, with the gate as its epilogue. One warpgroup forms 64
// gates and the other their up projections, or each 32 interleaved pairs, and they meet in shared memory.
#include "kernels/moe/gated_sm90.cuh"

namespace tilewright::moe {
namespace {

template <class Half, bool kInterleaved>
struct GatedPolicy : GatedEpilogue {
  using T = Half;
  static constexpr bool kColsTransposed = kInterleaved;

  TensorView bias;
  Gate gate;
  float limit;

  TW_DEVICE bool begin() const { return !gate.first.data || gemm::begin_gemm(tiles.ptr, gate.first); }

  // From the first of a TMA tile's paired columns to the first of its gates, and to its place among gate_up's rows.
  TW_DEVICE static int gate_col(int col) { return col / (2 * kTmaTile) * kTmaTile; }
  TW_DEVICE int weight_row(int col) const {
    return kInterleaved ? col : gate_col(col) + (col & kTmaTile ? gate.activated.cols : 0);
  }

  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const {
    return kInterleaved ? TmaCorner{col, k, work.group} : TmaCorner{k, weight_row(col), work.group};
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    using R = RunOf<T>;
    constexpr int kThreads = 2 * kWarpgroupThreads, kBothWarpgroups = 3;
    float biases[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (bias.data && weight_row(col) + output.col_of(half) < bias.cols)
        biases[half] = static_cast<float>(element<T>(bias, work.group, weight_row(col) + output.col_of(half)));
    }
    const int first_line = threadIdx.x / 8, unit = threadIdx.x % 8, own_col = gate_col(col) + 8 * unit;
    const int own_rows = own_col < gate.activated.cols ? work.rows : 0;
    const int kept_rows = gate.first.data ? own_rows : 0;
    const NearbyRows first(gate.first, work.first_row, own_col << kInterleaved, 2),
        activated(gate.activated, work.first_row, own_col, 2);
    const auto add_bias = [&](float sum, int half) { return sum + biases[half]; };
    // Two buffers alternate, so the next barrier also tells that this one has been read.
    for_each_staged_tma_tile(accumulator, work.rows, output, add_bias, [&](int first_row, int tma_tile) {
      sync_threads(kBothWarpgroups, kThreads);
      with_quickest_unit(gate.gating, limit, [&](auto gated_unit) {
#pragma unroll
        for (int step = 0; step < kTmaTile; step += kThreads / 8) {
          const int line = first_line + step, row = first_row + line;
          const auto staged = [&](int at) { return staged_run<R>(output.tma_tiles[at / 8][tma_tile], line, at % 8); };
          const auto pair = kInterleaved ? GateInputs<R>::unzipped(staged(2 * unit), staged(2 * unit + 1))
                                         : GateInputs<R>{staged(unit), staged(8 + unit)};
          if (row < kept_rows) pair.store(first, kInterleaved, row);
          const auto values = pair.activated(gated_unit);
          if (row < own_rows) R::at(activated, row, 0) = values;
        }
      });
    });
  }
};

}  // namespace

void run_on_gpu(const GatedGemm& problem, Gpu& gpu) {
  launch_gated<GatedPolicy>(problem, gpu, problem.bias, problem.gate, static_cast<float>(problem.gate.gating.limit));
}

}  // namespace tilewright::moe
