// The Tensor Memory Accelerator. A TMA tile is, unless said otherwise, some rows of 128 bytes, swizzled in shared
// memory. What lies outside the matrix reads as zero and is not written.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <stdexcept>
#include <string>

#include "arch/mbarrier_sm90.cuh"
#include "core/tensor_view.h"

namespace tilewright {

struct TmaCorner {
  int col;
  int row;
  int layer;
  int wrap = 0;
};

// A ragged map lets a TMA tile stop at any row, such as a group's last. Layer i of it is the kRaggedRows rows that end
// before row i, so TMA's own bounds check cuts a TMA tile off there. Those layers start kRaggedRows rows before
// the matrix. The map's base cannot, since a TMA tile that is wholly outside faults on an unmapped base. So a fourth
// dimension supplies the negative offset: kRaggedRows steps of 2^34 bytes less a row wrap around 2^64.
inline constexpr int kRaggedRows = 1 << 30;

// The TMA tile of a ragged map that starts at `row` and holds at most `rows_left` rows.
TW_DEVICE TmaCorner ragged_corner(int col, int row, int rows_left) {
  const int rows = min(rows_left, kRaggedRows);
  return {col, kRaggedRows - rows, row + rows, kRaggedRows};
}

// A floating map is one TMA tile's rows, which can lie anywhere: its last two dimensions add any multiple of 16 bytes,
// in steps of 16 and of 2^34, modulo 2^64. A TMA tile that starts `missing_rows` into them is cut short by as many.
TW_DEVICE TmaCorner floating_corner(int64_t offset_bytes, int64_t row_bytes, int missing_rows) {
  const uint64_t shift = offset_bytes - missing_rows * row_bytes;
  return {0, missing_rows, static_cast<int>(shift >> 4 & (1 << 30) - 1), static_cast<int>(shift >> 34)};
}

class TensorMap {
 public:
  TensorMap() = default;

  // Of a stack whose rows are contiguous.
  static TensorMap of_stack(const TensorView& stack, int tma_tile_rows) {
    return TensorMap(stack, {stack.cols, stack.rows, stack.layers, 1},
                     {stack.row_stride, stack.layers > 1 ? stack.layer_stride : 0, 0}, tma_tile_rows);
  }

  // With `unswizzled_cols`, a TMA tile is so wide and lands as it is.
  static TensorMap ragged(const TensorView& matrix, uint32_t tma_tile_rows, uint32_t unswizzled_cols = 0) {
    return TensorMap(matrix, {matrix.cols, kRaggedRows, matrix.rows + 1, kRaggedRows + 1},
                     {matrix.row_stride, matrix.row_stride, (int64_t{1} << 34) - matrix.row_stride},
                     {unswizzled_cols ? unswizzled_cols : 128u / matrix.bytes(), tma_tile_rows, 1, 1},
                     unswizzled_cols ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B);
  }

  static TensorMap floating(const TensorView& rows) {
    return TensorMap(rows, {rows.cols, rows.rows, 1 << 30, 1 << 30}, {rows.row_stride, 16, int64_t{1} << 34},
                     rows.rows);
  }

  // In TMA tiles of any shape, which land as they are.
  static TensorMap unswizzled(const TensorView& stack, uint32_t cols, uint32_t rows, uint32_t layers) {
    return TensorMap(stack, {stack.cols, stack.rows, stack.layers, 1}, {stack.row_stride, stack.layer_stride, 0},
                     {cols, rows, layers, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
  }

  TW_DEVICE void prefetch() const { cute::prefetch_tma_descriptor(&map_); }

  // Starts a TMA tile on its way to L2.
  TW_DEVICE void prefetch(TmaCorner at) const {
    cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map_, at.col, at.row, at.layer, at.wrap);
  }

  // What is read only once is the first to leave L2.
  TW_DEVICE void load(void* tma_tile, TmaCorner at, Barrier& barrier, bool once = false) const {
    cute::SM90_TMA_LOAD_4D::copy(&map_, reinterpret_cast<uint64_t*>(&barrier),
                                 once ? kEarlyEviction : kOrdinaryEviction, tma_tile, at.col, at.row, at.layer,
                                 at.wrap);
  }

  // To the same address and barrier in both blocks of a cluster.
  TW_DEVICE void load_for_pair(void* tma_tile, TmaCorner at, Barrier& barrier) const {
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map_, reinterpret_cast<uint64_t*>(&barrier), 0b11, kOrdinaryEviction,
                                           tma_tile, at.col, at.row, at.layer, at.wrap);
  }

  TW_DEVICE void store(const void* tma_tile, TmaCorner at) const {
    cute::SM90_TMA_STORE_4D::copy(&map_, tma_tile, at.col, at.row, at.layer, at.wrap);
    cute::tma_store_arrive();
  }

 private:
  static constexpr auto kOrdinaryEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  static constexpr auto kEarlyEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

  TensorMap(const TensorView& view, const int64_t (&sizes)[4], const int64_t (&strides)[3], uint32_t tma_tile_rows)
      : TensorMap(view, sizes, strides, {128u / view.bytes(), tma_tile_rows, 1, 1}, CU_TENSOR_MAP_SWIZZLE_128B) {}

  TensorMap(const TensorView& view, const int64_t (&sizes)[4], const int64_t (&strides)[3],
            const cuuint32_t (&tma_tile)[4], CUtensorMapSwizzle swizzle) {
    static const auto encode = [] {
      void* function = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
      if (!function) throw std::runtime_error("tilewright: the driver lacks cuTensorMapEncodeTiled, which TMA needs");
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const CUtensorMapDataType types[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                         CU_TENSOR_MAP_DATA_TYPE_UINT32};
    const CUresult status =
        encode(&map_, types[view.bytes() / 2], 4, view.data, reinterpret_cast<const cuuint64_t*>(sizes),
               reinterpret_cast<const cuuint64_t*>(strides), tma_tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("tilewright: the driver refused a tensor map, error " + std::to_string(status));
    }
  }

  CUtensorMap map_;
};

// Until all but this thread's last kPending stores have been read out of shared memory.
template <int kPending>
TW_DEVICE void wait_for_tma_stores() {
  cute::tma_store_wait<kPending>();
}

// Until all of this thread's stores have reached global memory.
TW_DEVICE void wait_for_stored_bytes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders TMA's accesses to global memory with this thread's own, such as those to a counter.
TW_DEVICE void fence_for_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// From shared to global memory. Here and below, addresses and `bytes` are multiples of 16.
TW_DEVICE void store_bytes(void* destination, const void* source, uint32_t bytes) {
  cute::SM90_BULK_COPY_S2G::copy(source, destination, bytes);
  cute::tma_store_arrive();
}

TW_DEVICE void add_floats(float* address, const void* source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(address),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
  cute::tma_store_arrive();
}

TW_DEVICE void prefetch_to_l2(const void* data, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

}  // namespace tilewright
