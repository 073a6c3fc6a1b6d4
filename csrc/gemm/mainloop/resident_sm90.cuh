// A warpgroup's 64 rows times resident weights, stored from its registers.
#pragma once

#include "arch/tma_sm90.cuh"
#include "gemm/loader/resident_weights_sm90.cuh"
#include "gemm/loader/tf32_sm90.cuh"

namespace tilewright::gemm {

// For a producer, which runs the whole pipeline ahead: brings each new group's weights to L2 before the consumers ask
// for them.
struct WeightPrefetcher {
  int last_group = -1;

  // Each of `shares` blocks fetches one share.
  TW_DEVICE void prefetch(const TensorView& weights, int group, int share = 0, int shares = 1) {
    const TensorView lines = weights.is_transposed() ? weights.transposed() : weights;
    if (group == last_group || !lines.rows_join()) return;
    last_group = group;
    const int bytes = static_cast<int>(lines.rows * lines.cols) * lines.bytes() / shares / 16 * 16;
    prefetch_to_l2(weights[group].data + share * bytes, bytes);
  }
};

// The block's first kThreads threads share the weights.
template <Math kMath, int kCols, int kThreads>
class ResidentGemm {
 public:
  TW_DEVICE ResidentGemm(const void* weights, int k_tiles) : weights_{shared_address(weights)}, k_tiles_(k_tiles) {}

  TW_DEVICE void use_weights(int group, const TensorView& panel) {
    if (group == group_) return;
    group_ = group;
    sync_threads(1, kThreads);  // everyone is done with the last weights
    weights_.load(panel, k_tiles_, threadIdx.x);
    fence_for_async_readers();
    sync_threads(1, kThreads);
  }

  // acquire(k_tile) returns the address of the k-tile's lines, kThreads / 2 of them; release(k_tile) follows their last
  // use. `out` starts at the first of those rows. The bias, if any, is one aligned row.
  template <class Acquire, class Release>
  TW_DEVICE void run(int warp, const TensorView& bias, const TensorView& out, Acquire acquire, Release release) const {
    Accumulator accumulator = {};
    if constexpr (kMath == Math::kFloat32) {
      multiply_split(accumulator, warp, acquire, release);
    } else {
      multiply(accumulator, warp, acquire, release);
    }
    store(accumulator, warp, bias, out);
  }

 private:
  using T = ElementOf<kMath>;
  using Accumulator = float[kCols / 2];

  template <class Acquire, class Release>
  TW_DEVICE void multiply(Accumulator& accumulator, int warp, Acquire acquire, Release release) const {
    pin_registers<kCols / 2>(accumulator);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_; ++k_tile) {
      const SharedOperand<false> rows(acquire(k_tile) + warp / 4 * 64 * kTileKBytes);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma<T, kCols>(accumulator, rows, weights_.operand(k_tile), step, true);
      wgmma_commit();
      wgmma_wait<0>();
      release(k_tile);
    }
    pin_registers<kCols / 2>(accumulator);
  }

  // Each k-tile's high products start from zero and join `accumulator` by a rounded addition, 64 columns at a time to
  // save registers. The cross products are 2^-10 as large, so the tensor cores' truncation does them no harm.
  template <class Acquire, class Release>
  TW_DEVICE void multiply_split(Accumulator& accumulator, int warp, Acquire acquire, Release release) const {
    constexpr int kPart = kCols < 64 ? kCols : 64;
    Accumulator cross = {};
    pin_registers<kCols / 2>(cross);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_; ++k_tile) {
      Fragments high, low;
      load_k_major_fragments(high, acquire(k_tile) + 16 * warp * kTileKBytes);
      low_terms(low, high);
#pragma unroll
      for (int col = 0; col < kCols; col += kPart) {
        float recent[kPart / 2];
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          wgmma<T, kPart>(recent, high[step], weights_.operand(k_tile, col), step, step > 0);
          wgmma<T, kPart>(cross + col / 2, low[step], weights_.operand(k_tile, col), step, true);
          wgmma<T, kPart>(cross + col / 2, high[step], weights_.operand(k_tile, col, 1), step, true);
        }
        wgmma_commit();
        if (col == 0) release(k_tile);
        wgmma_wait<0>();
        pin_registers<kPart / 2>(recent);
#pragma unroll
        for (int index = 0; index < kPart / 2; ++index) accumulator[col / 2 + index] += recent[index];
      }
    }
    pin_registers<kCols / 2>(cross);
#pragma unroll
    for (int index = 0; index < kCols / 2; ++index)
      accumulator[index] = add_cross_terms(accumulator[index], cross[index]);
  }

  // See ResidentWeights::line_of for the order of the columns.
  static TW_DEVICE void store(Accumulator& accumulator, int warp, const TensorView& bias, const TensorView& out) {
    constexpr int kPerUnit = 16 / sizeof(T), kBlocks = kCols / (4 * kPerUnit);
    const auto sum_at = [&](int block, int half, int index) -> float& {
      return accumulator[2 * kPerUnit * block + index / 2 * 4 + 2 * half + index % 2];
    };
    const int row = 16 * warp + threadIdx.x % 32 / 4, first_col = threadIdx.x % 4 * kPerUnit;
    const int cols_left = static_cast<int>(out.cols) - first_col;
    if (bias.data) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (4 * kPerUnit * block >= cols_left) continue;
        const auto values = reinterpret_cast<const Vector<T>*>(bias.data)[4 * block + threadIdx.x % 4];
#pragma unroll
        for (int index = 0; index < 2 * kPerUnit; ++index) {
          sum_at(block, index % 2, index / 2) += static_cast<float>(values.values[index / 2]);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* const line = reinterpret_cast<uint4*>(&element<T>(out, row + 8 * half, 0)) + threadIdx.x % 4;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const auto word = [&](int index) {
          if constexpr (sizeof(T) == 4) {
            return __float_as_uint(sum_at(block, half, index));
          } else {
            return narrow_pair<kDTypeOf<T>>(sum_at(block, half, 2 * index), sum_at(block, half, 2 * index + 1));
          }
        };
        if (row + 8 * half < out.rows && 4 * kPerUnit * block < cols_left) {
          line[4 * block] = {word(0), word(1), word(2), word(3)};
        }
      }
    }
  }

  ResidentWeights<kMath, kCols, kThreads> weights_;
  int k_tiles_;
  int group_ = -1;
};

}  // namespace tilewright::gemm
