// How the warp-specialised mainloop's accumulator leaves the SM.
#pragma once

#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {

inline constexpr int kTmaTile = 64;
inline constexpr int kTmaTileBytes = kTmaTile * kTileKBytes;

using WsAccumulator = float[kWsRows / 2];

// One warpgroup's epilogue for its 64 columns: transposed in shared memory, then stored by TMA.
template <class T>
struct WsOutput {
  static constexpr int kTmaTileWords = kTmaTile / 4;

  char (&tma_tiles)[2][2][kTmaTileBytes];  // by warpgroup
  int warp;
  int next = 0;

  // The column, within the warpgroup's, that element 4 * j + 2 * half + e of this thread's accumulator is in.
  TW_DEVICE int col_of(int half) const { return warp % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

  // Rounds convert(sum, half) of one TMA tile of the accumulator.
  template <class Convert>
  TW_DEVICE static void round(const float* accumulator, uint32_t* words, Convert convert) {
#pragma unroll
    for (int word = 0; word < kTmaTileWords; ++word)
      words[word] = narrow_pair<kDTypeOf<T>>(convert(accumulator[2 * word], word % 2),
                                             convert(accumulator[2 * word + 1], word % 2));
  }

  // Writes them to the next TMA tile, whose lines are the rows or, with kColumnLines, the columns. Returns its index.
  template <bool kColumnLines = false>
  TW_DEVICE int stage(const uint32_t* words) {
    const int lane = threadIdx.x % 32;
    const uint32_t tma_tile = shared_address(tma_tiles[warp / 4][next]);
#pragma unroll
    for (int row = 0; row < kTmaTile; row += 16) {
      const uint32_t four[] = {words[row / 4], words[row / 4 + 1], words[row / 4 + 2], words[row / 4 + 3]};
      if constexpr (kColumnLines) {
        store_matrices(tma_tile + swizzled(warp % 4 * 16 + lane % 16, row / 8 + lane / 16), four);
      } else {
        store_matrices_transposed(tma_tile + swizzled(row + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2),
                                  four);
      }
    }
    next ^= 1;
    return next ^ 1;
  }

  TW_DEVICE void sync_warpgroup() const { sync_threads(1 + warp / 4, kWarpgroupThreads); }

  // Stores convert(sum, half) of the first `rows` rows. corner(row) places the TMA tile that starts at that row.
  template <bool kColumnLines = false, class Convert, class Corner>
  TW_DEVICE void store(const WsAccumulator& accumulator, int rows, const TensorMap& map, Convert convert,
                       Corner corner) {
    const bool leader = threadIdx.x % kWarpgroupThreads == 0;
#pragma unroll
    for (int row = 0; row < kWsRows; row += kTmaTile) {
      if (row >= rows) break;
      if (leader) wait_for_tma_stores<1>();
      sync_warpgroup();
      uint32_t words[kTmaTileWords];
      round(accumulator + row / 2, words, convert);
      const int tma_tile = stage<kColumnLines>(words);
      fence_for_async_readers();
      sync_warpgroup();
      if (leader) map.store(tma_tiles[warp / 4][tma_tile], corner(row));
    }
  }

  // The same to a float32 matrix of any strides, from this corner on.
  template <class Convert>
  TW_DEVICE void store_floats(const WsAccumulator& accumulator, int rows, const TensorView& out, int first_row, int col,
                              Convert convert) const {
    const int own_row = threadIdx.x % 4 * 2, cols_left = static_cast<int>(out.cols) - col - col_of(0);
    char* line = out.at(first_row + own_row, col + col_of(0));
#pragma unroll
    for (int row = 0; row < kWsRows; row += 8, line = as_base_address(line + 8 * out.row_stride)) {
      if (row >= rows) break;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (index / 2 * 8 < cols_left && row + index % 2 < rows - own_row)
          *reinterpret_cast<float*>(line + index % 2 * out.row_stride + index / 2 * 8 * out.col_stride) =
              convert(accumulator[row / 2 + index], index / 2);
      }
    }
  }
};

}  // namespace tilewright::gemm
