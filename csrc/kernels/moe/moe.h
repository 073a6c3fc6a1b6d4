// The steps of a mixture-of-experts layer beside its plain GEMMs. A slot is one of a token's k choices, and a row
// is a slot's place in the order of the experts. Rows of matrices are contiguous, except in `weights` and biases.
#pragma once

#include "core/fp8.h"
#include "core/gating.h"
#include "gemm/problem.h"

namespace tilewright::moe {

inline constexpr int kMaxExperts = 8192;  // the sort keeps a counter for each in shared memory

// Where each row comes from.
struct Sources {
  static constexpr int kNone = -1, kSeveral = -2;

  int32_t* tokens = nullptr;
  TensorView weights;  // [rows, 1] in the accumulator's dtype, or absent
};

// Orders the slots by expert, and within one by their number. Those with no expert get position kNone or kBad, and
// leave the last rows without a source.
struct Sort {
  IndexView experts;
  int expert_count;
  TensorView weights;  // [T, k] in any dtype, for sources.weights
  int32_t* ptr;        // [E + 1]
  int32_t* positions;  // [T, k]
  Sources sources;
};

// The sources of `rows` rows, from the position of each slot. On the CPU no two may be equal.
struct FindSources {
  IndexView positions;
  TensorView weights;
  int64_t rows;
  Sources sources;

  bool empty() const { return rows == 0; }
};

// out[row] = values[its token] times its weight, if there are weights. No source gives zeros, and several NaN.
struct Gather {
  TensorView values;
  Sources sources;
  TensorView out;

  bool empty() const { return out.empty(); }
};

// out[t] = the sum over j of weights[t, j] * rows[positions[t, j]]. A GPU answers a bad position with NaN.
struct Combine {
  TensorView rows;
  IndexView positions;
  TensorView weights;  // or absent
  TensorView out;

  bool empty() const { return out.empty(); }
};

// out[t, j] = dot(grad[t], table[entries[t, j]]) + the sum of dots[positions[t, j]]. Either term may be absent.
struct SlotDots {
  TensorView grad;
  TensorView table;
  IndexView entries;
  TensorView dots;  // in the accumulator's dtype
  IndexView positions;
  TensorView out;  // [T, k] in any dtype

  bool empty() const { return positions.size() == 0; }
};

// `first` is the first GEMM's result, [rows, 2I]: the gates and the up projections.
struct Gate {
  Gating gating;
  TensorView first;
  TensorView activated;  // [rows, I]

  bool empty() const { return first.empty(); }
};

// The gradient of `activated` comes without the row's weight. Its dot product with `activated` is then the weight's
// gradient, and the second GEMM need not be kept.
struct GateBackward {
  Gating gating;
  TensorView first;
  TensorView row_weights;
  TensorView grad_first;
  TensorView weighted;  // [rows, I]: holds that gradient before, and `activated` times the row's weight after
  TensorView dots;      // [rows, ceil(I / kDotCols)]: that dot product, in parts

  bool empty() const { return first.empty(); }
};

inline constexpr int kDotCols = 64;

// Scales are powers of two, so that a value rounds alike in both casts.
inline constexpr DType kCastFormat = DType::kE4M3;
inline constexpr ScaleRule kCastRule{largest_value(kCastFormat), true};

// Sorted rows with a scale for each 128 of a row, or of an expert's column, or both. Their length is a multiple of 16.
// Rows of no expert are left as they are.
struct RowCasts {
  TensorView codes;          // or absent
  TensorView scales;         // [rows, ceil(cols / 128)], each the inverse
  gemm::Fp8Columns columns;  // or absent
};

// The rows start on multiples of 16 bytes.
struct CastRows {
  Offsets ptr;
  int64_t blocks;  // of gemm::Fp8Columns
  gemm::GatheredRows rows;
  RowCasts out;

  bool empty() const { return ptr.groups() == 0 || !(out.codes.data || out.columns.codes.data); }
  TW_HOST_DEVICE int source_of(int row) const { return rows.indices ? rows.indices[row] : row; }
};

// ---- Several steps in one of Hopper's kernels, where config.h allows it

// The first GEMM and its Gate. `gate.first` may be absent. Here and next, the weights are transposed if the gate is
// interleaved, and else they are not.
struct GatedGemm : HopperOnly {
  Offsets ptr;
  gemm::GatheredRows inputs;
  TensorView weights;
  TensorView bias;
  Gate gate;

  int64_t rows() const { return gate.activated.rows; }
  int64_t cols() const { return paired_cols(gate.activated.cols); }
  // The gate's 64 columns and their up projections make one block's 128.
  static int64_t paired_cols(int64_t inner) { return 2 * round_up(inner, 64); }
};

// The GEMM of the output's gradient and `down`, which goes straight into a GateBackward.
struct GatedGradient : HopperOnly {
  Offsets ptr;
  gemm::GatheredRows inputs;
  TensorView weights;
  GateBackward gate;

  int64_t rows() const { return gate.weighted.rows; }
  int64_t cols() const { return gate.weighted.cols; }
};

// A Gate, and the casts of its input and its result.
struct CastGate : HopperOnly {
  Offsets ptr;
  int64_t blocks;
  Gating gating;
  TensorView first;
  RowCasts kept;
  RowCasts activated;
};

// A GateBackward from those kept rows, whose results are cast and not stored.
struct CastGateBackward : HopperOnly {
  Offsets ptr;
  int64_t blocks;
  Gating gating;
  RowCasts kept;
  TensorView grad;
  TensorView row_weights;
  TensorView dots;
  RowCasts grad_first;
  RowCasts weighted;
};

void run_on_cpu(const Sort& problem);
void run_on_cpu(const FindSources& problem);
void run_on_cpu(const Gather& problem);
void run_on_cpu(const Combine& problem);
void run_on_cpu(const SlotDots& problem);
void run_on_cpu(const Gate& problem);
void run_on_cpu(const GateBackward& problem);
void run_on_cpu(const CastRows& problem);

void run_on_gpu(const Sort& problem, Gpu& gpu);
void run_on_gpu(const FindSources& problem, Gpu& gpu);
void run_on_gpu(const Gather& problem, Gpu& gpu);
void run_on_gpu(const Combine& problem, Gpu& gpu);
void run_on_gpu(const SlotDots& problem, Gpu& gpu);
void run_on_gpu(const Gate& problem, Gpu& gpu);
void run_on_gpu(const GateBackward& problem, Gpu& gpu);
void run_on_gpu(const CastRows& problem, Gpu& gpu);
void run_on_gpu(const CastGate& problem, Gpu& gpu);
void run_on_gpu(const CastGateBackward& problem, Gpu& gpu);
void run_on_gpu(const GatedGemm& problem, Gpu& gpu);
void run_on_gpu(const GatedGradient& problem, Gpu& gpu);

}  // namespace tilewright::moe
