// What the FP8 and MXFP8 operators share: formats and scales.
#pragma once

#include <cmath>

#include "core/fp8.h"
#include "ops/activations.h"
#include "ops/call.h"

namespace tilewright::ops {

inline ScalarType fp8_dtype(OptionalType dtype) { return dtype.value_or(ScalarType::Float8_e4m3fn); }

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
};

}  // namespace tilewright::ops
