// Where the elements of a stack of matrices lie. Its sizes and element type are known from elsewhere.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// Memory is written in sectors. One that a store covers in part costs about as much as three whole ones.
inline constexpr int kSectorBytes = 32;

// Strides are in bytes. An absent tensor has no data.
struct Plane {
  char* data;
  int64_t row_stride;
  int64_t col_stride;
  int64_t layer_stride;

  TW_HOST_DEVICE char* at(int64_t layer, int64_t row, int64_t col) const {
    return data + layer * layer_stride + row * row_stride + col * col_stride;
  }

  TW_HOST_DEVICE float& float_at(int64_t layer, int64_t row, int64_t col) const {
    return *reinterpret_cast<float*>(at(layer, row, col));
  }

  TW_HOST_DEVICE Plane transposed() const { return {data, col_stride, row_stride, layer_stride}; }
};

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
