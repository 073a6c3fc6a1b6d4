// Tiles of 16-bit rows in shared memory: how they get there and back, and their products.
#pragma once

#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "kernels/attention/attention.h"
#include "tile/swizzled_tile.cuh"

namespace tilewright::attention {

inline constexpr int kGroupRows = 64;

template <int kRows, int kCols>
struct SharedTile : SwizzledTile<kRows, kCols> {
  using SwizzledTile<kRows, kCols>::kBoxBytes;

  // For a product along the columns, or if kTransposed, along the rows.
  template <bool kTransposed>
  TW_DEVICE SharedOperand<kTransposed> operand(int row = 0, int box = 0) const {
    SharedOperand<kTransposed> first(shared_address(this), kBoxBytes);
    // Keeps the compiler from computing every descriptor of so wide a tile ahead of the loop, and spilling them.
    if constexpr (kCols > 128) asm volatile("" : "+r"(first.low_word));
    return first.shifted(box * kBoxBytes + row * 128);
  }

  // This lane's address for the 16 x 16 elements at a row and a step along the columns.
  TW_DEVICE uint32_t fragment_address(int row, int step) const {
    const int lane = threadIdx.x % 32;
    return shared_address(this) + step / 4 * kBoxBytes + row * 128 + (swizzled(lane % 16, lane / 16) ^ step % 4 * 32);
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

// Starts sums = a[row : row + 64] @ b.T.
template <class T, int kRows, int kCols, int kDepth>
TW_DEVICE void start_row_products(float (&sums)[kCols / 2], const SharedTile<kRows, kDepth>& a, int row,
                                  const SharedTile<kCols, kDepth>& b) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kDepth / kFragment; ++step) {
    wgmma<T, kCols>(sums, a.template operand<false>(row, step / 4), b.template operand<false>(0, step / 4), step % 4,
                    step > 0);
  }
  wgmma_commit();
}

// The same with a's rows in registers.
template <class T, int kCols, int kDepth>
TW_DEVICE void start_row_products(float (&sums)[kCols / 2], const uint32_t (&a)[kDepth / kFragment][4],
                                  const SharedTile<kCols, kDepth>& b) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kDepth / kFragment; ++step) {
    wgmma<T, kCols>(sums, a[step], b.template operand<false>(0, step / 4), step % 4, step > 0);
  }
  wgmma_commit();
}

// Starts sums += a @ b, or without `accumulate`, sums = a @ b.
template <class T, int kDepth, int kCols>
TW_DEVICE void start_weighted_sums(float (&sums)[kCols / 2], uint32_t (&a)[kDepth / kFragment][4],
                                   const SharedTile<kDepth, kCols>& b, bool accumulate = true) {
  pin_registers<kCols / 2>(sums);
#pragma unroll
  for (int step = 0; step < kDepth / kFragment; ++step) pin_registers<4>(a[step]);
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < kDepth / kFragment; ++step) {
    wgmma<T, kCols>(sums, a[step], b.template operand<true>(), step, accumulate || step > 0);
  }
  wgmma_commit();
}

// Copies kRows rows at a time. Those past a sequence's end read as zeros, whatever they hold, and are not written.
template <int kRows>
class HeadsMap {
 public:
  HeadsMap(const Heads& tensor, const Layout& layout)
      : map_(TensorMap::floating({tensor.data, layout.dtype, kRows, layout.dim, tensor.row_stride / 2, 1})),
        tensor_(tensor) {}

  TW_DEVICE const Heads& tensor() const { return tensor_; }

  template <int kDim>
  TW_DEVICE void load(SharedTile<kRows, kDim>& tile, const HeadRows& rows, Barrier& barrier) const {
    for_each_box<kDim>(rows, [&](int box, BoxCorner at) { map_.load(tile.boxes[box], at, barrier); });
  }

  template <int kDim>
  TW_DEVICE void prefetch(const HeadRows& rows) const {
    for_each_box<kDim>(rows, [&](int, BoxCorner at) { map_.prefetch(at); });
  }

  template <int kTileRows, int kDim>
  TW_DEVICE void store(const SharedTile<kTileRows, kDim>& tile, int row, const HeadRows& rows) const {
    for_each_box<kDim>(rows, [&](int box, BoxCorner at) { map_.store(tile.boxes[box] + row * 128, at); });
  }

 private:
  template <int kDim, class Body>
  TW_DEVICE void for_each_box(const HeadRows& rows, Body&& body) const {
    BoxCorner at = floating_corner(tensor_.offset(rows.batch, rows.first, rows.head), tensor_.row_stride,
                                   kRows - smaller(larger(rows.count, 0), kRows));
#pragma unroll
    for (int box = 0; box < kDim / kBoxCols; ++box, at.col += kBoxCols) body(box, at);
  }

  TensorMap map_;
  Heads tensor_;
};

}  // namespace tilewright::attention
