// The FP8 family's problems, on plain pointers.
#pragma once

#include <bit>
#include <vector>

#include "kernels/common/casts.h"
#include "kernels/fp8/tile.h"
#include "runtime/gpu.h"

namespace tilewright::fp8 {

// Any cast, transpose or amax of one tensor. The back end supplies `partial_sums` and `maxima`.
struct Cast {
  Options options;
  Operands operands;
  TensorView column_sums = {};

  bool empty() const { return operands.x.empty() && !column_sums.data; }

  // These two lack their outputs. In the first, an infinity becomes NaN.
  static Cast of_tensor(const TensorView& x, DType format, const TensorView& column_sums) {
    Cast cast{};
    cast.options.mode = column_sums.data ? Mode::kSums : Mode::kScale;
    cast.options.input = x.dtype;
    cast.options.format = format;
    cast.options.infinity_is_nan = true;
    cast.operands.x = x;
    cast.column_sums = column_sums;
    return cast;
  }

  static Cast of_blocks(const TensorView& x, DType format, Block block, const ScaleRule& rule) {
    Cast cast{};
    cast.options.mode = Mode::kBlocks;
    cast.options.input = x.dtype;
    cast.options.format = format;
    cast.options.block = block;
    cast.options.rule = rule;
    cast.operands.x = x;
    return cast;
  }
};

// Mode::kScale on tensors of one dtype, none of them empty.
struct CastBatch {
  Options options;
  std::vector<Operands> operands;

  bool empty() const { return operands.empty(); }
};

struct Dequantize {
  static constexpr int kWhole = 62;  // a shift that makes every index 0

  TensorView data;
  TensorView scale_inv;  // of element (row, col): at (row >> row_shift, col >> col_shift)
  int row_shift;
  int col_shift;
  TensorView out;  // contiguous

  bool empty() const { return out.empty(); }

  static Dequantize of_blocks(const TensorView& data, const TensorView& scale_inv, Block block, const TensorView& out) {
    constexpr int kShift = std::countr_zero(unsigned{kBlockSize});
    return {data, scale_inv, block == Block::kSquare ? kShift : 0, block == Block::kLine ? kWhole : kShift, out};
  }
};

struct ScalesFromAmax {
  TensorView amax;
  ScaleRule rule;
  float* scales;

  TW_HOST_DEVICE void compute(int64_t index) const {
    scales[index] = rule(element<float>(amax, index / amax.cols, index % amax.cols));
  }
  TW_HOST_DEVICE int64_t count() const { return amax.rows * amax.cols; }
  bool empty() const { return amax.empty(); }
};

// Keeps the scale that a cast has guessed if it suits the amax that the cast has found, and else takes the amax's own.
struct ScaleChoice {
  const float* amax;
  const float* guess;  // or null. 1, the scale of no amax at all, is no guess either.
  DType format;
  ScaleRule rule;
  float* scale;
  float* scale_inv;
  float* kept;  // 1 or 0: the `noop` of the cast that would redo the work

  TW_HOST_DEVICE bool suits(float guessed) const {
    // Saturating by so little costs no more than rounding does.
    constexpr float kOvershoot = 1 + 1 / 32.f;
    // 3 of E4M3's 15 bits of range may go unused, or 6 of E5M2's 30.
    const float waste = layout_of(format).mantissa_bits == 3 ? 8 : 64, scaled = *amax * guessed;
    return guessed != 1 && scaled >= rule.target / waste &&
           scaled <= larger(rule.target, largest_value(format)) * kOvershoot;
  }

  TW_HOST_DEVICE void compute() const {
    const bool keeps = guess && suits(*guess);
    const float chosen = keeps ? *guess : rule(*amax);
    *scale = chosen;
    *scale_inv = 1 / chosen;
    *kept = keeps;
  }
};

struct StridedFloats {
  float* data;
  int64_t stride;

  TW_HOST_DEVICE float& operator[](int64_t index) const { return data[index * stride]; }
};

// The delayed-scaling state of `count` tensors.
struct ScalingState {
  int count;
  int history_length;
  StridedFloats amax;
  StridedFloats scale;
  StridedFloats scale_inv;  // optional
  StridedFloats newest;     // of each history
  int64_t age_stride;

  TW_HOST_DEVICE StridedFloats history(int index) const { return {&newest[index], age_stride}; }

  // `largest` is the bits of the history's largest magnitude.
  TW_HOST_DEVICE void set_scale(int index, uint32_t largest, const ScaleRule& rule) const {
    if (is_positive_and_finite(from_bits(largest))) scale[index] = rule(from_bits(largest));
    if (scale_inv.data) scale_inv[index] = 1 / scale[index];
  }
};

struct ScaleUpdate {
  std::vector<ScalingState> states;
  ScaleRule rule;
};

template <class Body>
void with_tile_dtype(DType dtype, Body&& body) {
  with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kByte>(dtype, body);
}

void run_on_cpu(const Cast& problem);
void run_on_cpu(const CastBatch& problem);
void run_on_cpu(const Dequantize& problem);
void run_on_cpu(const ScalesFromAmax& problem);
void run_on_cpu(const ScaleChoice& problem);
void run_on_cpu(const ScaleUpdate& problem);

void run_on_gpu(const Cast& problem, Gpu& gpu);
void run_on_gpu(const CastBatch& problem, Gpu& gpu);
void run_on_gpu(const Dequantize& problem, Gpu& gpu);
void run_on_gpu(const ScalesFromAmax& problem, Gpu& gpu);
void run_on_gpu(const ScaleChoice& problem, Gpu& gpu);
void run_on_gpu(const ScaleUpdate& problem, Gpu& gpu);

}  // namespace tilewright::fp8
