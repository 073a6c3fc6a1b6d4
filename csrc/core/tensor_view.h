// How kernels see tensors: a pointer, a dtype, and the sizes and strides of a stack of matrices.
#pragma once

#include "core/dtype.h"

namespace tilewright {

// Memory is written in sectors. One that a store covers in part costs about as much as three whole ones.
inline constexpr int kSectorBytes = 32;

// Strides are in bytes. An absent tensor has no data, and nor has any part of it.
struct TensorView {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  int64_t layers = 1;
  int64_t layer_stride = 0;

  TW_HOST_DEVICE static TensorView dense(void* data, DType dtype, int64_t rows, int64_t cols) {
    return {static_cast<char*>(data), dtype, rows, cols, cols * element_bytes(dtype), element_bytes(dtype)};
  }

  TW_HOST_DEVICE int bytes() const { return element_bytes(dtype); }
  TW_HOST_DEVICE bool empty() const { return layers == 0 || rows == 0 || cols == 0; }

  TW_HOST_DEVICE char* at(int64_t row, int64_t col) const { return data + row * row_stride + col * col_stride; }
  TW_HOST_DEVICE char* at(int64_t layer, int64_t row, int64_t col) const {
    return data + layer * layer_stride + row * row_stride + col * col_stride;
  }
  // For contiguous rows.
  TW_HOST_DEVICE char* byte_in_row(int64_t row, int64_t byte) const { return data + row * row_stride + byte; }

  TW_HOST_DEVICE TensorView transposed() const {
    return {data, dtype, cols, rows, col_stride, row_stride, layers, layer_stride};
  }
  TW_HOST_DEVICE TensorView operator[](int64_t layer) const {
    return {offset_by(layer * layer_stride), dtype, rows, cols, row_stride, col_stride};
  }
  TW_HOST_DEVICE TensorView slice_rows(int64_t begin, int64_t count) const {
    return {offset_by(begin * row_stride), dtype, count, cols, row_stride, col_stride, layers, layer_stride};
  }
  TW_HOST_DEVICE TensorView slice_cols(int64_t begin, int64_t count) const {
    return transposed().slice_rows(begin, count).transposed();
  }
  // The first of `count` such matrices, `stride` bytes apart.
  TW_HOST_DEVICE TensorView stacked(int64_t count, int64_t stride) const {
    return {data, dtype, rows, cols, row_stride, col_stride, count, stride};
  }

  // A stack whose rows are evenly spaced is one matrix.
  TW_HOST_DEVICE bool layers_join() const { return rows == 1 || layer_stride == rows * row_stride; }
  TW_HOST_DEVICE TensorView joined_layers() const {
    return {data, dtype, layers * rows, cols, rows == 1 ? layer_stride : row_stride, col_stride};
  }

  // Rows that follow each other can be cut anew, to any length that divides their sum.
  TW_HOST_DEVICE bool rows_join() const { return rows == 1 || row_stride == cols * col_stride; }
  TW_HOST_DEVICE TensorView with_cols(int64_t count) const {
    return {data, dtype, rows * cols / count, count, count * col_stride, col_stride, layers, layer_stride};
  }

  TW_HOST_DEVICE bool has_contiguous_rows() const { return col_stride == bytes(); }
  TW_HOST_DEVICE bool is_transposed() const { return !has_contiguous_rows() && row_stride == bytes(); }

  // Whether each row of a matrix is contiguous and starts on a multiple of `multiple` bytes, a power of two.
  TW_HOST_DEVICE bool rows_aligned(int multiple) const {
    return has_contiguous_rows() && ((reinterpret_cast<uintptr_t>(data) | row_stride) & (multiple - 1)) == 0;
  }

  // What the address and the length of every row are multiples of: 32, 16, 8 or 4 bytes, else 1.
  TW_HOST_DEVICE int alignment() const {
    if (!data) return kSectorBytes;
    const uint64_t bits = reinterpret_cast<uintptr_t>(data) | (layers > 1 ? layer_stride : 0) |
                          (rows > 1 ? row_stride : 0) | cols * bytes() | kSectorBytes;
    return has_contiguous_rows() && bits % 4 == 0 ? bits & -bits : 1;
  }

  TW_HOST_DEVICE char* offset_by(int64_t offset) const { return data ? data + offset : nullptr; }
};

// At a row and a column, or a layer, a row and a column.
template <class T, class... Index>
TW_HOST_DEVICE T& element(const TensorView& view, Index... index) {
  return *reinterpret_cast<T*>(view.at(index...));
}

// Of a matrix whose dtype is known only at run time. An absent one holds ones, and takes no stores.
template <class Real>
TW_HOST_DEVICE Real weight_at(const TensorView& view, int64_t row, int64_t col = 0) {
  if (!view.data) return 1;
  char* const address = view.at(row, col);
  return with_real_dtype(view.dtype, [&]<DType kDType>() -> Real { return load_element<kDType>(address); });
}

template <class Real>
TW_HOST_DEVICE void set_weight(const TensorView& view, int64_t row, int64_t col, Real value) {
  if (view.data) with_real_dtype(view.dtype, [&]<DType kDType>() { store_element<kDType>(view.at(row, col), value); });
}

// Returns a pointer to global memory whose origin the compiler forgets. It would otherwise derive each nearby address
// from the tensor's start again, in 64-bit products.
TW_HOST_DEVICE char* as_base_address(char* address) {
#if defined(__CUDA_ARCH__)
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// The same, and the compiler may not put off working it out past a wait.
TW_HOST_DEVICE char* computed_here(char* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("" : "+l"(address));
#endif
  return as_base_address(address);
}

// The part of one matrix that starts at `corner`. Either size may be zero or less.
struct Window {
  char* corner;
  int64_t row_stride;
  int64_t col_stride;
  int rows;
  int cols;

  TW_HOST_DEVICE char* at(int row, int col) const { return corner + row * row_stride + col * col_stride; }

  TW_HOST_DEVICE Window from(int row, int col) const {
    return {as_base_address(at(row, col)), row_stride, col_stride, rows - row, cols - col};
  }
};

}  // namespace tilewright
