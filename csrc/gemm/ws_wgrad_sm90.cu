// 16-bit weight gradients on the warp-specialised mainloop.
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <class Half>
struct WgradPolicy : WsWgrad {
  using T = Half;

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    store(work, accumulator, col, output, false);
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
