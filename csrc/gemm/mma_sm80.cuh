// The portable mainloop on mma.sync, fed by cp.async. kTransposedA and kTransposedB say which layout is fast: a GEMM of
// two row-major matrices is <false, false>.
#pragma once

#include "arch/mma_sm80.cuh"
#include "gemm/epilogue/staged_output.cuh"
#include "gemm/loader/cp_async_sm80.cuh"
#include "gemm/mainloop/portable.cuh"

namespace tilewright::gemm {

template <Math kMath, int kTileSize, bool kTransposedA, bool kTransposedB>
class TensorCoreMma {
 public:
  static constexpr int kTile = kTileSize;
  static constexpr int kWarpRows = kTile == 128 ? 64 : 32;  // by 32 columns
  static constexpr int kThreads = 32 * (kTile / kWarpRows) * (kTile / 32);
  static constexpr int kBlocksPerSm = mma_blocks_per_sm(kTile, kMath);
  static constexpr int kSharedBytes = mma_shared_bytes(kTile);

  using T = ElementOf<kMath>;
  using A = MmaOperand<T, kTile, kThreads, kTransposedA>;
  using B = MmaOperand<T, kTile, kThreads, !kTransposedB>;
  using Loader = CpAsyncLoader<A, B>;

  TW_DEVICE explicit TensorCoreMma(const Gemm& tile)
      : tile_(tile), has_output_(warp_row() < tile.out.rows && warp_col() < tile.out.cols) {}

  TW_DEVICE void add(uint32_t stage) {
    if (!has_output_) return;
    if constexpr (kMath == Math::kFloat32) {
      multiply_split(accumulator_, cross_, stage, warp_row(), warp_col());
    } else {
      multiply_k_tile(accumulator_, stage, warp_row(), warp_col());
    }
  }

  TW_DEVICE void store() const {
    __syncthreads();
    auto* staged = reinterpret_cast<float*>(Loader::shared());
    if (has_output_) stage_output(staged, accumulator_, cross_, warp_row(), warp_col());
    __syncthreads();
    Output::write(tile_, staged);
  }

 private:
  using Accumulator = float[kWarpRows / 16][4][4];
  using Fragments = uint32_t[2][4];
  using Output = StagedOutput<T, kTile, kThreads>;

  static TW_DEVICE int warp_row() { return threadIdx.x / 32 / (kTile / 32) * kWarpRows; }
  static TW_DEVICE int warp_col() { return threadIdx.x / 32 % (kTile / 32) * 32; }

  static TW_DEVICE void multiply_k_tile(Accumulator& accumulator, uint32_t stage, int warp_row, int warp_col) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Fragments b;
      B::template load_fragments<true>(b, stage + A::kStageBytes, warp_col, step);
#pragma unroll
      for (int block = 0; block < kWarpRows / 32; ++block) {
        Fragments a;
        A::template load_fragments<false>(a, stage, warp_row + 32 * block, step);
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          const int i = index / 4, j = index % 4;
          warp_mma<T>(accumulator[2 * block + i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
        }
      }
    }
  }

  template <Tf32Terms kSplit(uint32_t)>
  static TW_DEVICE void split(Fragments& high, Fragments& low) {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const Tf32Terms terms = kSplit(high[index / 4][index % 4]);
      high[index / 4][index % 4] = terms.high;
      low[index / 4][index % 4] = terms.low;
    }
  }

  // The high products of every 16 of K start from zero and join `accumulator` by a rounded addition. The cross
  // products are 2^-10 as large, so the tensor cores' truncation does them no harm.
  static TW_DEVICE void multiply_split(Accumulator& accumulator, Accumulator& cross, uint32_t stage, int warp_row,
                                       int warp_col) {
#pragma unroll
    for (int first_step = 0; first_step < 4; first_step += 2) {
      Fragments b[2], b_low[2];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        B::template load_fragments<true>(b[step], stage + A::kStageBytes, warp_col, first_step + step);
        split<split_rounded>(b[step], b_low[step]);
      }
#pragma unroll
      for (int block = 0; block < kWarpRows / 32; ++block) {
        float recent[8][4] = {};
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          Fragments a, a_low;
          A::template load_fragments<false>(a, stage, warp_row + 32 * block, first_step + step);
          split<split_truncated>(a, a_low);
#pragma unroll
          for (int term = 0; term < 3; ++term) {
#pragma unroll
            for (int index = 0; index < 8; ++index) {
              const int i = index / 4, j = index % 4;
              const uint32_t* pair = (term == 2 ? b_low : b)[step][j / 2] + j % 2 * 2;
              warp_mma<T>(term == 1 ? recent[index] : cross[2 * block + i][j], term == 0 ? a_low[i] : a[i], pair[0],
                          pair[1]);
            }
          }
        }
#pragma unroll
        for (int index = 0; index < 32; ++index) {
          accumulator[2 * block + index / 16][index / 4 % 4][index % 4] += recent[index / 4][index % 4];
        }
      }
    }
  }

  static TW_DEVICE void stage_output(float* staged, const Accumulator& accumulator, const Accumulator& cross,
                                     int warp_row, int warp_col) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int index = 0; index < kWarpRows; ++index) {
      const int i = index / 16, j = index / 4 % 4, part = index % 4;
      const int row = warp_row + A::row_of_a(16 * i + part / 2 * 8 + lane / 4 % 8);
      const int col = warp_col + 8 * j + lane % 4 * 2 + part % 2;
      staged[row * Output::kStride + col] = kMath == Math::kFloat32
                                                ? add_cross_terms(accumulator[i][j][part], cross[i][j][part])
                                                : accumulator[i][j][part];
    }
  }

  const Gemm& tile_;
  bool has_output_;
  Accumulator accumulator_ = {};
  Accumulator cross_ = {};
};

// Launches the plan's math and tile, of 64 or 128.
template <bool kTransposedA, bool kTransposedB, class Source>
void launch_mma_tiles(const Source& source, const Plan& plan, Gpu& gpu) {
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    with_constant<64, 128>(plan.tile_rows, [&]<int kTile>() {
      launch_portable<TensorCoreMma<kMath, kTile, kTransposedA, kTransposedB>>(source, plan, gpu);
    });
  });
}

}  // namespace tilewright::gemm
