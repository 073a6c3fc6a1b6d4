// Tiles of 16-bit rows in shared memory: how they get there and back, and their GEMMs.
#pragma once

#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "kernels/attention/attention.h"
#include "tile/smem_tile.cuh"

namespace tilewright::attention {

inline constexpr int kGroupRows = 64;

template <int kRows, int kCols>
struct SharedTile : SmemTile<kRows, kCols> {
  using SmemTile<kRows, kCols>::kTmaTileBytes;

  // For a GEMM along the columns, or if kTransposed, along the rows.
  template <bool kTransposed>
  TW_DEVICE SharedOperand<kTransposed> operand(int row = 0, int tma_tile = 0) const {
    SharedOperand<kTransposed> first(shared_address(this), kTmaTileBytes);
    // Keeps the compiler from computing every descriptor of so wide a tile ahead of the loop, and spilling them.
    if constexpr (kCols > 128) asm volatile("" : "+r"(first.low_word));
    return first.shifted(tma_tile * kTmaTileBytes + row * 128);
  }

  // This lane's address for the 16 x 16 elements at a row and a step along the columns.
  TW_DEVICE uint32_t fragment_address(int row, int step) const {
    const int lane = threadIdx.x % 32;
    return (shared_address(this) + row * 128 + swizzled(lane % 16, lane / 16) ^ step % 4 * 32) +
           step / 4 * kTmaTileBytes;
  }

  // A warp's 16 rows.
  TW_DEVICE void load(uint32_t (&fragments)[kCols / kFragment][4], int row) const {
#pragma unroll
    for (int step = 0; step < kCols / kFragment; ++step)
      load_matrices<false>(fragments[step], fragment_address(row, step));
  }

  TW_DEVICE void store(const uint32_t (&fragments)[kCols / kFragment][4], int row) {
#pragma unroll
    for (int step = 0; step < kCols / kFragment; ++step) store_matrices(fragment_address(row, step), fragments[step]);
  }
};

// Starts accumulator = a[row : row + 64] @ b.T.
template <class T, int kRows, int kCols, int kTileK>
TW_DEVICE void start_gemm_nt(float (&accumulator)[kCols / 2], const SharedTile<kRows, kTileK>& a, int row,
                             const SharedTile<kCols, kTileK>& b) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) {
    wgmma<T, kCols>(accumulator, a.template operand<false>(row, step / 4), b.template operand<false>(0, step / 4),
                    step % 4, step > 0);
  }
  wgmma_commit();
}

// The same with a's rows in registers.
template <class T, int kCols, int kTileK>
TW_DEVICE void start_gemm_nt(float (&accumulator)[kCols / 2], const uint32_t (&a)[kTileK / kFragment][4],
                             const SharedTile<kCols, kTileK>& b) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) {
    wgmma<T, kCols>(accumulator, a[step], b.template operand<false>(0, step / 4), step % 4, step > 0);
  }
  wgmma_commit();
}

// Starts accumulator += a @ b, or without `accumulate`, accumulator = a @ b.
template <class T, int kTileK, int kCols>
TW_DEVICE void start_gemm_nn(float (&accumulator)[kCols / 2], uint32_t (&a)[kTileK / kFragment][4],
                             const SharedTile<kTileK, kCols>& b, bool accumulate = true) {
  pin_registers<kCols / 2>(accumulator);
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) pin_registers<4>(a[step]);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) {
    wgmma<T, kCols>(accumulator, a[step], b.template operand<true>(), step, accumulate || step > 0);
  }
  wgmma_commit();
}

// Starts accumulator = a.T @ b, over kTileK of their rows.
template <class T, int kTileK, int kCount>
TW_DEVICE void start_gemm_tn(float (&accumulator)[kCount], SharedOperand<true> a, SharedOperand<true> b) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) wgmma<T, 2 * kCount>(accumulator, a, b, step, step > 0);
  wgmma_commit();
}

// Copies kRows rows at a time. Those past a sequence's end read as zeros, whatever they hold, and are not written.
template <int kRows>
class HeadsMap {
 public:
  // A `paged` map serves load_pages alone.
  HeadsMap(const Heads& tensor, DType dtype, int dim, bool paged = false)
      : map_(TensorMap::floating({tensor.data, dtype, paged ? kPageMultiple : kRows, dim, tensor.row_stride, 2})),
        tensor_(tensor) {}

  TW_DEVICE const Heads& tensor() const { return tensor_; }

  template <int kDim>
  TW_DEVICE void load(SharedTile<kRows, kDim>& tile, const HeadRows& rows, Barrier& barrier) const {
    for_each_tma_tile<kDim>(rows,
                            [&](int tma_tile, TmaCorner at) { map_.load(tile.tma_tiles[tma_tile], at, barrier); });
  }

  // `rows` count the sequence's keys.
  template <int kDim>
  TW_DEVICE void load_pages(SharedTile<kRows, kDim>& tile, const Pages& pages, int sequence, const HeadRows& rows,
                            Barrier& barrier) const {
    static_assert(kRows % kPageMultiple == 0);
#pragma unroll 1
    for (int row = 0; row < kRows; row += kPageMultiple) {
      const Pages::Place place = row < rows.count ? pages.place(sequence, rows.first + row) : Pages::Place{0, 0};
      for_each_tma_tile<kDim, kPageMultiple>(
          {place.page, rows.head, place.row, rows.count - row},
          [&](int tma_tile, TmaCorner at) { map_.load(tile.tma_tiles[tma_tile] + row * 128, at, barrier); });
    }
  }

  template <int kDim>
  TW_DEVICE void prefetch(const HeadRows& rows) const {
    for_each_tma_tile<kDim>(rows, [&](int, TmaCorner at) { map_.prefetch(at); });
  }

  template <int kTileRows, int kDim>
  TW_DEVICE void store(const SharedTile<kTileRows, kDim>& tile, int row, const HeadRows& rows) const {
    for_each_tma_tile<kDim>(rows,
                            [&](int tma_tile, TmaCorner at) { map_.store(tile.tma_tiles[tma_tile] + row * 128, at); });
  }

 private:
  template <int kDim, int kAtOnce = kRows, class Body>
  TW_DEVICE void for_each_tma_tile(const HeadRows& rows, Body&& body) const {
    TmaCorner at = floating_corner(tensor_.offset(rows.batch, rows.first, rows.head), tensor_.row_stride,
                                   kAtOnce - smaller(larger(rows.count, 0), kAtOnce));
#pragma unroll
    for (int tma_tile = 0; tma_tile * kTmaTileCols < kDim; ++tma_tile, at.col += kTmaTileCols) body(tma_tile, at);
  }

  TensorMap map_;
  Heads tensor_;
};

}  // namespace tilewright::attention
