// The GEMM problems: dense, M-grouped (segments), K-grouped (weight gradients) and lists. The rows of outputs are
// contiguous; every other operand may have any strides.
#pragma once

#include <algorithm>
#include <vector>

#include "core/index_view.h"
#include "core/tensor_view.h"
#include "runtime/gpu.h"

namespace tilewright::gemm {

inline constexpr int64_t kMaxGroups = int64_t{1} << 20;

// out[rows of g] = inputs[rows of g] @ weights[g] + bias[g]; other rows are zero.
// The forward pass and, with transposed weights, the input gradient.
struct SegmentGemm {
  Offsets ptr;
  TensorView inputs;   // [M, K]
  TensorView weights;  // [G, K, N]
  TensorView bias;     // [G, N] or absent
  TensorView out;      // [M, N]
  bool allow_tf32 = false;

  bool empty() const { return out.empty(); }
};

// One group, in which a row's bits depend neither on the other rows nor on their number. On a GPU that holds for any
// SegmentGemm: the number of rows chooses only among kernels that sum K alike.
struct BatchInvariantGemm : SegmentGemm {};

// A SegmentGemm in E4M3, with a scale for each kScaleBlock of a row and each such square of the
// weights.
struct Fp8SegmentGemm : SegmentGemm {
  TensorView input_scales;   // [M, ceil(K / 128)]
  TensorView weight_scales;  // [G, ceil(K / 128), ceil(N / 128)]
};

inline constexpr int kScaleBlock = 128;

// out = (inputs * input_scales) @ (weights * weight_scales)^T + bias. TMA can read all three matrices.
struct Fp8Gemm : HopperOnly {
  TensorView inputs;         // [M, K] in E4M3 or E5M2
  TensorView weights;        // [N, K] in E4M3
  TensorView input_scales;   // [M, 1]: contiguous, or one for all
  TensorView weight_scales;  // [N, 1]
  TensorView bias;           // [1, N] or absent
  TensorView out;
  bool precise;  // whether the sums are in float32. It takes no bias; without it, the inputs are E4M3.
};

// out[g] = left[rows of g]^T @ right[rows of g]: the weight gradient.
struct SegmentWgrad {
  Offsets ptr;
  TensorView left;   // [M, K]
  TensorView right;  // [M, N]
  TensorView out;    // [G, K, N]
  bool allow_tf32 = false;

  bool empty() const { return out.empty(); }
};

// The transpose of some groups' rows in E4M3, with a scale for each kScaleBlock of a column. Each group starts on a
// block of its own, and its last block is filled with zeros. Some blocks belong to no group, and are never written.
struct Fp8Columns {
  TensorView codes;   // [cols, blocks * kScaleBlock]
  TensorView scales;  // [cols, blocks]

  // It needs no prefix sum. The first group starts at row 0.
  TW_HOST_DEVICE static int first_block(int first_row, int group) { return first_row / kScaleBlock + group; }
  static int64_t blocks_for(int64_t rows, int groups) { return rows / kScaleBlock + groups; }

  struct Rows {
    int first;
    int count;  // 0 or less in a block of no group
  };

  TW_HOST_DEVICE static Rows rows_of(const Offsets& ptr, int block) {
    int group = 0;
    for (int above = ptr.groups(); above - group > 1;) {
      const int middle = (group + above) / 2;
      (first_block(ptr[middle], middle) <= block ? group : above) = middle;
    }
    const int begin = ptr[group], first = begin + (block - first_block(begin, group)) * kScaleBlock;
    return {first, at_most(ptr[group + 1] - first, kScaleBlock)};
  }

  // A group's blocks.
  TW_HOST_DEVICE Fp8Columns of_group(const Offsets& ptr, int group) const {
    const int64_t first = first_block(ptr[group], group), count = ceil_div(ptr[group + 1] - ptr[group], kScaleBlock);
    return {codes.slice_cols(first * kScaleBlock, count * kScaleBlock), scales.slice_cols(first, count)};
  }
};

// A SegmentWgrad of `rows` rows in all. Its `ptr` is valid, and no group is split over blocks.
struct Fp8SegmentWgrad {
  Offsets ptr;
  int64_t rows;
  Fp8Columns left;
  Fp8Columns right;
  TensorView out;

  bool empty() const { return out.empty(); }
};

// Row i is values[indices[i]], or zeros for a negative index. Without `indices` it is values[i].
struct GatheredRows {
  TensorView values;
  const int32_t* indices = nullptr;
};

// out[g] = left[rows of g]^T @ right[rows of g], or with `transposed` its transpose.
struct GatheredWgrad : HopperOnly {
  Offsets ptr;
  TensorView left;
  GatheredRows right;
  TensorView out;
  bool transposed;
};

// Both gradients at once. The first's inputs are the output gradient, which is also one operand of the second.
struct SegmentBackward : HopperOnly {
  SegmentGemm input_gradient;
  SegmentWgrad weight_gradient;
  bool grad_is_left = false;
};

// out[g] = the sum of values[rows of g]: the bias gradient.
struct SegmentSum {
  Offsets ptr;
  TensorView values;  // [M, N]
  TensorView out;     // [G, N]

  bool empty() const { return out.empty(); }
};

// out = a @ b + bias.
struct Gemm {
  TensorView a;     // [M, K]
  TensorView b;     // [K, N]
  TensorView bias;  // [1, N] or absent
  TensorView out;   // [M, N]

  SegmentGemm as_one_segment() const { return {Offsets::one_group(a.rows), a, b, bias, out}; }
};

// Some of a group's rows, as a GEMM of their own.
TW_HOST_DEVICE Gemm rows_of(const SegmentGemm& problem, int group, int64_t begin, int64_t rows) {
  return {problem.inputs.slice_rows(begin, rows), problem.weights[group], problem.bias.slice_rows(group, 1),
          problem.out.slice_rows(begin, rows)};
}

// Their share of a weight gradient.
TW_HOST_DEVICE Gemm sum_of(const TensorView& left, const TensorView& right, int64_t begin, int64_t rows,
                           const TensorView& out) {
  return {left.slice_rows(begin, rows).transposed(), right.slice_rows(begin, rows), {}, out};
}

// At least one GEMM, all of one dtype.
struct GroupedGemm {
  std::vector<Gemm> gemms;
  bool allow_tf32 = false;

  bool empty() const {
    return std::ranges::all_of(gemms, [](const Gemm& gemm) { return gemm.out.empty(); });
  }
};

// These take a valid `ptr`.
inline void zero_unowned_rows(const SegmentGemm& problem) {
  const TensorView& out = problem.out;
  std::fill(out.data, out.at(problem.ptr[0], 0), 0);
  std::fill(out.at(problem.ptr[problem.ptr.groups()], 0), out.at(out.rows, 0), 0);
}

// By ATen, or under batch invariance by the kernel whose rows keep their bits.
void multiply_rows_on_cpu(const Gemm& gemm);

void run_on_cpu(const SegmentGemm& problem);
void run_on_cpu(const BatchInvariantGemm& problem);
void run_on_cpu(const SegmentWgrad& problem);
void run_on_cpu(const Fp8SegmentGemm& problem);
void run_on_cpu(const Fp8SegmentWgrad& problem);
void run_on_cpu(const Gemm& problem);
void run_on_cpu(const SegmentSum& problem);
void run_on_cpu(const GroupedGemm& problem);

// These answer a bad `ptr` with an output of NaN.
void run_on_gpu(const SegmentGemm& problem, Gpu& gpu);
void run_on_gpu(const SegmentWgrad& problem, Gpu& gpu);
void run_on_gpu(const GatheredWgrad& problem, Gpu& gpu);
void run_on_gpu(const SegmentBackward& problem, Gpu& gpu);
void run_on_gpu(const Fp8Gemm& problem, Gpu& gpu);
void run_on_gpu(const Fp8SegmentGemm& problem, Gpu& gpu);
void run_on_gpu(const Fp8SegmentWgrad& problem, Gpu& gpu);
void run_on_gpu(const Gemm& problem, Gpu& gpu);
void run_on_gpu(const SegmentSum& problem, Gpu& gpu);
void run_on_gpu(const GroupedGemm& problem, Gpu& gpu);

}  // namespace tilewright::gemm
