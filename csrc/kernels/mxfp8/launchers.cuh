// What dispatch.cu calls in the other files.
#pragma once

#include "kernels/common/launchers.cuh"
#include "kernels/mxfp8/config.h"

namespace tilewright::mxfp8 {

struct Job {
  Quantize problem;
  Extents covered;   // by the tiles
  TensorView plain;  // the outputs' data by how it is stored; there is at most one of each
  TensorView transposed;
  float* partial_sums;  // [layers * tiles down, cols]
  uint32_t prefetching_blocks;
};

template <Mode kMode>
void launch_quantize(const Job& job, const Plan& plan, Gpu& gpu);

}  // namespace tilewright::mxfp8
