// One call's arguments, checked and turned into the kernels' views.
#pragma once

#include "core/element.h"
#include "ops/executor.h"
#include "ops/overlap.h"
#include "ops/planes.h"

namespace tilewright::ops {

using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;

inline Sizes sizes_of(const Tensor& tensor) { return Sizes(tensor.sizes().begin(), tensor.sizes().end()); }

class Call : public Checks {
 public:
  // `model` sets the call's device.
  Call(const char* op, const Argument& model) : Checks{op}, model_(model) { known_device(model); }

  Element element(const Argument& argument) const { return element(argument, argument.tensor.scalar_type()); }

  template <class Name>
  Element element(const Name& name, ScalarType type) const {
    if (type == ScalarType::BFloat16) return Element::kBFloat16;
    if (type == ScalarType::Half) return Element::kFloat16;
    if (type == ScalarType::Float) return Element::kFloat32;
    fail(name, " must be bfloat16, float16 or float32, got ", dtype_text(type));
  }

  // Leading dimensions that cannot be joined in place are copied, as `reshape` would.
  Flat input(const Argument& argument, Flatten form = Flatten::kToMatrix) {
    use(argument, Access::kRead);
    const Flat flat = as_flat(argument.tensor, form);
    return flat.in_place ? flat : as_flat(copies_.emplace_back(as_contiguous(argument.tensor)), form);
  }

  // With each row contiguous, from a multiple of `bytes` unless its length forbids that. Other layouts are copied.
  Flat aligned_input(const Argument& argument, int bytes) {
    use(argument, Access::kRead);
    const Tensor& tensor = argument.tensor;
    const Flat flat = as_flat(tensor);
    const int64_t element_size = tensor.element_size(), length = flat.cols * element_size;
    const bool aligned = (reinterpret_cast<uintptr_t>(flat.plane.data) | flat.plane.row_stride) % bytes == 0;
    const bool in_order = flat.plane.col_stride == element_size && (flat.rows <= 1 || flat.plane.row_stride >= length);
    if (flat.in_place && in_order && (aligned || length % bytes)) return flat;
    return as_flat(copies_.emplace_back(dense_copy(tensor)));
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

  Allocator allocator(ScalarType type) const { return Allocator::like(model_.tensor).of(type); }

  template <class... Problems>
  void run(const Problems&... problems) {
    overlap_.verify(*this);
    Executor executor(op, model_.tensor);
    (executor.run(problems), ...);
  }

 protected:
  void use(const Argument& argument, Access access) {
    device(argument, model_);
    overlap_.add(argument, access);
  }

 private:
  Argument model_;
  OverlapCheck overlap_;
  Tensors copies_;
};

}  // namespace tilewright::ops
