// How kernels see int32 and int64 tensors.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// Kernels count the entries of an IndexView, and what they name, in 32 bits.
inline constexpr int64_t kMaxIndices = (int64_t{1} << 31) - (1 << 20);

// A vector or a matrix, with strides in elements. Without data, each entry is its own offset: 0, row_stride, ...
struct IndexView {
  // An entry of -1 or of its bound names nothing. Any other out of range is a mistake, which a GPU answers with NaN.
  static constexpr int kNone = -1, kBad = -2;

  const void* data = nullptr;
  bool is_int64 = false;
  int cols = 1;
  int64_t rows = 0;
  int64_t row_stride = 1;
  int64_t col_stride = 0;

  TW_HOST_DEVICE int size() const { return static_cast<int>(rows * cols); }
  TW_HOST_DEVICE int64_t operator[](int64_t row) const { return data ? at(row, 0) : row * row_stride; }

  TW_HOST_DEVICE int64_t at(int64_t row, int col) const {
    const int64_t offset = row * row_stride + col * col_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }

  // The entry if it is within 0..bound - 1, else kNone or kBad.
  TW_HOST_DEVICE int below(int64_t bound, int64_t row, int col) const {
    const int64_t value = at(row, col);
    return value >= kNone && value < bound ? static_cast<int>(value) : value == bound ? kNone : kBad;
  }
};

// The `ptr` argument: group g holds rows [ptr[g], ptr[g + 1]).
struct Offsets : IndexView {
  static Offsets one_group(int64_t rows) { return {{.rows = 2, .row_stride = rows}}; }

  TW_HOST_DEVICE int groups() const { return static_cast<int>(rows) - 1; }

  // Whether the entry lies within 0..limit and is not below the one before it.
  TW_HOST_DEVICE bool entry_valid(int index, int64_t limit) const {
    const int64_t value = (*this)[index], previous = (*this)[index > 0 ? index - 1 : 0];
    return (value >= 0) & (value >= previous) & (value <= limit);
  }
};

}  // namespace tilewright
