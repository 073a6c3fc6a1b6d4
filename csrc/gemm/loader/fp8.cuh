// An FP8 operand for RegisterLoader. Codes become bfloat16 on their way into shared memory, which is exact.
#pragma once

#include "arch/fp8_conversions.cuh"
#include "gemm/loader/registers.cuh"
#include "tile/smem_tile.cuh"

namespace tilewright::gemm {

// The operand is [MN, K]. The stage's rows run along K or, without kKMajor, along MN.
template <DType kFormat, int kTile, int kTileK, bool kKMajor>
class Fp8Operand {
  static constexpr int kRows = kKMajor ? kTile : kTileK, kCols = kKMajor ? kTileK : kTile;
  static constexpr int kRunCodes = 16, kRowsAtOnce = kTiledThreads * kRunCodes / kCols;

 public:
  using Stage = SmemTile<kRows, kCols>;

  TW_DEVICE explicit Fp8Operand(const TensorView& operand)
      : lines_(kKMajor ? operand : operand.transposed()), aligned_(lines_.alignment() >= kRunCodes) {}

  TW_DEVICE void fetch(int64_t k_left) {
    const int k = at_most(k_left, kTileK), mn = static_cast<int>(kKMajor ? lines_.rows : lines_.cols);
    const Window window{in_global_memory(lines_.data), lines_.row_stride, lines_.col_stride, kKMajor ? mn : k,
                        kKMajor ? k : mn};
#pragma unroll
    for (int run = 0; run < kRows / kRowsAtOnce; ++run) {
      const Window own = window.from(not_hoisted(row(run)), not_hoisted(col()));
      aligned_ ? runs_[run].template load<kRunCodes>(own) : runs_[run].template load<kAnyAlignment>(own);
    }
    lines_.data += kTileK * (kKMajor ? lines_.col_stride : lines_.row_stride);
  }

  TW_DEVICE void put(Stage& stage) const {
#pragma unroll
    for (int run = 0; run < kRows / kRowsAtOnce; ++run) {
      float values[kRunCodes];
      decode_fp8_words(runs_[run].words[0], kFormat, values);
      uint32_t words[kRunCodes / 2];
#pragma unroll
      for (int word = 0; word < kRunCodes / 2; ++word)
        words[word] = __byte_perm(to_bits(values[2 * word]), to_bits(values[2 * word + 1]), 0x7632);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_words<16>(reinterpret_cast<char*>(&stage) + Stage::moved(0, row(run), col() + 8 * half),
                        words + 4 * half);
    }
  }

 private:
  TW_DEVICE static int row(int run) { return run * kRowsAtOnce + threadIdx.x * kRunCodes / kCols; }
  TW_DEVICE static int col() { return threadIdx.x * kRunCodes % kCols; }

  TensorView lines_;
  bool aligned_;
  RegTile<kFormat, 1, kRunCodes> runs_[kRows / kRowsAtOnce];
};

}  // namespace tilewright::gemm
