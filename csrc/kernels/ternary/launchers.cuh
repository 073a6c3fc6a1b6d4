// What dispatch.cu calls in the other files.
#pragma once

#include "kernels/common/launchers.cuh"
#include "kernels/ternary/config.h"

namespace tilewright::ternary {

// In the call's workspace. Each row starts on a multiple of 16 bytes, and goes on with zeros to padded_row_bytes.
Packed padded_copy(const Packed& packed, Gpu& gpu);

void launch_fma(const Linear& problem, Gpu& gpu);
void launch_mma_sm80(const Linear& problem, const MatVecPlan& plan, Gpu& gpu);
void launch_mma_sm90(const Linear& problem, const MatVecPlan& plan, Gpu& gpu);
void launch_wgmma_sm90(const Linear& problem, const GemmPlan& plan, Gpu& gpu);

}  // namespace tilewright::ternary
