// What the FP8 and MXFP8 operators share: formats and scales.
#pragma once

#include <cmath>

#include "kernels/fp8/config.h"
#include "ops/activations.h"
#include "ops/call.h"

namespace tilewright::ops {

inline ScalarType fp8_dtype(OptionalType dtype) { return dtype.value_or(ScalarType::Float8_e4m3fn); }

inline Sizes scale_shape(Sizes sizes, fp8::Block block) {
  int64_t &rows = sizes.end()[-2], &cols = sizes.end()[-1];
  if (block == fp8::Block::kSquare) rows = ceil_div(rows, fp8::kBlockSize);
  cols = block == fp8::Block::kLine ? 1 : ceil_div(cols, fp8::kBlockSize);
  return sizes;
}

class Fp8Call : public Call {
 public:
  using Call::Call;

  DType format(const char* name, ScalarType type) const {
    if (const auto known = known_dtype(type); known && element_bytes(*known) == 1) return *known;
    fail(name, " must be float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or float8_e5m2fnuz, got ", dtype_text(type));
  }

  ScaleRule rule(ScalarType dtype, int64_t margin, bool power_of_two) const {
    constexpr int kMaxMargin = 100;  // keeps the target a normal float, and so exact
    if (margin < -kMaxMargin || margin > kMaxMargin) {
      fail("margin must be within ", -kMaxMargin, "..", kMaxMargin, ", got ", margin);
    }
    return {std::ldexp(largest_value(format("dtype", dtype)), -margin), power_of_two};
  }

  // A tensor of one float32.
  float* scalar(const Argument& argument, Access access = Access::kRead) {
    dtype(argument, ScalarType::Float);
    if (argument.tensor.numel() != 1) {
      fail(argument, " must have one element, got shape ", shape_text(argument.tensor.sizes()));
    }
    use(argument, access);
    return data_of<float>(argument.tensor);
  }

  float* scalar(const char* name, const OptionalTensor& tensor, Access access = Access::kRead) {
    return tensor ? scalar({name, *tensor}, access) : nullptr;
  }

  Tensor empty_block_scales(const Sizes& sizes, fp8::Block block) const {
    return allocator.of(ScalarType::Float).shaped(scale_shape(sizes, block), block == fp8::Block::kRun);
  }

  // What cast_per_tensor leaves. The amax is of the finite values, and must start from zero.
  struct TensorScales {
    float *amax, *scale_inv, *scale, *kept;
  };

  // The first pass finds the amax, and casts too if there is a guess at the scale. The second casts with the right
  // scale, or returns at once if the guess was good.
  void cast_per_tensor(fp8::Cast cast, const float* guess, const ScaleRule& rule, const TensorScales& scales) {
    fp8::Cast measure = cast;
    if (!guess) measure.operands.out = measure.operands.out_t = {};
    measure.operands.scale = guess;
    measure.operands.amax = scales.amax;
    cast.operands.scale = scales.scale;
    if (guess) cast.options.noop = scales.kept;
    fp8::Cast& without_sums = guess ? cast : measure;
    without_sums.options.mode = fp8::Mode::kScale;
    without_sums.column_sums = {};
    run(measure);
    run(fp8::ScaleChoice{scales.amax, guess, cast.options.format, rule, scales.scale, scales.scale_inv, scales.kept});
    run(cast);
  }
};

}  // namespace tilewright::ops
