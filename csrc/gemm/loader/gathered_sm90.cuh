// Gathered rows for the warp-specialised mainloop. TMA cannot fetch them, so the copier warps do, by cp.async.
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {

// Opaque, or the compiler would keep a 64-bit address for each row.
TW_DEVICE const char* row_address(const char* first, uint32_t source, uint32_t row_bytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(source), "r"(row_bytes));
  return first;
}

struct WsGatheredGemm : WsSegmentGemm {
  static constexpr Copied kCopied = Copied::kRows;

  GatheredRows inputs;

  TW_DEVICE bool copies() const { return inputs.indices; }

  // A thread copies the same 16 bytes of every eighth row.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int, Fill&& fill) const {
    constexpr int kOwnRows = kWsRows / 8;
    const int first_row = threadIdx.x % kCopierThreads / 8, unit = threadIdx.x % 8;
    const uint32_t row_bytes = inputs.values.row_stride;
    const int* const own_sources = inputs.indices + work.first_row + first_row;
    const int rows_left = work.rows - first_row;
    int sources[kOwnRows];
#pragma unroll
    for (int index = 0; index < kOwnRows; ++index)
      sources[index] = 8 * index < rows_left ? own_sources[8 * index] : IndexView::kNone;
#pragma unroll 1
    for (int col = 8 * unit; col - 8 * unit < work.k; col += kTmaTile) {
      fill([&](const WsCursor& cursor) {
        const char* const first = computed_here(inputs.values.data + 2 * col);
        const uint32_t to = cursor.row_tma_tile(0) + swizzled(first_row, unit),
                       absent_from = col < work.k ? INT32_MAX : 0;
#pragma unroll
        for (int index = 0; index < kOwnRows; ++index) {
          if ((index == 2 || index % 8 == 0) && 8 * index >= work.rows) break;
          copy_async_if<16>(to + index * 1024, row_address(first, sources[index], row_bytes),
                            static_cast<uint32_t>(sources[index]) < absent_from);
        }
      });
    }
  }
};

}  // namespace tilewright::gemm
