// A warpgroup's 64 rows times resident weights, stored from its registers.
#pragma once

#include "arch/tma_sm90.cuh"
#include "gemm/loader/resident_weights_sm90.cuh"
#include "gemm/loader/tf32_sm90.cuh"

namespace tilewright::gemm {

// For a producer, which runs a ring ahead: brings each new group's weights to L2 before the consumers ask for them.
struct WeightPrefetcher {
  int last_group = -1;

  // Each of `shares` blocks fetches one share.
  TW_DEVICE void prefetch(const MatrixStack& weights, int group, int share = 0, int shares = 1) {
    const Matrix lines = weights.first.is_transposed() ? weights.first.transposed() : weights.first;
    if (group == last_group || lines.row_stride != lines.cols) return;
    last_group = group;
    const int bytes = static_cast<int>(lines.rows * lines.cols) * element_bytes(lines.dtype) / shares / 16 * 16;
    prefetch_to_l2(weights[group].data + share * bytes, bytes);
  }
};

// The block's first kThreads threads share the weights.
template <Math kMath, int kCols, int kThreads>
class ResidentProduct {
 public:
  TW_DEVICE ResidentProduct(const void* weights, int chunks) : weights_{shared_address(weights)}, chunks_(chunks) {}

  TW_DEVICE void use_weights(int group, const Matrix& panel) {
    if (group == group_) return;
    group_ = group;
    sync_threads(1, kThreads);  // everyone is done with the last weights
    weights_.load(panel, chunks_, threadIdx.x);
    fence_for_async_readers();
    sync_threads(1, kThreads);
  }

  // acquire(chunk) returns the address of the chunk's lines, kThreads / 2 of them; release(chunk) follows their last
  // use. `out` starts at the first of those rows. The bias, if any, is one aligned row.
  template <class Acquire, class Release>
  TW_DEVICE void run(int warp, const Matrix& bias, const Matrix& out, Acquire acquire, Release release) const {
    Sums sums = {};
    if constexpr (kMath == Math::kFloat32) {
      multiply_split(sums, warp, acquire, release);
    } else {
      multiply(sums, warp, acquire, release);
    }
    store(sums, warp, bias, out);
  }

 private:
  using T = ElementOf<kMath>;
  using Sums = float[kCols / 2];

  template <class Acquire, class Release>
  TW_DEVICE void multiply(Sums& sums, int warp, Acquire acquire, Release release) const {
    pin_registers<kCols / 2>(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      const SharedOperand<false> rows(acquire(chunk) + warp / 4 * 64 * kChunkBytes);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma<T, kCols>(sums, rows, weights_.operand(chunk), step, true);
      wgmma_commit();
      wgmma_wait<0>();
      release(chunk);
    }
    pin_registers<kCols / 2>(sums);
  }

  // Each chunk's high products start from zero and join `sums` by a rounded addition, 64 columns at a time to save
  // registers. The cross products are 2^-10 as large, so the tensor cores' truncation does them no harm.
  template <class Acquire, class Release>
  TW_DEVICE void multiply_split(Sums& sums, int warp, Acquire acquire, Release release) const {
    constexpr int kPart = kCols < 64 ? kCols : 64;
    Sums cross = {};
    pin_registers<kCols / 2>(cross);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      Tf32Fragments high, low;
      load_fragments_along(high, acquire(chunk) + 16 * warp * kChunkBytes);
      low_terms(low, high);
#pragma unroll
      for (int col = 0; col < kCols; col += kPart) {
        float recent[kPart / 2];
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          wgmma<T, kPart>(recent, high[step], weights_.operand(chunk, col), step, step > 0);
          wgmma<T, kPart>(cross + col / 2, low[step], weights_.operand(chunk, col), step, true);
          wgmma<T, kPart>(cross + col / 2, high[step], weights_.operand(chunk, col, 1), step, true);
        }
        wgmma_commit();
        if (col == 0) release(chunk);
        wgmma_wait<0>();
        pin_registers<kPart / 2>(recent);
#pragma unroll
        for (int index = 0; index < kPart / 2; ++index) sums[col / 2 + index] += recent[index];
      }
    }
    pin_registers<kCols / 2>(cross);
#pragma unroll
    for (int index = 0; index < kCols / 2; ++index) sums[index] = add_cross_terms(sums[index], cross[index]);
  }

  // See ResidentWeights::line_of for the order of the columns.
  static TW_DEVICE void store(Sums& sums, int warp, const Matrix& bias, const Matrix& out) {
    constexpr int kPerUnit = 16 / sizeof(T), kBlocks = kCols / (4 * kPerUnit);
    const auto sum_at = [&](int block, int half, int index) -> float& {
      return sums[2 * kPerUnit * block + index / 2 * 4 + 2 * half + index % 2];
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
            return narrow_pair<kElementOf<T>>(sum_at(block, half, 2 * index), sum_at(block, half, 2 * index + 1));
          }
        };
        if (row + 8 * half < out.rows && 4 * kPerUnit * block < cols_left) {
          line[4 * block] = {word(0), word(1), word(2), word(3)};
        }
      }
    }
  }

  ResidentWeights<kMath, kCols, kThreads> weights_;
  int chunks_;
  int group_ = -1;
};

}  // namespace tilewright::gemm
