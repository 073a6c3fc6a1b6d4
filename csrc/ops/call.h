// One call: its arguments, checked and turned into the kernels' views, its results and where it runs.
#pragma once

#include "ops/operators.h"
#include "ops/overlap.h"

namespace tilewright::ops {

class Call : public Checks {
 public:
  // `model` sets the call's device, and the dtype of its results unless they name another.
  Call(const char* op, const Argument& model)
      : Checks{op}, executor(op, gpu_index(model)), allocator(Allocator::like(model.tensor)), model_(model) {}

  // For a `model` that is a floating-point matrix, whose dimensions `dims` names.
  Call(const char* op, const Argument& model, const char* dims) : Call(op, model) {
    rank(model, 2, dims);
    floating(model);
  }

  // Checks an argument that goes with the model, if it is there.
  void operand(const char* name, const OptionalTensor& tensor, std::initializer_list<int64_t> sizes,
               const char* dims) const {
    if (!tensor) return;
    shape({name, *tensor}, sizes, dims);
    same_dtype_and_device({name, *tensor}, model_);
  }

  // On a GPU, the kernels of a grouped GEMM sum alike only in 16 bits.
  void check_grouped_invariance() const {
    if (executor.on_gpu() && model_.tensor.element_size() > 2 && batch_invariant)
      refuse_invariance(model_, " must then be bfloat16 or float16 on a GPU, got ", dtype_text(model_.tensor));
  }

  // Leading dimensions that cannot be joined in place are copied, as `reshape` would.
  TensorView input(const Argument& argument, Flatten form = Flatten::kToMatrix) {
    use(argument, Access::kRead);
    bool in_place = true;
    const TensorView view = as_flat(argument.tensor, form, &in_place);
    return in_place ? view : as_flat(copies_.emplace_back(as_contiguous(argument.tensor)), form);
  }

  // With each row contiguous, from a multiple of `bytes` unless its length forbids that. Other layouts are copied.
  TensorView aligned_input(const Argument& argument, int bytes) {
    const TensorView view = input(argument);
    TensorView spaced = view;
    if (view.rows <= 1) spaced.row_stride = view.cols * view.bytes();
    if (is_plain(spaced, bytes)) return view;
    return as_flat(copies_.emplace_back(dense_copy(argument.tensor)));
  }

  // A tensor of the caller's to write.
  TensorView output(const Argument& argument, ScalarType type) {
    dtype(argument, type);
    use(argument, Access::kWrite);
    bool in_place = true;
    const TensorView view = as_flat(argument.tensor, Flatten::kToMatrix, &in_place);
    const int64_t down = view.row_stride, across = view.col_stride;
    const bool distinct =
        (view.rows <= 1 || down > 0) && across > 0 &&
        (view.rows <= 1 || view.cols <= 1 || down >= view.cols * across || across >= view.rows * down);
    if (argument.tensor.numel() > 0 && !(in_place && distinct)) {
      fail(argument, " must be viewable as a matrix whose elements do not overlap, got shape ",
           shape_text(argument.tensor.sizes()), " and strides ", shape_text(argument.tensor.strides()));
    }
    return view;
  }

  // As Executor::run.
  template <class Problem, bool kBuilt = TILEWRIGHT_GPU_KERNELS>
  void run(const Problem& problem, const char* step = "forward") {
    overlap_.verify(*this);
    executor.run<Problem, kBuilt>(problem, step);
  }

  Executor executor;
  const Allocator allocator;

 protected:
  void use(const Argument& argument, Access access) {
    device(argument, model_);
    overlap_.add(argument, access);
  }

  const Argument model_;

 private:
  std::optional<int> gpu_index(const Argument& model) const {
    known_device(model);
    return model.tensor.is_cuda() ? std::optional<int>(model.tensor.get_device_index()) : std::nullopt;
  }

  OverlapCheck overlap_;
  Tensors copies_;
};

}  // namespace tilewright::ops
