// The arithmetic that all kernels share, and with it their bits.
#pragma once

#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/butterflies.cuh"

namespace tilewright::hadamard {

struct Job {
  Transform problem;
  int warps;
  int slots;
  uint32_t pieces;
  int64_t row_step;
  float scale;
  float reciprocal_cols;
  bool overlaps_wait;
};

void launch_short(const Job& job, const LaunchShape& shape, Gpu& gpu);
void launch_narrow(const Job& job, const LaunchShape& shape, Gpu& gpu);

TW_DEVICE int lane_col() { return threadIdx.x % kLogicalWarpLanes * kLaneCols; }

// What the norm or the transform starts from.
template <Source kSource, DType kDType>
TW_DEVICE Chunk<kDType> combined(const Chunk<kDType>& x, const Chunk<kDType>& other) {
  if constexpr (!has_other(kSource)) return x;
  ChunkValues values = x.widened();
  const ChunkValues others = other.widened();
#pragma unroll
  for (int col = 0; col < kLaneCols; ++col) {
    values[col] = kSource == Source::kAddNorm       ? values[col] + others[col]
                  : kSource == Source::kSigmoidGate ? sigmoid_gated<kDType>(values[col], others[col])
                                                    : Swiglu().forward(values[col], others[col]);
  }
  return Chunk<kDType>::nearest(values);
}

template <DType kDType>
TW_DEVICE float own_squares(const Chunk<kDType>& chunk) {
  float sum = 0;
  for (const float value : chunk.widened().values) sum = math::multiply_add(value, value, sum);
  return sum;
}

// Squares are summed by runs of four chunks, and the runs in order, so the bits depend on the width alone.
template <DType kDType>
TW_DEVICE float sum_of_squares(const Chunk<kDType> (&run)[kMaxChunks]) {
  return sum_over_lanes<kLogicalWarpLanes>((own_squares(run[0]) + own_squares(run[1])) +
                                           (own_squares(run[2]) + own_squares(run[3])));
}

TW_DEVICE float reciprocal_rms(const Job& job, float total) {
  return math::reciprocal_root(math::multiply_add(total, job.reciprocal_cols, job.problem.eps));
}

// Rounding is symmetric, so the signs go into `factors`: the norm's weights, or else this.
template <Source kSource>
TW_DEVICE float factor_without_norm(const Job& job) {
  return kSource == Source::kPlain && job.problem.inverse ? 1 : job.scale;
}

// From the source to the result. The whole block calls it.
template <Source kSource, DType kDType, int kChunks>
TW_DEVICE void transform(Chunk<kDType> (&elements)[kChunks], const ChunkValues (&factors)[kChunks],
                         const float (&norm_factors)[kChunks], const Job& job, int warp) {
  ChunkValues chunks[kChunks];
  const auto scale = [&](auto factor) {
#pragma unroll
    for (int index = 0; index < kChunks * kLaneCols; ++index) {
      float& value = chunks[index / kLaneCols][index % kLaneCols];
      value = math::multiply(value, factor(index));
    }
  };
  const auto by_column = [&](int index) { return factors[index / kLaneCols][index % kLaneCols]; };
  const auto widen_all = [&] {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) chunks[chunk] = elements[chunk].widened();
  };
  const auto round_all = [&] {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) elements[chunk] = Chunk<kDType>::nearest(chunks[chunk]);
  };

  if constexpr (is_norm(kSource)) {
    widen_all();
    scale([&](int index) { return norm_factors[index / kLaneCols]; });
    scale(by_column);
    round_all();
  }
  if (job.problem.block == 1) return;
  const bool inverse = kSource == Source::kPlain && job.problem.inverse;
  widen_all();
  if (has_weight(kSource) || inverse) {
    scale([&](int) { return job.scale; });
  } else {
    scale(by_column);
  }
  butterflies(chunks, job.problem.block, warp);
  if (inverse) scale(by_column);
  round_all();
}

}  // namespace tilewright::hadamard
