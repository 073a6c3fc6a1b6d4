// How the CPU path reads and writes rows.
#pragma once

#include "kernels/common/cpu.h"

namespace tilewright::hadamard {

// Calls body(col, value).
template <Element kElement, class Body>
void for_each_value(const Plane& plane, int64_t row, int64_t cols, Body&& body) {
  constexpr int kBytes = element_bytes(kElement);
  for (int64_t first = 0; first < cols; first += INT32_MAX) {
    const Window window{plane.at(0, row, first), 0, plane.col_stride, 1, at_most(cols - first, INT32_MAX)};
    for_each_element<kBytes>(window, 0, [&](int64_t col, uint32_t bits) { body(first + col, widen<kElement>(bits)); });
  }
}

template <Element kElement>
void load_row(float* values, const Plane& plane, int64_t row, int64_t cols) {
  for_each_value<kElement>(plane, row, cols, [=](int64_t col, float value) { values[col] = value; });
}

// Into a contiguous matrix.
template <Element kElement>
void store_row(const float* values, char* matrix, int64_t row, int64_t cols) {
  char* const start = matrix + row * cols * element_bytes(kElement);
  for (int64_t col = 0; col < cols; ++col) store_element<kElement>(start + col * element_bytes(kElement), values[col]);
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
