// TMA loads of rows that start anywhere.
//
// TMA needs addresses and strides that are multiples of 16 bytes. Rows eight apart have such a stride, and start
// equally far into their first 16 bytes. So each of the eight phases gets a tensor map that starts that much early, and
// its rows land in shared memory as lines that are shifted by as much. Past the end of a row they read as zeros.
#pragma once

#include "arch/tma_sm90.cuh"

namespace tilewright::gemm {

inline constexpr int kPhases = 8;

// A slot holds kLines rows of one phase, and a k-tile has a slot for each phase.
template <int kLines, int kLineBytes>
class PhaseMaps {
 public:
  static constexpr int kSlotBytes = kLines * kLineBytes, kBytes = kPhases * kSlotBytes;
  static_assert(kSlotBytes % 128 == 0);

  explicit PhaseMaps(const TensorView& matrix) {
    for (int phase = 0; phase < kPhases; ++phase) {
      char* const first = matrix.at(at_most(matrix.rows - 1, phase), 0);
      const int early = shifts_[phase] = reinterpret_cast<uintptr_t>(first) % 16;
      const TensorView rows{first - early,
                            matrix.dtype,
                            ceil_div(matrix.rows - phase, kPhases),
                            matrix.cols + early / matrix.bytes(),
                            kPhases * matrix.row_stride,
                            matrix.col_stride};
      maps_[phase] = TensorMap::ragged(rows, kLines, kLineBytes / matrix.bytes());
    }
  }

  // In bytes, for a `col` that is a multiple of 16 bytes.
  TW_DEVICE int shift(int phase) const { return shifts_[phase]; }

  // The kPhases * kLines rows from `row`. Those from `end` on read as zeros.
  TW_DEVICE void load(char* slots, uint32_t row, uint32_t end, int col, Barrier& full) const {
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
      const int line = (row + kPhases - 1 - phase) / kPhases, end_line = (end + kPhases - 1 - phase) / kPhases;
      maps_[phase].load(slots + phase * kSlotBytes, ragged_corner(col, line, end_line - line), full);
    }
  }

 private:
  TensorMap maps_[kPhases];
  int shifts_[kPhases];
};

}  // namespace tilewright::gemm
