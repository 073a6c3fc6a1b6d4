// What the delta rule's files call in each other.
#pragma once

#include "arch/conversions.cuh"
#include "kernels/common/launchers.cuh"
#include "kernels/delta/config.h"

namespace tilewright::delta {

// Four warps multiply. On AMD's chips with 32 lanes, four more only move data.
inline constexpr int kChunkWarps = 4, kChunkThreads = kForAmd ? 256 : 128;

struct ChunkJob {
  DeltaRule problem;
  TensorView q, k;          // as the scan reads them: at unit length, if that is asked for
  ChunkSummary* summaries;  // [B, chunks, value_heads]
  int chunks;
};

// Calls body<T, kDim>() with the element type and the padded size of a key.
template <class Body>
void with_chunk_instance(const DeltaRule& problem, Body&& body) {
  with_half_dtype(problem.v.dtype, [&]<DType kDType>() {
    with_constant<64, 128>(problem.key_dim <= 64 ? 64 : 128,
                           [&]<int kDim>() { body.template operator()<TypeOf<kDType>, kDim>(); });
  });
}

void launch_recurrent(const DeltaRule& problem, Gpu& gpu);
void launch_summaries(const ChunkJob& job, Gpu& gpu);
void launch_scan(const ChunkJob& job, Gpu& gpu);

}  // namespace tilewright::delta
