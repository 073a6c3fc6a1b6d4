// FP8 GEMMs and weight gradients on their warp-specialised mainloop.
#include "gemm/mainloop/fp8_sm90.cuh"

#include "gemm/epilogue/bias_sm90.cuh"
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

struct Fp8Policy : WsSegmentGemm, Fp8Mainloop<Scaled::kRows> {
  static constexpr Copied kCopied = Copied::kExtras;
  static constexpr int kConsumerRegisters = kFp8ConsumerRegisters;

  TensorView input_scales;
  TensorView weight_scales;  // [G, ceil(N / 128), ceil(K / 128)]
  TensorView bias;
  TensorView out;

  TW_DEVICE static bool copies() { return true; }
  TW_DEVICE bool begin() const { return begin_gemm(tiles.ptr, out); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { tiles.schedule(scheduler, 2 * kTmaTile); }
  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const { return {k, col, work.group}; }

  template <class Fill>
  TW_DEVICE void copy(const Work& work, int col, Fill&& fill) const {
    copy_scales(work, input_scales.slice_rows(work.first_row, work.rows),
                weight_scales[work.group].slice_rows(col / kScaleBlock, col < out.cols), fill);
  }

  TW_DEVICE void finish(const Work& work, WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    store(work, accumulator, col, out, output, [&]<class Out>(Out, Strip& strip, int, int first_col) {
      add_bias<Out, kWsCols>(strip, bias, work.group, first_col);
    });
  }
};

// The tile's rows are the result's, and its K is a group's blocks.
struct Fp8WgradPolicy : WsDefaults, Fp8Mainloop<Scaled::kRowsAndCols> {
  static constexpr Copied kCopied = Copied::kExtras;
  static constexpr int kConsumerRegisters = kFp8ConsumerRegisters;

  TensorMap col_map;
  TensorMap row_map;
  TensorView left_scales;
  TensorView right_scales;
  SplitKTarget target;
  int cluster_cols;

  TW_DEVICE static bool copies() { return true; }
  TW_DEVICE bool begin() const { return begin_split_k(target); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const {
    schedule_split_k(scheduler, target, kWsRows, cluster_cols);
  }

  TW_DEVICE static int first_block(const Work& work) { return Fp8Columns::first_block(work.first_k, work.group); }
  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const {
    return {first_block(work) * kScaleBlock + k, col, 0};
  }
  TW_DEVICE TmaCorner row_corner(const Work& work, int row, int k) const {
    return col_corner(work, work.first_row + row, k);
  }

  template <class Fill>
  TW_DEVICE void copy(const Work& work, int col, Fill&& fill) const {
    const auto own = [&](const TensorView& scales, int first, int count) {
      return scales.slice_rows(first, count).slice_cols(first_block(work), 1);
    };
    copy_scales(work, own(left_scales, work.first_row, work.rows), own(right_scales, col, target.out.cols - col), fill);
  }

  TW_DEVICE void finish(const Work& work, WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    store(work, accumulator, col, target.out[work.group], output, [](auto, Strip&, int, int) {});
  }
};

}  // namespace

// Both warpgroups have work in a tile, however narrow, so each shape has whole tiles of columns.

void launch_ws_sm90(const Fp8SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const TensorView& out = problem.out;
  const Fp8Policy policy{{problem.ptr, problem.inputs, problem.weights.transposed(), out.cols, plan},
                         {},
                         problem.input_scales,
                         problem.weight_scales.transposed(),
                         problem.bias,
                         out};
  const int64_t cols = round_up(out.cols, kWsCols);
  launch_ws(policy, WsShape::of_gemm(plan, out.rows, cols, problem.ptr.groups(), gpu), plan, gpu);
}

void launch_ws_sm90(const Fp8SegmentWgrad& problem, const Plan& plan, Gpu& gpu) {
  const TensorView& out = problem.out;
  const SplitKTarget target{problem.ptr, plan.partition, problem.rows, out, {}, nullptr};
  const Fp8WgradPolicy policy{{},
                              {},
                              TensorMap::of_stack(problem.right.codes, kTmaTile),
                              TensorMap::of_stack(problem.left.codes, kTmaTile),
                              problem.left.scales,
                              problem.right.scales,
                              target,
                              plan.cluster * kWsCols};
  const int64_t cols = round_up(out.cols, kWsCols);
  launch_ws(policy, WsShape::make(plan, out.rows, cols, split_k_counter(target, plan, gpu)), plan, gpu);
}

}  // namespace tilewright::gemm
