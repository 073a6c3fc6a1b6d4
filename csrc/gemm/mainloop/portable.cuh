// The portable mainloop: a persistent block multiplies one tile after another, k-tile by k-tile, in any shape and
// strides. A BlockMma holds a tile's accumulator, and has:
//   kTile, kThreads, kBlocksPerSm, kSharedBytes
//   Loader                made of a tile; next() returns each k-tile in shared memory, while has_next()
//   void add(stage)       multiplies one
//   void store()          the epilogue
#pragma once

#include "arch/arguments.cuh"
#include "gemm/tile_sources.cuh"

namespace tilewright::gemm {

template <class BlockMma, class Source>
__global__ void TW_LAUNCH_BOUNDS(BlockMma::kThreads, BlockMma::kBlocksPerSm)
    portable_kernel(const __grid_constant__ Source source) {
  held_in_memory(source).template for_each_tile<BlockMma::kTile>([](const auto& tile) {
    BlockMma mma{tile};
#pragma unroll 1
    for (typename BlockMma::Loader loader(tile); loader.has_next();) mma.add(loader.next());
    mma.store();
  });
}

template <class BlockMma, class Source>
void launch_portable(const Source& source, const Plan& plan, Gpu& gpu) {
  launch<portable_kernel<BlockMma, Source>>(gpu, {dim3(plan.blocks), BlockMma::kThreads, BlockMma::kSharedBytes},
                                            source);
}

}  // namespace tilewright::gemm
