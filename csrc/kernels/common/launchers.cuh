// How the memory-bound families launch their kernels.
#pragma once

#include "kernels/common/casts.h"
#include "runtime/launch.cuh"

namespace tilewright {

// For a kernel that waits for the one before it, and so may be launched while that still runs.
inline LaunchShape pdl_launch(int64_t blocks, int threads) {
  check_tile_count(blocks);
  return {.blocks = dim3(blocks), .threads = threads, .pdl = true};
}

// How many of the first blocks should fetch their tile while the kernel before still runs.
inline uint32_t prefetching_blocks(const Gpu& gpu, int tile_bytes, int resident_blocks) {
  constexpr int kBytesPerSm = 64 << 10;  // L2 must hold this beside what that kernel still uses
  if (!gpu.info.hopper_kernels) return 0;
  return gpu.info.sm_count * smaller(resident_blocks, kBytesPerSm / tile_bytes);
}

// sums[col] = the sum of partial_sums[:parts, col], in a fixed order.
void add_partial_sums(const float* partial_sums, int64_t parts, const TensorView& sums, Gpu& gpu);

}  // namespace tilewright
