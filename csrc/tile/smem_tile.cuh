// A tile of 16-bit elements in shared memory, on any GPU: how a block fills it, and how warps take fragments of it.
#pragma once

#include "tile/mma.cuh"
#if !defined(__HIP__)
#include "arch/cp_async_sm80.cuh"
#include "arch/mbarrier_sm80.cuh"
#endif

namespace tilewright {

// A kernel's only shared memory. It is launched with kBlockSharedBytes.
template <class Storage>
TW_DEVICE Storage& block_shared() {
#if defined(__HIP__)
  __shared__ Storage storage;
  return storage;
#else
  extern __shared__ __align__(1024) char aligned_dynamic_shared[];
  // The shuffle keeps the address in a register. The compiler would read a special register for it in every loop.
  return *static_cast<Storage*>(__cvta_shared_to_generic(same_in_warp(shared_address(aligned_dynamic_shared))));
#endif
}

template <class Storage>
inline constexpr int kBlockSharedBytes = kForAmd ? 0 : sizeof(Storage);

// Starts a copy from global to shared memory, or of zeros if the source is not `present`.
template <int kBytes>
TW_DEVICE void start_copy(void* destination, const void* source, bool present) {
#if defined(__HIP__)
  uint32_t words[kBytes / 4] = {};
  if (present) load_words<kBytes>(words, static_cast<const char*>(source));
  store_words<kBytes>(static_cast<char*>(destination), words);
#else
  copy_async_if<kBytes>(shared_address(destination), source, present);
#endif
}

// A barrier, after which every copy that the block has started is complete.
TW_DEVICE void finish_copies() {
#if !defined(__HIP__)
  commit_copies();
  wait_for_copies<0>();
#endif
  __syncthreads();
}

inline constexpr int kTmaTileCols = 64;

// TMA tiles of 64 columns, one after the other. A TMA tile's rows are 128-byte lines, whose 16-byte units are permuted
// by the row, so that neither a row nor a column meets a bank twice. Hopper's TMA and wgmma know this layout.
template <int kRows, int kCols>
struct alignas(1024) SmemTile {
  static constexpr int kTmaTiles = ceil_div(kCols, kTmaTileCols), kTmaTileBytes = kRows * 128,
                       kBytes = kTmaTiles * kTmaTileBytes;

  char tma_tiles[kTmaTiles][kTmaTileBytes];

  // The byte offset of the element that lies some rows and columns on from the one at `offset`. Neither addition may
  // carry within a row's place among 8 or a column's among 64.
  TW_DEVICE static uint32_t moved(uint32_t offset, uint32_t rows, uint32_t cols) {
    return (offset ^ (cols % kTmaTileCols * 2 ^ rows % 8 * 16)) + (cols / kTmaTileCols * kTmaTileBytes + rows * 128);
  }

  // The whole block starts to copy rows of `cols` elements from address_of(row), with zeros beyond `rows` and `cols`.
  template <int kThreads, class AddressOf>
  TW_DEVICE void start_copies(int rows, int cols, AddressOf&& address_of) {
    constexpr int kRowsAtOnce = kThreads / 8;
    int first_row = threadIdx.x / 8, first_col = threadIdx.x % 8 * 8;
    if constexpr (kForAmd) first_row = not_hoisted(first_row), first_col = not_hoisted(first_col);
    const uint32_t first = moved(0, first_row, first_col);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row + kRowsAtOnce > kRows && row + first_row >= kRows) break;
      const char* const source = address_of(first_row + row) + 2 * first_col;
#pragma unroll
      for (int col = 0; col < kCols; col += kTmaTileCols)
        start_copy<16>(at(moved(first, row, col)), source + 2 * col, first_row + row < rows && first_col + col < cols);
    }
  }

  // An operand whose lines are the tile's rows or, if kTransposed, its columns. Its first column is a multiple of 64,
  // or of a power of two that is at least its width.
  template <bool kRight, bool kTransposed>
  class Lines {
   public:
    TW_DEVICE Lines(const SmemTile& tile, int line, int k) {
#if defined(__HIP__)
      tile_ = &tile;
      first_ = onward(0, line + (kRight ? Mma::right_line() : FragmentLayout::row(0)),
                      k + (kRight ? Mma::right_k() : FragmentLayout::first_col()));
#else
      const int lane = threadIdx.x % 32;
      const int row = kRight == kTransposed ? lane % 16 : lane % 8 + lane / 16 * 8;
      const int col = kRight == kTransposed ? lane / 16 * 8 : lane & 8;
      first_ = moved(shared_address(&tile), (kTransposed ? k : line) + row, (kTransposed ? line : k) + col);
#endif
    }

    TW_DEVICE Mma::Operand at(int strip, int step) const {
      const uint32_t offset = onward(not_hoisted(first_), strip * kFragment, step * kFragment);
      Mma::Operand operand;
#if defined(__HIP__)
      constexpr int kCount = kRight ? Mma::kHeld : FragmentLayout::kValues, kAtOnce = smaller(kCount, 8);
      const auto address = [&](int index) { return tile_->at(onward(offset, 0, index)); };
      uint32_t words[kCount / 2];
#pragma unroll
      for (int index = 0; index < kCount; index += kTransposed ? 2 : kAtOnce) {
        if constexpr (kTransposed) {
          words[index / 2] = bits_at<2>(address(index)) | uint32_t{bits_at<2>(address(index + 1))} << 16;
        } else {
          load_words<2 * kAtOnce>(words + index / 2, address(index));
        }
      }
      if constexpr (kRight) {
        __builtin_memcpy(&operand, words, sizeof words);
      } else {
        operand = Mma::left(words);
      }
#else
      load_matrices<kTransposed>(operand.values, offset);
#endif
      return operand;
    }

   private:
    TW_DEVICE static uint32_t onward(uint32_t offset, int lines, int k) {
      return kTransposed ? moved(offset, k, lines) : moved(offset, lines, k);
    }

    const SmemTile* tile_;
    uint32_t first_;
  };

  template <bool kTransposed = false>
  TW_DEVICE Lines<false, kTransposed> left(int line, int k = 0) const {
    return {*this, line, k};
  }

  template <bool kTransposed = false>
  TW_DEVICE Lines<true, kTransposed> right(int line, int k = 0) const {
    return {*this, line, k};
  }

  // Rounds a warp's strip into the tile. Its first column is as for Lines.
  template <class T, int kCount>
  TW_DEVICE void store_strip(const float (&values)[kCount], int row, int first_col) {
    using Lanes = FragmentLayout;
    const uint32_t first = not_hoisted(moved(0, row + Lanes::row(0), first_col + Lanes::first_col()));
#pragma unroll
    for (int own_row = 0; own_row < Lanes::kRows; ++own_row) {
      for_each_run(values, own_row, INT32_MAX, [&](int col, const float* run) {
        uint32_t words[Lanes::kRun / 2];
#pragma unroll
        for (int word = 0; word < Lanes::kRun / 2; ++word)
          words[word] = narrow_pair<kDTypeOf<T>>(run[2 * word], run[2 * word + 1]);
        store_words<2 * Lanes::kRun>(at(moved(first, 8 * own_row, col)), words);
      });
    }
  }

  // Calls body(index, bits) for each of this lane's elements of a strip whose rows are the 16 columns from `col`.
  template <class Body>
  TW_DEVICE void for_each_transposed(int col, Body&& body) {
    using Lanes = FragmentLayout;
    const uint32_t first = not_hoisted(moved(0, Lanes::first_col(), col + Lanes::row(0)));
#pragma unroll
    for (int index = 0; index < kRows / kFragment * Lanes::kValues; ++index) {
      const int row = index / (Lanes::kRows * Lanes::kRun) * Lanes::kPeriod + index % Lanes::kRun;
      body(index, bits_at<2>(at(moved(first, row, 8 * Lanes::own_row(index)))));
    }
  }

  TW_DEVICE char* at(int row, int col) const { return at(moved(0, row, col)); }

 private:
  TW_DEVICE char* at(uint32_t offset) const { return reinterpret_cast<char*>(const_cast<SmemTile*>(this)) + offset; }
};

}  // namespace tilewright
