// segment_matmul and grouped_matmul: schemas, argument checks, allocation and dispatch.
#include "gemm/problem.h"

#include <torch/csrc/stable/library.h>

#include <tuple>

#include "ops/offsets.h"

namespace tilewright::ops {
namespace {

Tensor segment_matmul(const Tensor& inputs, const Tensor& ptr, const Tensor& other, const std::optional<Tensor>& bias,
                      std::optional<bool> allow_tf32) {
  const Checks check{"segment_matmul"};
  const Argument rows{"inputs", inputs};
  check.rank(rows, 2, "[M, K]");
  check.floating(rows);
  check.rank({"other", other}, 3, "[G, K, N]");
  check.same_dtype_and_device({"other", other}, rows);
  const int64_t groups = check_ptr(check, ptr, rows, other);
  check.shape({"other", other}, {groups, inputs.size(1), other.size(2)}, "[G, K, N]");
  if (bias) {
    check.shape({"bias", *bias}, {groups, other.size(2)}, "[G, N]");
    check.same_dtype_and_device({"bias", *bias}, rows);
  }

  Executor executor(check.op, inputs);
  Tensor out = Allocator::like(inputs).empty(inputs.size(0), other.size(2));
  executor.run(gemm::SegmentGemm{place_offsets(ptr, executor), as_matrix(inputs), as_stack(other), as_matrix(bias),
                                 as_matrix(out), allow_tf32.value_or(false)});
  return out;
}

// Autograd often hands over a broadcast gradient, which the tuned kernels cannot read. They get a copy where the
// workspace limit, 64 MB plus twice the weights, has room for one beside the split-K partials.
Tensor readable_gradient(const Tensor& grad, int64_t weight_elements) {
  const bool strided = grad.stride(1) != 1 || grad.stride(0) == 0;
  const bool affordable = grad.numel() <= 2 * weight_elements + (1 << 19);
  return grad.is_cuda() && strided && affordable ? as_contiguous(grad) : grad;
}

// The gradients of inputs (given `other`), of other (given `inputs`) and of the bias. One that is not asked
// for is None. With `transposed`, other's comes as [G, N, K], the layout of a parameter stored that way.
std::tuple<std::optional<Tensor>, std::optional<Tensor>, std::optional<Tensor>> segment_matmul_backward(
    const Tensor& grad, const Tensor& ptr, const std::optional<Tensor>& inputs, const std::optional<Tensor>& other,
    bool bias, bool transposed, bool allow_tf32) {
  const Checks check{"segment_matmul's backward"};
  const Argument rows{"grad", grad};
  check.rank(rows, 2, "[M, N]");
  check.floating(rows);
  const int64_t groups = check_ptr(check, ptr, rows);
  if (inputs) {
    check.rank({"inputs", *inputs}, 2, "[M, K]");
    check.shape({"inputs", *inputs}, {grad.size(0), inputs->size(1)}, "[M, K]");
    check.same_dtype_and_device({"inputs", *inputs}, rows);
  }
  if (other) {
    check.rank({"other", *other}, 3, "[G, K, N]");
    check.shape({"other", *other}, {groups, inputs ? inputs->size(1) : other->size(1), grad.size(1)}, "[G, K, N]");
    check.same_dtype_and_device({"other", *other}, rows);
  }

  Executor executor(check.op, grad);
  const Allocator allocator = Allocator::like(grad);
  const gemm::Offsets offsets = place_offsets(ptr, executor);
  const int64_t k = inputs ? inputs->size(1) : other ? other->size(1) : 0;
  const Tensor readable = readable_gradient(grad, groups * k * grad.size(1));
  const Matrix values = as_matrix(readable);
  const Matrix left = transposed ? values : as_matrix(inputs);
  const Matrix right = transposed ? as_matrix(inputs) : values;
  std::optional<Tensor> grad_inputs, grad_other, grad_bias;
  gemm::SegmentBackward both{.input_gradient = {}, .weight_gradient = {}, .grad_is_left = transposed};
  if (other) {
    grad_inputs = allocator.empty(values.rows, k);
    both.input_gradient = {offsets,   values, as_stack(*other).transposed(), Matrix{}, as_matrix(grad_inputs),
                           allow_tf32};
  }
  if (inputs) {
    grad_other = allocator.empty(groups, left.cols, right.cols);
    both.weight_gradient = {offsets, left, right, as_stack(*grad_other), allow_tf32};
  }
  if (other && inputs) {
    executor.run(both);
  } else if (other) {
    executor.run(both.input_gradient);
  } else if (inputs) {
    executor.run(both.weight_gradient);
  }
  if (bias) {
    grad_bias = allocator.empty(groups, values.cols);
    executor.run(gemm::SegmentSum{offsets, values, {as_matrix(grad_bias).slice_rows(0, 1), values.cols}});
  }
  return {grad_inputs, grad_other, grad_bias};
}

std::vector<Tensor> grouped_matmul(const std::vector<Tensor>& inputs, const std::vector<Tensor>& others,
                                   const std::optional<std::vector<Tensor>>& biases, std::optional<bool> allow_tf32) {
  const Checks check{"grouped_matmul"};
  const int64_t count = std::ssize(inputs);
  check.same_length("others", std::ssize(others), "inputs", count);
  if (biases) check.same_length("biases", std::ssize(*biases), "inputs", count);
  if (count > gemm::kMaxGroups) check.fail("inputs must hold at most ", gemm::kMaxGroups, " tensors, got ", count);
  if (count == 0) return {};

  const Argument model{"inputs", inputs[0], 0};
  check.floating(model);
  gemm::GroupedGemm problem{std::vector<gemm::Gemm>(count), allow_tf32.value_or(false)};
  for (int64_t index = 0; index < count; ++index) {
    const Argument a{"inputs", inputs[index], index}, b{"others", others[index], index};
    check.rank(a, 2, "[M, K]");
    check.rank(b, 2, "[K, N]");
    check.same_dtype_and_device(a, model);
    check.same_dtype_and_device(b, model);
    gemm::Gemm& gemm = problem.gemms[index];
    gemm.a = as_matrix(a.tensor);
    gemm.b = as_matrix(b.tensor);
    check.shape(b, {gemm.a.cols, gemm.b.cols}, "[K, N]");
    if (biases) {
      const Argument bias{"biases", (*biases)[index], index};
      check.shape(bias, {gemm.b.cols}, "[N]");
      check.same_dtype_and_device(bias, model);
      gemm.bias = as_matrix(bias.tensor);
    }
  }

  Executor executor(check.op, inputs[0]);
  const Allocator allocator = Allocator::like(inputs[0]);
  std::vector<Tensor> outputs;
  outputs.reserve(count);
  for (gemm::Gemm& gemm : problem.gemms) {
    gemm.out = as_matrix(outputs.emplace_back(allocator.empty(gemm.a.rows, gemm.b.cols)));
  }
  executor.run(problem);
  return outputs;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  library.def(
      "segment_matmul(Tensor inputs, Tensor ptr, Tensor other, Tensor? bias=None, bool? allow_tf32=None) -> "
      "Tensor");
  library.def(
      "_segment_matmul_backward(Tensor grad, Tensor ptr, Tensor? inputs, Tensor? other, bool bias, "
      "bool transposed, bool allow_tf32) -> (Tensor?, Tensor?, Tensor?)");
  library.def(
      "grouped_matmul(Tensor[] inputs, Tensor[] others, Tensor[]? biases=None, bool? allow_tf32=None) -> "
      "Tensor[]");
}

// One kernel for every device, so that a wrong device or an empty list reaches the checks above.
STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("segment_matmul", TORCH_BOX(&segment_matmul));
  library.impl("_segment_matmul_backward", TORCH_BOX(&segment_matmul_backward));
  library.impl("grouped_matmul", TORCH_BOX(&grouped_matmul));
}

}  // namespace tilewright::ops
