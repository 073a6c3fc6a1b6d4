// Where the backward pass keeps the gradients that several items add to.
#pragma once

#include "arch/atomics.cuh"
#include "kernels/attention/config.h"
#include "tile/mma.cuh"

namespace tilewright::attention {

// A gradient in float32, before its scale: [slab, B * H * S, 64], where slab i has the features from 64 * i on. Within
// a slab they lie in one of the two orders below.
struct GlobalAccumulator {
  float* data;
  int heads;
  int rows;
  int64_t slab_rows;  // B * H * S
  int64_t slab_stride;

  TW_HOST_DEVICE int64_t row_index(int entry, int row, int head) const {
    return (int64_t{entry} * heads + head) * rows + row;
  }
};

// For TMA, which sends rows as they lie in shared memory. There four neighbours must use different banks.
struct RowOrder {
  TW_DEVICE static float* row(const GlobalAccumulator& accumulator, int slab, int64_t row_index) {
    return accumulator.data + slab * accumulator.slab_stride + row_index * kSlabCols;
  }
  // Where a row keeps a run of 8 features.
  TW_DEVICE static int stored_run(int row, int run) { return run ^ (row & 3); }
};

// For warps that add from their registers. The rows of a band are interleaved so that an instruction fills whole
// cache lines: L2 adds parts of lines much more slowly.
struct LaneOrder {
  static constexpr int kPeers = FragmentLayout::kPeers, kBandRows = kSlabRowMultiple / kAddedAtOnce;

  TW_DEVICE static float* row(const GlobalAccumulator& accumulator, int slab, int64_t row_index) {
    const int within = row_index & (kBandRows - 1);
    return RowOrder::row(accumulator, slab, row_index - within) + within * kPeers * kAddedAtOnce;
  }
  // From there to a lane's own column of the slab.
  TW_DEVICE static constexpr int offset(int peer, int own_col) {
    return (own_col / kAddedAtOnce * kBandRows * kPeers + peer) * kAddedAtOnce + own_col % kAddedAtOnce;
  }
};

}  // namespace tilewright::attention
