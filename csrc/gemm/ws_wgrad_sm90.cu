// 16-bit weight gradients on the warp-specialised mainloop.
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <class Half>
struct WgradPolicy : WsWgrad {
  using T = Half;

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    if (work.slot < 0) {
      output.store(
          accumulator, work.rows, out_map, [](float sum, int) { return sum; },
          [&](int row) { return TmaCorner{col, work.first_row + row, work.group}; });
      return;
    }
    const TensorView partial = target.partials[work.slot];
    const int stride = static_cast<int>(partial.cols), cols_left = stride - col - output.col_of(0);
    float* line = &element<float>(partial, work.first_row + threadIdx.x % 4 * 2, col + output.col_of(0));
#pragma unroll
    for (int row = 0; row < kWsRows; row += 8, line += 8 * stride) {
      if (row >= work.rows) break;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (index / 2 * 8 < cols_left) line[index % 2 * stride + index / 2 * 8] = accumulator[row / 2 + index];
      }
    }
  }
};

}  // namespace

void launch_ws_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const WsShape shape = WsShape::make(plan, problem.left.cols, problem.right.cols, split_k_counter(target, plan, gpu));
  with_constant<Math::kBFloat16, Math::kFloat16>(plan.math, [&]<Math kMath>() {
    launch_ws(WgradPolicy<ElementOf<kMath>>{{problem.left, problem.right, target, plan}}, shape, plan, gpu);
  });
}

}  // namespace tilewright::gemm
