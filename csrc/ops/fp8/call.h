// What the FP8 and MXFP8 operators share: formats and scales.
#pragma once

#include <cmath>

#include "kernels/fp8/fp8.h"
#include "ops/activations.h"
#include "ops/call.h"

namespace tilewright::ops {

inline ScalarType fp8_dtype(std::optional<ScalarType> dtype) { return dtype.value_or(ScalarType::Float8_e4m3fn); }

class Fp8Call : public Call {
 public:
  using Call::Call;

  Fp8 format(const char* name, ScalarType type) const {
    if (type == ScalarType::Float8_e4m3fn) return Fp8::kE4M3;
    if (type == ScalarType::Float8_e5m2) return Fp8::kE5M2;
    if (type == ScalarType::Float8_e4m3fnuz) return Fp8::kE4M3Fnuz;
    if (type == ScalarType::Float8_e5m2fnuz) return Fp8::kE5M2Fnuz;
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
    return static_cast<float*>(const_cast<void*>(argument.tensor.const_data_ptr()));
  }

  float* scalar(const char* name, const OptionalTensor& tensor, Access access = Access::kRead) {
    return tensor ? scalar({name, *tensor}, access) : nullptr;
  }
};

inline fp8::Operands operands_of(const Flat& x) {
  fp8::Operands operands{};
  std::tie(operands.layers, operands.rows, operands.cols, operands.x) = std::tie(x.layers, x.rows, x.cols, x.plane);
  return operands;
}

// What _fp8_pin_candidate has set on this thread.
inline thread_local int pinned_candidate = fp8::kUnpinned;

}  // namespace tilewright::ops
