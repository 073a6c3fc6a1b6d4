// Weights of two bits: packing, unpacking and their GEMM with activations.
#pragma once

#include "core/index_view.h"
#include "core/tensor_view.h"
#include "kernels/common/digits.h"
#include "kernels/ternary/format.h"
#include "runtime/gpu.h"

namespace tilewright::ternary {

// These keep sizes and offsets within a row in 32 bits.
inline constexpr int64_t kMaxRows = INT32_MAX / 2;
inline constexpr int64_t kMaxCols = 1 << 24;

struct Quantize {
  TensorView weight;
  Packed out;

  bool empty() const { return weight.empty(); }
};

// out[i] = packed[ids[i], first_col:first_col + cols], or NaN where there is no such row.
struct Dequantize {
  Packed packed;
  IndexView ids;
  int64_t first_col;  // this and the columns of `out` are multiples of kHalfwordCodes
  TensorView out;     // contiguous

  bool empty() const { return out.empty(); }
};

// out = x @ packed^T + bias, for a problem that config.h does not send through dequantised slabs.
struct Linear {
  TensorView x;  // each row is contiguous, from a multiple of 16 bytes
  Packed packed;
  TensorView bias;            // one row, or absent
  char* out;                  // contiguous
  bool frozen = false;        // no kernel in flight writes the weights, as in a loaded model
  char* digits = nullptr;     // of the one token, for the weights' format, or null
  TensorView following = {};  // the bytes of the weights that the model reads next, if they are known

  bool empty() const { return x.rows == 0 || packed.rows == 0; }
  TW_HOST_DEVICE int64_t tokens() const { return x.rows; }
  template <DType kDType>
  TW_HOST_DEVICE float bias_of(int64_t row) const {
    return bias.data ? load_element<kDType>(bias.at(0, 0, row)) : 0;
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
