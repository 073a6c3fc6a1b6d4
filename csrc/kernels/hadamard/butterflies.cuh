// The butterflies of the transform. Distances always rise from 1, so every layout gives the same bits.
#pragma once

#include "device/eight_values.cuh"
#include "kernels/hadamard/config.h"

namespace tilewright::hadamard {

TW_DEVICE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

// `team` counts from the first of its row. The whole block calls this, with a `block` of at least kMinBlock.
template <int kChunks>
TW_DEVICE void butterflies(EightValues (&chunks)[kChunks], int block, int team) {
#pragma unroll
  for (int distance = 1; distance < kLaneCols; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) {
      EightValues& chunk = chunks[index / kLaneCols];
      if (!(index & distance)) butterfly(chunk[index % kLaneCols], chunk[index % kLaneCols | distance]);
    }
  }

#pragma unroll
  for (int distance = 1; distance < kTeamLanes; distance *= 2) {
    if (distance * kLaneCols >= larger(block, kMinBlock)) return;
    const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) {
      float& value = chunks[index / kLaneCols][index % kLaneCols];
      value = math::multiply_add(value, sign, from_other_lane(value, distance));
    }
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

  __shared__ float shown[kLaneCols][kMaxTeams * kTeamLanes];
  for (int distance = 1; distance * kChunks * kChunkCols < block; distance *= 2) {
    const float sign = team & distance ? -1 : 1;
    const int partner = threadIdx.x + (team & distance ? -distance : distance) * kTeamLanes;
#pragma unroll
    for (EightValues& chunk : chunks) {
#pragma unroll
      for (int col = 0; col < kLaneCols; ++col) shown[col][threadIdx.x] = chunk[col];
      __syncthreads();
#pragma unroll
      for (int col = 0; col < kLaneCols; ++col) chunk[col] = math::multiply_add(chunk[col], sign, shown[col][partner]);
      __syncthreads();
    }
  }
}

}  // namespace tilewright::hadamard
