// What every segment kernel does first, with all its threads. Each block checks all of `ptr` for itself: that
// costs about a microsecond, where a kernel of its own would cost a launch.
#pragma once

#include "arch/pdl.cuh"
#include "gemm/launchers.cuh"

namespace tilewright::gemm {

TW_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
TW_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

TW_DEVICE bool offsets_valid(const Offsets& ptr, int64_t rows) {
  bool valid = true;
#pragma unroll 4
  for (int index = threadIdx.x; index <= ptr.groups(); index += blockDim.x) valid &= ptr.entry_valid(index, rows);
  return __syncthreads_and(valid);
}

// All ones are a NaN in every floating-point type.
enum class Fill : uint32_t { kZero = 0, kNan = 0xffffffffu };

// Fills rows [begin, end) of a contiguous matrix, with the whole grid.
TW_DEVICE void fill_rows(const TensorView& out, int64_t begin, int64_t end, Fill fill) {
  const auto word = static_cast<uint32_t>(fill);
  char* const data = out.slice_rows(begin, 0).data;
  const int64_t bytes = (end - begin) * out.cols * out.bytes();
  if (out.rows_aligned(16)) {
#pragma unroll 1
    for (int64_t at = grid_thread() * 16; at < bytes; at += grid_threads() * 16) {
      *reinterpret_cast<uint4*>(data + at) = {word, word, word, word};
    }
  } else {
#pragma unroll 1
    for (int64_t at = grid_thread() * 2; at < bytes; at += grid_threads() * 2) {
      *reinterpret_cast<uint16_t*>(data + at) = word;
    }
  }
}

// Writes the rows that no group owns. Returns whether the groups' rows are left to compute.
TW_DEVICE bool begin_gemm(const Offsets& ptr, const TensorView& out) {
  const bool valid = offsets_valid(ptr, out.rows);
  fill_rows(out, 0, valid ? ptr[0] : out.rows, valid ? Fill::kZero : Fill::kNan);
  if (valid) fill_rows(out, ptr[ptr.groups()], out.rows, Fill::kZero);
  return valid;
}

// Lists the groups that are cut. Returns whether the result is left to compute.
TW_DEVICE bool begin_split_k(const SplitKTarget& target) {
  pdl_launch_dependents();
  const bool valid = offsets_valid(target.ptr, target.rows);
  if (!valid) fill_rows(target.out, 0, target.out.layers * target.out.rows, Fill::kNan);
  // Counted from the last thread, whose warp has no loads to start.
  for (int64_t range = grid_threads() - 1 - grid_thread(); target.cut_groups && range < target.partition.ranges;
       range += grid_threads()) {
    target.cut_groups[range] = valid ? RowRanges(target.ptr, target.partition).cut_group(range) : RowRanges::CutGroup{};
  }
  return valid;
}

TW_DEVICE TensorView destination(const SplitKTarget& target, int group, int slot) {
  return slot < 0 ? target.out[group] : target.partials[slot];
}

}  // namespace tilewright::gemm
