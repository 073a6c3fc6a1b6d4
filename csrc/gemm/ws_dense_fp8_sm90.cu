// FP8 GEMMs whose scales do not change along K, on the warp-specialised mainloop. The epilogue applies them.
#include "gemm/mainloop/fp8_sm90.cuh"
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

struct DenseGemm : WsSegmentGemm {
  Fp8Gemm problem;

  TW_DEVICE static bool begin() { return true; }
  TW_DEVICE TmaCorner col_corner(const Work&, int col, int k) const { return {k, col, 0}; }
};

struct FastPolicy : DenseGemm {
  using T = uint8_t;
  static constexpr int kRowStep = fp8_row_step(false);
  static constexpr bool kColsTransposed = false;
  static constexpr bool kLongEpilogue = true;

  TensorMap out_map;

  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { tiles.schedule(scheduler, kRowStep); }

  TW_DEVICE void finish(const Work& work, WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    const TensorView& out = problem.out;
    float scales[2], biases[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(col + output.col_of(half), static_cast<int>(out.cols) - 1);
      scales[half] = element<float>(problem.weight_scales, own, 0);
      biases[half] = problem.bias.data ? weight_at<float>(problem.bias, 0, own) : 0;
    }
    if (problem.input_scales.row_stride == 0) {
      for (float& scale : scales) scale *= element<float>(problem.input_scales, 0, 0);
    } else {
      scale_rows(work, accumulator);
    }
    const auto convert = [&](float sum, int half) { return fmaf(sum, scales[half], biases[half]); };
    const auto store_as = [&]<class Half>(Half) {
      WsOutput<Half> typed{output.tma_tiles, output.warp, output.next};
      typed.store(accumulator, work.rows, out_map, convert, [&](int row) { return row_corner(work, row, col); });
      output.next = typed.next;
    };
    if (out.dtype == DType::kFloat32)
      return output.store_floats(accumulator, work.rows, out, work.first_row, col, convert);
    out.dtype == DType::kFloat16 ? store_as(Float16{}) : store_as(BFloat16{});
  }

  TW_DEVICE void scale_rows(const Work& work, WsAccumulator& accumulator) const {
    const int own_row = threadIdx.x % 4 * 2, rows_left = work.rows - own_row;
    const float* const scales = &element<float>(problem.input_scales, work.first_row + own_row, 0);
#pragma unroll
    for (int index = 0; index < kWsRows / 4; ++index) {
      const int row = index / 2 * 8 + index % 2;
      const float scale = row < rows_left ? scales[row] : 0;
      accumulator[row / 8 * 4 + index % 2] *= scale;
      accumulator[row / 8 * 4 + index % 2 + 2] *= scale;
    }
  }
};

// The tensor cores truncate each product to 14 bits of the sum so far. This one sums only a k-tile there.
template <class Input>
struct PrecisePolicy : DenseGemm, Fp8Mainloop<Scaled::kNothing, Input> {
  using Mainloop = Fp8Mainloop<Scaled::kNothing, Input>;
  static constexpr int kConsumerRegisters = kFp8ConsumerRegisters;

  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { tiles.schedule(scheduler, fp8_row_step(true)); }

  TW_DEVICE void finish(const Work& work, WsAccumulator& accumulator, int col, WsOutput<uint8_t>& output) const {
    const TensorView &out = problem.out, &of_cols = problem.weight_scales;
    Mainloop::store(work, accumulator, col, out, output, [&]<class Out>(Out, auto& strip, int row, int first_col) {
      float factors[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        factors[half] =
            element<float>(problem.input_scales,
                           smaller<int>(row + threadIdx.x % 32 / 4 + 8 * half, static_cast<int>(out.rows) - 1), 0);
        if (of_cols.row_stride == 0) factors[half] *= element<float>(of_cols, 0, 0);
      }
#pragma unroll
      for (int index = 0; index < kWsCols / 2; ++index) strip[index] *= factors[index / 2 % 2];
      if (of_cols.row_stride == 0) return;
      const int own_col = first_col + threadIdx.x % 4 * 2, cols_left = static_cast<int>(out.cols) - own_col;
      const float* const scales = &element<float>(of_cols, own_col, 0);
#pragma unroll
      for (int index = 0; index < kWsCols / 2; ++index)
        strip[index] *= index / 4 * 8 < cols_left ? scales[index / 4 * 8 + index % 2] : 0;
    });
  }
};

}  // namespace

void run_on_gpu(const Fp8Gemm& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  const TensorView& out = problem.out;
  // Both warpgroups of the precise form have work in a tile, however narrow.
  WsShape shape = WsShape::of_gemm(plan, out.rows, problem.precise ? round_up(out.cols, kWsCols) : out.cols, 1, gpu);
  shape.waits_late = !shape.counter;
  if (plan.tile_rows <= kWsRows / 2)  // small tiles need more stages to hide as much latency
    shape.stage_tma_tiles = shape.col_tma_tiles + 2, shape.stages = WsStorage::kMaxStages;
  const DenseGemm gemm{{Offsets::one_group(out.rows), problem.inputs, problem.weights, out.cols, plan}, problem};
  if (!problem.precise) return launch_ws(FastPolicy{gemm, TensorMap::ragged(out, kTmaTile)}, shape, plan, gpu);
  if (problem.inputs.dtype == DType::kE5M2) return launch_ws(PrecisePolicy<E5M2Code>{gemm}, shape, plan, gpu);
  launch_ws(PrecisePolicy<uint8_t>{gemm}, shape, plan, gpu);
}

}  // namespace tilewright::gemm
