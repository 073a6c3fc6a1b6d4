// The mat-vec that every GPU has: all of AMD's, and NVIDIA's in float32. A logical warp of 32 lanes walks along a few
// rows, a halfword of codes to a lane, and each value of x that it loads serves them all.
#include "kernels/ternary/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::ternary {
namespace {

constexpr int kLanes = 32, kThreads = kFmaWarps * kLanes;

template <DType kDType, int kTokens>
__global__ void __launch_bounds__(kThreads) fma_kernel(const Linear problem) {
  constexpr int kBytes = element_bytes(kDType);
  const Packed& packed = problem.packed;
  const int lane = threadIdx.x % kLanes, cols = packed.cols;
  const int first_row = (blockIdx.x * kFmaWarps + threadIdx.x / kLanes) * kFmaWarpRows;
  const int first_token = blockIdx.y * kFmaTokens, tokens = at_most(problem.tokens() - first_token, kTokens);
  // Rows and tokens past the end repeat the last, and are not stored.
  char* rows[kFmaWarpRows];
#pragma unroll
  for (int row = 0; row < kFmaWarpRows; ++row) {
    rows[row] = packed.row(at_most(packed.rows - 1, first_row + row));
    if (lane * 2 * kSectorBytes < packed.row_bytes()) prefetch_to_l2(rows[row] + lane * 2 * kSectorBytes);
  }
  pdl_launch_dependents();
  pdl_wait();

  float accumulator[kTokens][kFmaWarpRows] = {};
#pragma unroll 2
  for (int col = lane * kHalfwordCodes; col < cols; col += kLanes * kHalfwordCodes) {
    const uint32_t scale_offset = packed.scale_offset(col), codes_offset = packed.codes_offset(col);
    float scales[kFmaWarpRows];
    Vector<float, 8> levels[kFmaWarpRows];
#pragma unroll
    for (int row = 0; row < kFmaWarpRows; ++row) {
      scales[row] = load_element<DType::kFloat16>(rows[row] + scale_offset);
      const uint32_t codes = packed.codes_at(rows[row] + codes_offset);
#pragma unroll
      for (int index = 0; index < kHalfwordCodes; ++index) levels[row][index] = level_of(codes, index);
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      char* const first = problem.x.at(0, first_token + smaller(token, tokens - 1), 0) + col * kBytes;
      const Vector<float, 8> x =
          RegTile<kDType, 1, 8>::template load_run<true>(first, kBytes, kHalfwordCodes).widened();
#pragma unroll
      for (int row = 0; row < kFmaWarpRows; ++row) {
        float sum = 0;
#pragma unroll
        for (int index = 0; index < kHalfwordCodes; ++index)
          sum = math::multiply_add(levels[row][index], x[index], sum);
        accumulator[token][row] = math::multiply_add(sum, scales[row], accumulator[token][row]);
      }
    }
  }

  // Each lane stores one sum.
  static_assert(kTokens * kFmaWarpRows <= kLanes);
  float own = 0;
#pragma unroll
  for (int index = 0; index < kTokens * kFmaWarpRows; ++index) {
    const float sum = sum_over_lanes<kLanes>(accumulator[index / kFmaWarpRows][index % kFmaWarpRows]);
    own = index == lane ? sum : own;
  }
  const int token = lane / kFmaWarpRows, row = first_row + lane % kFmaWarpRows;
  if (token < tokens && row < packed.rows) {
    store_element<kDType>(problem.out_at(first_token + token, row, kBytes), own + problem.bias_of<kDType>(row));
  }
}

}  // namespace

void launch_fma(const Linear& problem, Gpu& gpu) {
  LaunchShape shape = pdl_launch(ceil_div(problem.packed.rows, kFmaRows), kThreads);
  shape.blocks.y = ceil_div(problem.tokens(), kFmaTokens);
  const auto launch_for = [&]<DType kDType>() {
    with_constant<1, kFmaTokens>(problem.tokens() == 1 ? 1 : kFmaTokens,
                                 [&]<int kTokens>() { launch<fma_kernel<kDType, kTokens>>(gpu, shape, problem); });
  };
#if TILEWRIGHT_HIP
  with_float_dtype(problem.x.dtype, launch_for);
#else
  with_constant<DType::kFloat32>(problem.x.dtype, launch_for);
#endif
}

}  // namespace tilewright::ternary
