// The butterflies of the transform. Distances always rise from 1, so every layout gives the same bits.
#pragma once

#include "kernels/hadamard/config.h"
#include "tile/reg_tile.cuh"

namespace tilewright::hadamard {

// A lane's part of a chunk, as it lies in memory and as it is computed with.
template <DType kDType>
using Chunk = RegTile<kDType, 1, kLaneCols>;
using ChunkValues = Vector<float, kLaneCols>;

TW_DEVICE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

// The side of a butterfly that lies `upper` or not, from both its inputs.
TW_DEVICE float one_side(float low, float high, bool upper) {
  return math::multiply_add(high, upper ? -1.f : 1.f, low);
}

TW_DEVICE void between_lanes(ChunkValues& chunk, int distance) {
#pragma unroll
  for (float& value : chunk.values) value = one_side(from_other_lane(value, distance), value, threadIdx.x & distance);
}

// Up to two distances at once, since each exchange costs barriers. Warps meet in the same lane.
TW_DEVICE void between_warps(ChunkValues& chunk, int warp, int distance, bool twice) {
  __shared__ Vector<float> shown[2][kMaxWarps * kLogicalWarpLanes];
  const int lowest = threadIdx.x - (warp & distance * (twice ? 3 : 1)) * kLogicalWarpLanes;
#pragma unroll
  for (int col = 0; col < kLaneCols; ++col) shown[col / 4][threadIdx.x][col % 4] = chunk[col];
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vector<float> inputs[4];
#pragma unroll
    for (int index = 0; index < 4; ++index)
      inputs[index] = shown[half][lowest + (twice ? index : index % 2) * distance * kLogicalWarpLanes];
#pragma unroll
    for (int col = 0; col < 4; ++col) {
      const auto pair = [&](int first) {
        return one_side(inputs[first][col], inputs[first + 1][col], warp & distance);
      };
      chunk[4 * half + col] = twice ? one_side(pair(0), pair(2), warp & 2 * distance) : pair(0);
    }
  }
  __syncthreads();
}

// `warp` counts from the first of its row. The whole block calls this, with a `block` of at least kMinBlock.
template <int kChunks>
TW_DEVICE void butterflies(ChunkValues (&chunks)[kChunks], int block, int warp) {
#pragma unroll
  for (int distance = 1; distance < kLaneCols; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) {
      ChunkValues& chunk = chunks[index / kLaneCols];
      if (!(index & distance)) butterfly(chunk[index % kLaneCols], chunk[index % kLaneCols | distance]);
    }
  }

  if (block < kChunkCols) {
#pragma unroll 1
    for (int distance = 1; distance * kLaneCols < block; distance *= 2) {
#pragma unroll
      for (ChunkValues& chunk : chunks) between_lanes(chunk, distance);
    }
    return;
  }
#pragma unroll
  for (ChunkValues& chunk : chunks) {
#pragma unroll
    for (int distance = 1; distance < kLogicalWarpLanes; distance *= 2) between_lanes(chunk, distance);
  }

#pragma unroll
  for (int distance = 1; distance < kChunks; distance *= 2) {
    if (distance * kChunkCols >= block) return;
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) {
      const int chunk = index / kLaneCols, col = index % kLaneCols;
      if (!(chunk & distance)) butterfly(chunks[chunk][col], chunks[chunk | distance][col]);
    }
  }

  // Long rows have no registers to spare for two distances.
#pragma unroll 1
  for (int distance = 1; distance * kChunks * kChunkCols < block; distance *= kChunks == 1 ? 4 : 2) {
#pragma unroll
    for (ChunkValues& chunk : chunks)
      between_warps(chunk, warp, distance, kChunks == 1 && 2 * distance * kChunkCols < block);
  }
}

}  // namespace tilewright::hadamard
