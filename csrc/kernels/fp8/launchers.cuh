// What dispatch.cu calls in the other files.
#pragma once

#include "kernels/fp8/config.h"
#include "runtime/launch.cuh"

namespace tilewright::fp8 {

// Every kernel of this family waits for the one before it, and so may be launched while that still runs.
inline LaunchShape early_launch(const Gpu& gpu, int64_t blocks, int threads) {
  check_tile_count(blocks);
  return {.blocks = dim3(blocks), .threads = threads, .starts_early = gpu.info.hopper_kernels};
}

// The kernel of kBuiltIns.specs[index], whose input is `kInput`.
template <Element kInput>
const void* built_in_kernel(int index);

void launch_rows(const TileJob& job, const RowPlan& plan, Gpu& gpu);

// sums[col] = the sum of partial_sums[:parts, col], in a fixed order.
void add_partial_sums(const float* partial_sums, int64_t parts, int64_t cols, Element element, char* sums, Gpu& gpu);

}  // namespace tilewright::fp8
