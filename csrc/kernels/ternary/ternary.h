// Weights of two bits: packing, unpacking and their GEMM with activations.
#pragma once

#include "core/plane.h"
#include "kernels/ternary/format.h"
#include "runtime/gpu.h"

namespace tilewright::ternary {

// These keep sizes and offsets within a row in 32 bits.
inline constexpr int64_t kMaxRows = INT32_MAX / 2;
inline constexpr int64_t kMaxCols = 1 << 24;

struct Quantize {
  Element element;
  Plane weight;
  Packed out;
};

// Which rows to read. Without data, all in order.
struct RowIds {
  const void* data;
  bool is_int64;

  TW_HOST_DEVICE int64_t operator[](int64_t index) const {
    if (!data) return index;
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// out[i] = packed[ids[i], first_col:first_col + cols], or NaN where there is no such row.
struct Dequantize {
  Packed packed;
  RowIds ids;
  int64_t rows;
  int64_t first_col;  // this and `cols` are multiples of kHalfwordCodes
  int64_t cols;
  Element element;
  char* out;  // contiguous
};

// out = x @ packed^T + bias, for a problem that config.h does not send through dequantised slabs.
struct Linear {
  Element element;
  int64_t tokens;
  Plane x;  // each row is contiguous, from a multiple of 16 bytes
  Packed packed;
  Plane bias;           // one row, or absent
  char* out;            // contiguous
  int pinned_row_tile;  // of the mat-vec, in place of the planner's; or 0

  template <Element kElement>
  TW_HOST_DEVICE float bias_of(int64_t row) const {
    return bias.data ? load_element<kElement>(bias.at(0, 0, row)) : 0;
  }

  TW_HOST_DEVICE char* out_at(int64_t token, int64_t row, int bytes) const {
    return out + (token * packed.rows + row) * bytes;
  }
};

void run_on_cpu(const Quantize& problem);
void run_on_cpu(const Dequantize& problem);
void run_on_cpu(const Linear& problem);

void run_on_gpu(const Quantize& problem, Gpu& gpu);
void run_on_gpu(const Dequantize& problem, Gpu& gpu);
void run_on_gpu(const Linear& problem, Gpu& gpu);

}  // namespace tilewright::ternary
