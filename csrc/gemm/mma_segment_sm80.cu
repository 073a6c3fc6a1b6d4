#include "gemm/mma_sm80.cuh"

namespace tilewright::gemm {

void launch_mma_sm80(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const SegmentTiles<SegmentGemm> source{problem, plan.partition};
  if (problem.weights.is_transposed()) return launch_mma_tiles<false, true>(source, plan, gpu);
  launch_mma_tiles<false, false>(source, plan, gpu);
}

}  // namespace tilewright::gemm
