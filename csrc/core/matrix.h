// How kernels see tensors: a dtype, a pointer, sizes and strides.
#pragma once

#include <cstdint>

#include "core/host_device.h"

namespace tilewright {

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64 };

TW_HOST_DEVICE constexpr int element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// A strided view, with strides in elements. An absent optional argument has no data.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  TW_HOST_DEVICE static Matrix dense(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {static_cast<char*>(data), dtype, rows, cols, cols, 1};
  }

  TW_HOST_DEVICE Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }

  TW_HOST_DEVICE Matrix shifted(int64_t elements) const {
    return {data ? data + elements * element_bytes(dtype) : nullptr, dtype, rows, cols, row_stride, col_stride};
  }

  TW_HOST_DEVICE Matrix slice_rows(int64_t begin, int64_t count) const {
    Matrix slice = shifted(begin * row_stride);
    slice.rows = count;
    return slice;
  }

  TW_HOST_DEVICE Matrix slice_cols(int64_t begin, int64_t count) const {
    return transposed().slice_rows(begin, count).transposed();
  }

  TW_HOST_DEVICE bool is_transposed() const { return col_stride != 1 && row_stride == 1; }

  // Whether each row is contiguous and starts on a multiple of `bytes`, a power of two.
  TW_HOST_DEVICE bool rows_aligned(int bytes) const {
    const auto bits = reinterpret_cast<uintptr_t>(data) | row_stride * element_bytes(dtype);
    return col_stride == 1 && (bits & (bytes - 1)) == 0;
  }
};

// Matrices of one shape, a fixed number of elements apart.
struct MatrixStack {
  Matrix first;
  int64_t stride = 0;

  TW_HOST_DEVICE Matrix operator[](int64_t index) const { return first.shifted(index * stride); }
  TW_HOST_DEVICE MatrixStack transposed() const { return {first.transposed(), stride}; }
};

}  // namespace tilewright
