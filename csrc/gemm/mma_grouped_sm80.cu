#include "gemm/mma_sm80.cuh"

namespace tilewright::gemm {

void launch_mma_sm80(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  const GroupedTiles source{table};
  if (grouped.a_transposed) return launch_mma_tiles<true, false>(source, grouped, gpu);
  if (grouped.b_transposed) return launch_mma_tiles<false, true>(source, grouped, gpu);
  launch_mma_tiles<false, false>(source, grouped, gpu);
}

}  // namespace tilewright::gemm
