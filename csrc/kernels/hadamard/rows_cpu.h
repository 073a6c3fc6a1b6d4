// How the CPU path reads and writes rows.
#pragma once

#include "kernels/common/cpu.h"

namespace tilewright::hadamard {

// Calls body(col, value).
template <DType kDType, class Body>
void for_each_value(const TensorView& view, int64_t row, int64_t cols, Body&& body) {
  constexpr int kBytes = element_bytes(kDType);
  for (int64_t first = 0; first < cols; first += INT32_MAX) {
    const Window window{view.at(0, row, first), 0, view.col_stride, 1, at_most(cols - first, INT32_MAX)};
    for_each_element<kBytes>(window, 0, [&](int64_t col, uint32_t bits) { body(first + col, widen<kDType>(bits)); });
  }
}

template <DType kDType>
void load_row(float* values, const TensorView& view, int64_t row, int64_t cols) {
  for_each_value<kDType>(view, row, cols, [=](int64_t col, float value) { values[col] = value; });
}

// Into a contiguous matrix.
template <DType kDType>
void store_row(const float* values, char* matrix, int64_t row, int64_t cols) {
  char* const start = matrix + row * cols * element_bytes(kDType);
  for (int64_t col = 0; col < cols; ++col) store_element<kDType>(start + col * element_bytes(kDType), values[col]);
}

inline constexpr int kLanes = 8;  // of a vector register

inline double dot(const float* a, const float* b, int64_t cols) {
  double sums[kLanes] = {};
  const int64_t whole = cols / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[first + lane] * b[first + lane];
  }
  double total = 0;
  for (int64_t col = whole; col < cols; ++col) total += a[col] * b[col];
  for (const double sum : sums) total += sum;
  return total;
}

}  // namespace tilewright::hadamard
