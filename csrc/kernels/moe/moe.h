// The steps of a mixture-of-experts layer beside its plain GEMMs. A slot is one of a token's k choices, and a row
// is a slot's place in the order of the experts. Rows of matrices are contiguous, except in `weights` and biases.
#pragma once

#include "core/fp8.h"
#include "core/plane.h"
#include "gemm/problem.h"
#include "kernels/moe/gating.h"

namespace tilewright::moe {

inline constexpr int kMaxExperts = 8192;  // the sort keeps a counter for each in shared memory
inline constexpr int64_t kMaxRows = (int64_t{1} << 31) - (1 << 20);

// An integer for each slot, [T, k].
struct Indices {
  const void* data = nullptr;
  int64_t tokens = 0;
  int per_token = 0;
  int64_t token_stride = 0;
  int64_t choice_stride = 0;
  bool is_int64 = false;

  TW_HOST_DEVICE int slots() const { return static_cast<int>(tokens * per_token); }

  // An entry of -1 or of its bound names nothing. Any other out of range is a mistake, which a GPU answers with NaN.
  static constexpr int kNone = -1, kBad = -2;

  TW_HOST_DEVICE int64_t entry(int64_t token, int choice) const {
    const int64_t index = token * token_stride + choice * choice_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }

  // The entry if it is within 0..bound - 1, else kNone or kBad.
  TW_HOST_DEVICE int below(int64_t bound, int64_t token, int choice) const {
    const int64_t value = entry(token, choice);
    return value >= kNone && value < bound ? static_cast<int>(value) : value == bound ? kNone : kBad;
  }
};

// Where each row comes from.
struct Sources {
  static constexpr int kNone = -1, kSeveral = -2;

  int32_t* tokens = nullptr;
  Matrix weights;  // [rows, 1] in the accumulator's dtype, or absent
};

// Orders the slots by expert, and within one by their number. Those with no expert get position kNone or kBad, and
// leave the last rows without a source.
struct Sort {
  Indices experts;
  int expert_count;
  Matrix weights;      // [T, k] in any dtype, for sources.weights
  int32_t* ptr;        // [E + 1]
  int32_t* positions;  // [T, k]
  Sources sources;
};

// The sources of `rows` rows, from the position of each slot. On the CPU no two may be equal.
struct FindSources {
  Indices positions;
  Matrix weights;
  int64_t rows;
  Sources sources;
};

// out[row] = values[its token] times its weight, if there are weights. No source gives zeros, and several NaN.
struct Gather {
  Matrix values;
  Sources sources;
  Matrix out;
};

// out[t] = the sum over j of weights[t, j] * rows[positions[t, j]]. A GPU answers a bad position with NaN.
struct Combine {
  Matrix rows;
  Indices positions;
  Matrix weights;  // or absent
  Matrix out;
};

// out[t, j] = dot(grad[t], table[entries[t, j]]) + the sum of dots[positions[t, j]]. Either term may be absent.
struct SlotDots {
  Matrix grad;
  Matrix table;
  Indices entries;
  Matrix dots;  // in the accumulator's dtype
  Indices positions;
  Matrix out;  // [T, k] in any dtype
};

// `first` is the first GEMM's result, [rows, 2I]: the gates and then the up projections.
struct Gate {
  Gating gating;
  Matrix first;
  Matrix activated;  // [rows, I]
};

// The gradient of `activated` comes without the row's weight. Its dot product with `activated` is then the weight's
// gradient, and the second GEMM need not be kept.
struct GateBackward {
  Gating gating;
  Matrix first;
  Matrix row_weights;
  Matrix grad_first;
  Matrix weighted;  // [rows, I]: holds that gradient before, and `activated` times the row's weight after
  Matrix dots;      // [rows, ceil(I / kDotCols)]: that dot product, in parts
};

inline constexpr int kDotCols = 64;

// segment_matmul in E4M3, with a scale for each kScaleBlock of a row and each such square of the weights.
struct Fp8Gemm {
  gemm::Offsets ptr;
  Fp8 format;
  int64_t k;
  Plane inputs;         // [M, K]
  Plane input_scales;   // [M, ceil(K / 128)]
  Plane weights;        // [G, K, N]
  Plane weight_scales;  // [G, ceil(K / 128), ceil(N / 128)]
  Matrix out;
};

inline constexpr int kScaleBlock = 128;

void run_on_cpu(const Sort& problem);
void run_on_cpu(const FindSources& problem);
void run_on_cpu(const Gather& problem);
void run_on_cpu(const Combine& problem);
void run_on_cpu(const SlotDots& problem);
void run_on_cpu(const Gate& problem);
void run_on_cpu(const GateBackward& problem);
void run_on_cpu(const Fp8Gemm& problem);

void run_on_gpu(const Sort& problem, Gpu& gpu);
void run_on_gpu(const FindSources& problem, Gpu& gpu);
void run_on_gpu(const Gather& problem, Gpu& gpu);
void run_on_gpu(const Combine& problem, Gpu& gpu);
void run_on_gpu(const SlotDots& problem, Gpu& gpu);
void run_on_gpu(const Gate& problem, Gpu& gpu);
void run_on_gpu(const GateBackward& problem, Gpu& gpu);
void run_on_gpu(const Fp8Gemm& problem, Gpu& gpu);

// ---- Several steps in one of Hopper's kernels, where config.h allows it

// Row i is values[tokens[i]], or without `tokens` values[i].
struct RoutedRows {
  Matrix values;
  const int32_t* tokens = nullptr;
};

// The first GEMM and its Gate. `gate.first` may be absent.
struct GatedGemm {
  gemm::Offsets ptr;
  RoutedRows hidden;
  MatrixStack gate_up;
  Matrix bias;
  Gate gate;
};

// The GEMM of `grad` and `down`, which goes straight into a GateBackward.
struct GatedGradient {
  gemm::Offsets ptr;
  RoutedRows grad;
  MatrixStack down;
  GateBackward gate;
};

// out[g] = sorted[rows of g]^T @ routed[rows of g], or with `transposed` its transpose.
struct RoutedWgrad {
  gemm::Offsets ptr;
  Matrix sorted;
  RoutedRows routed;
  MatrixStack out;
  bool transposed;
};

void launch_sm90(const GatedGemm& problem, Gpu& gpu);
void launch_sm90(const GatedGradient& problem, Gpu& gpu);
void launch_sm90(const RoutedWgrad& problem, Gpu& gpu);
void launch_sm90(const Fp8Gemm& problem, Gpu& gpu);

}  // namespace tilewright::moe
