#include "gemm/mma_sm80.cuh"

namespace tilewright::gemm {

void launch_mma_sm80(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const WgradTiles source{problem.left, problem.right, target};
  if (plan.tile_rows > 32) return launch_mma_tiles<true, false>(source, plan, gpu);
  with_constant<Math::kTf32, Math::kFloat32>(
      plan.math, [&]<Math kMath>() { launch_portable<TensorCoreMma<kMath, 32, true, false>>(source, plan, gpu); });
}

}  // namespace tilewright::gemm
