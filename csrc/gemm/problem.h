// Grouped GEMMs. The rows of outputs are contiguous; every other operand may have any strides.
#pragma once

#include <vector>

#include "core/matrix.h"
#include "runtime/gpu.h"

namespace tilewright::gemm {

inline constexpr int64_t kMaxGroups = int64_t{1} << 20;

// The `ptr` argument: group g holds rows [ptr[g], ptr[g + 1]).
struct Offsets {
  const void* data = nullptr;
  int64_t stride = 1;
  int groups = 0;
  bool is_int64 = true;

  TW_HOST_DEVICE int64_t operator[](int index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index * stride]
                    : static_cast<const int32_t*>(data)[index * stride];
  }

  // Whether the entry lies within 0..rows and is not below the one before it.
  TW_HOST_DEVICE bool entry_valid(int index, int64_t rows) const {
    const int64_t value = (*this)[index];
    const int64_t previous = (*this)[index > 0 ? index - 1 : 0];
    return (value >= 0) & (value >= previous) & (value <= rows);
  }
};

// out[rows of g] = inputs[rows of g] @ weights[g] + bias[g]; other rows are zero.
// The forward pass and, with transposed weights, the input gradient.
struct SegmentGemm {
  Offsets ptr;
  Matrix inputs;        // [M, K]
  MatrixStack weights;  // [G, K, N]
  Matrix bias;          // [G, N] or absent
  Matrix out;           // [M, N]
  bool allow_tf32 = false;
};

// out[g] = left[rows of g]^T @ right[rows of g]: the weight gradient.
struct SegmentWgrad {
  Offsets ptr;
  Matrix left;      // [M, K]
  Matrix right;     // [M, N]
  MatrixStack out;  // [G, K, N]
  bool allow_tf32 = false;
};

// Both gradients at once. The first's inputs are the output gradient, which is also one operand of the second.
struct SegmentBackward {
  SegmentGemm input_gradient;
  SegmentWgrad weight_gradient;
  bool grad_is_left = false;
};

// out[g] = the sum of values[rows of g]: the bias gradient.
struct SegmentSum {
  Offsets ptr;
  Matrix values;    // [M, N]
  MatrixStack out;  // [G, 1, N]
};

// out = a @ b + bias.
struct Gemm {
  Matrix a;     // [M, K]
  Matrix b;     // [K, N]
  Matrix bias;  // [1, N] or absent
  Matrix out;   // [M, N]
};

// At least one GEMM, all of one dtype.
struct GroupedGemm {
  std::vector<Gemm> gemms;
  bool allow_tf32 = false;
};

// These take a valid `ptr`.
void run_on_cpu(const SegmentGemm& problem);
void run_on_cpu(const SegmentWgrad& problem);
void run_on_cpu(const SegmentBackward& problem);
void run_on_cpu(const SegmentSum& problem);
void run_on_cpu(const GroupedGemm& problem);

// These answer a bad `ptr` with an output of NaN.
void run_on_gpu(const SegmentGemm& problem, Gpu& gpu);
void run_on_gpu(const SegmentWgrad& problem, Gpu& gpu);
void run_on_gpu(const SegmentBackward& problem, Gpu& gpu);
void run_on_gpu(const SegmentSum& problem, Gpu& gpu);
void run_on_gpu(const GroupedGemm& problem, Gpu& gpu);

}  // namespace tilewright::gemm
