// What the FP8 operators share: one call's arguments, checked and turned into the kernels' views.
#pragma once

#include <cmath>

#include "kernels/fp8/fp8.h"
#include "ops/executor.h"
#include "ops/overlap.h"
#include "ops/planes.h"

namespace tilewright::ops {

using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;

inline Sizes sizes_of(const Tensor& tensor) { return Sizes(tensor.sizes().begin(), tensor.sizes().end()); }

inline ScalarType fp8_dtype(std::optional<ScalarType> dtype) { return dtype.value_or(ScalarType::Float8_e4m3fn); }

inline Activation parse_activation(const Checks& check, const std::string& name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  check.fail("activation must be relu, silu, gelu or gelu_tanh, got '", name, "'");
}

class Fp8Call : public Checks {
 public:
  // `model` sets the call's device.
  Fp8Call(const char* op, const Argument& model) : Checks{op}, model_(model) { known_device(model); }

  Element element(const Argument& argument) const { return element(argument, argument.tensor.scalar_type()); }

  template <class Name>
  Element element(const Name& name, ScalarType type) const {
    if (type == ScalarType::BFloat16) return Element::kBFloat16;
    if (type == ScalarType::Half) return Element::kFloat16;
    if (type == ScalarType::Float) return Element::kFloat32;
    fail(name, " must be bfloat16, float16 or float32, got ", dtype_text(type));
  }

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

  // Leading dimensions that cannot be joined in place are copied, as `reshape` would.
  Flat input(const Argument& argument, Flatten form = Flatten::kToMatrix) {
    use(argument, Access::kRead);
    const Flat flat = as_flat(argument.tensor, form);
    return flat.in_place ? flat : as_flat(copies_.emplace_back(torch::stable::contiguous(argument.tensor)), form);
  }

  // A tensor of the caller's to write.
  Flat output(const Argument& argument, ScalarType type) {
    dtype(argument, type);
    use(argument, Access::kWrite);
    const Flat flat = as_flat(argument.tensor);
    const int64_t down = flat.plane.row_stride, across = flat.plane.col_stride;
    const bool distinct =
        (flat.rows <= 1 || down > 0) && across > 0 &&
        (flat.rows <= 1 || flat.cols <= 1 || down >= flat.cols * across || across >= flat.rows * down);
    if (argument.tensor.numel() > 0 && !(flat.in_place && distinct)) {
      fail(argument, " must be viewable as a matrix whose elements do not overlap, got shape ",
           shape_text(argument.tensor.sizes()), " and strides ", shape_text(argument.tensor.strides()));
    }
    return flat;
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

  Allocator allocator(ScalarType type) const { return Allocator::like(model_.tensor).of(type); }

  template <class Problem>
  void run(const Problem& problem) {
    overlap_.verify(*this);
    Executor(op, model_.tensor).run(problem);
  }

 private:
  void use(const Argument& argument, Access access) {
    device(argument, model_);
    overlap_.add(argument, access);
  }

  Argument model_;
  OverlapCheck overlap_;
  Tensors copies_;
};

inline fp8::Operands operands_of(const Flat& x) {
  fp8::Operands operands{};
  std::tie(operands.layers, operands.rows, operands.cols, operands.x) = std::tie(x.layers, x.rows, x.cols, x.plane);
  return operands;
}

// What _fp8_pin_candidate has set on this thread.
inline thread_local int pinned_candidate = fp8::kUnpinned;

}  // namespace tilewright::ops
