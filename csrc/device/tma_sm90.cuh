// The copy engine (TMA). A box is some rows of 128 bytes, swizzled in shared memory. What lies outside the
// matrix reads as zero and is not written.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <stdexcept>
#include <string>

#include "device/barrier_sm90.cuh"
#include "runtime/launch.cuh"
#include "runtime/matrix.h"

namespace tilewright {

struct BoxCorner {
  int col;
  int row;
  int layer;
};

struct TensorMap {
  CUtensorMap map;

  // Layer i is matrix i of a stack, whose rows are contiguous.
  static TensorMap of_stack(const MatrixStack& stack, int64_t layers, int box_rows) {
    static const auto encode = [] {
      void* function = nullptr;
      check_cuda(
          cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking up the tensor map encoder");
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const Matrix& matrix = stack.first;
    const cuuint32_t bytes = element_bytes(matrix.dtype);
    const cuuint64_t sizes[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows), cuuint64_t(layers)};
    const cuuint64_t strides[] = {cuuint64_t(matrix.row_stride) * bytes, cuuint64_t(stack.stride) * bytes};
    const cuuint32_t box[] = {128 / bytes, cuuint32_t(box_rows), 1}, steps[] = {1, 1, 1};
    TensorMap result;
    const CUresult status = encode(
        &result.map, bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 3,
        matrix.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("tilewright: the driver refused a tensor map, error " +
                               std::to_string(status));
    }
    return result;
  }

  // For boxes that stop at any row, such as a group's last. Layer i is the `box_rows` rows that end before
  // row i, so the engine's own bounds check cuts a box off there. Address it with ragged_corner.
  static TensorMap ragged(const Matrix& matrix, int box_rows) {
    return of_stack({matrix.slice_rows(-box_rows, box_rows), matrix.row_stride}, matrix.rows + 1, box_rows);
  }

  TW_DEVICE void prefetch() const { cute::prefetch_tma_descriptor(&map); }

  TW_DEVICE void load(void* box, BoxCorner at, Barrier& barrier) const {
    cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), kOrdinaryEviction, box, at.col,
                                 at.row, at.layer);
  }

  // To the same address and barrier in both blocks of a cluster.
  TW_DEVICE void load_for_pair(void* box, BoxCorner at, Barrier& barrier) const {
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), 0b11,
                                           kOrdinaryEviction, box, at.col, at.row, at.layer);
  }

  TW_DEVICE void store(const void* box, BoxCorner at) const {
    cute::SM90_TMA_STORE_3D::copy(&map, box, at.col, at.row, at.layer);
    cute::tma_store_arrive();
  }

  static constexpr auto kOrdinaryEviction = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
};

// The box of a ragged map that starts at `row` and holds at most `rows_left` rows.
template <int kBoxRows>
TW_DEVICE BoxCorner ragged_corner(int col, int row, int rows_left) {
  const int rows = min(rows_left, kBoxRows);
  return {col, kBoxRows - rows, row + rows};
}

// Until all but this thread's last kPending stores have been read out of shared memory.
template <int kPending>
TW_DEVICE void wait_for_box_stores() {
  cute::tma_store_wait<kPending>();
}

// `data` and `bytes` are multiples of 16.
TW_DEVICE void prefetch_to_l2(const void* data, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
}

}  // namespace tilewright
