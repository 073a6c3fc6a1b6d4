// Gathered rows for the warp-specialised mainloop. TMA cannot fetch them, so the copier warps do, by cp.async.
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {

// The copiers' instructions bound a GEMM that gathers. This form becomes one, where mad.wide becomes three. It is
// opaque, or the compiler would keep a 64-bit address for each row.
TW_DEVICE const char* row_address(const char* first, uint32_t source, uint32_t row_bytes) {
  asm volatile(
      "{ .reg .u32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; "
      "mov.b64 %0, {low, high}; }"
      : "+l"(first)
      : "r"(source), "r"(row_bytes));
  return first;
}

struct WsGatheredGemm : WsSegmentGemm {
  static constexpr Copied kCopied = Copied::kRows;

  GatheredRows inputs;

  TW_DEVICE bool copies() const { return inputs.indices; }

  // A warp takes half of the tile's rows, and a thread the same 16 bytes of every fourth. Those past the tile, which
  // are not stored, repeat row 0.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int, Fill&& fill) const {
    constexpr int kOwnRows = kWsRows / 2 / 4, kHalfStep = 32;
    const int rows = round_up(work.rows, EvenTiles::kRowStep), middle = min(round_up(rows / 2, kHalfStep), rows);
    const bool second = warp_index() % 2;
    const int count = second ? rows - middle : middle;
    const int first_row = (second ? middle : 0) + threadIdx.x % 32 / 8, unit = threadIdx.x % 8;
    const uint32_t row_bytes = inputs.values.row_stride;
    const int* const own_sources = inputs.indices + work.first_row + first_row;
    const int rows_left = work.rows - first_row;
    int sources[kOwnRows];
#pragma unroll
    for (int index = 0; index < kOwnRows; ++index) sources[index] = 4 * index < rows_left ? own_sources[4 * index] : 0;
#pragma unroll 1
    for (int col = 8 * unit; col - 8 * unit < work.k; col += kTmaTile) {
      fill([&](const WsCursor& cursor) {
        const char* const first = computed_here(inputs.values.data + 2 * col);
        const uint32_t to[] = {cursor.row_tma_tile(0) + swizzled(first_row, unit),
                               cursor.row_tma_tile(0) + swizzled(first_row + 4, unit)};
#pragma unroll
        for (int index = 0; index < kOwnRows; ++index) {
          if ((4 * index == EvenTiles::kRowStep || 4 * index % kHalfStep == 0) && 4 * index >= count) break;
          copy_async_if<16>(to[index % 2] + index / 2 * 1024, row_address(first, sources[index], row_bytes),
                            col < work.k);
        }
      });
    }
  }
};

}  // namespace tilewright::gemm
