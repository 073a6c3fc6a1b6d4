// segment_matmul and grouped_matmul: schemas, argument checks, allocation and dispatch.
#include "gemm/list_planner.h"

#include "ops/offsets.h"

namespace tilewright::ops {
namespace {

Tensor segment_matmul(const Tensor& inputs, const Tensor& ptr, const Tensor& other, const OptionalTensor& bias,
                      std::optional<bool> allow_tf32) {
  const Argument rows{"inputs", inputs};
  Call call("segment_matmul", rows, "[M, K]");
  call.rank({"other", other}, 3, "[G, K, N]");
  const int64_t groups = check_ptr(call, ptr, rows, other);
  call.operand("other", other, {groups, inputs.size(1), other.size(2)}, "[G, K, N]");
  call.operand("bias", bias, {groups, other.size(2)}, "[G, N]");

  call.check_grouped_invariance();
  // Where the rows lie must then not choose the kernel.
  const Tensor readable = batch_invariant ? with_plain_rows(inputs) : inputs;

  Tensor out = call.allocator.empty(inputs.size(0), other.size(2));
  call.run(gemm::SegmentGemm{place_offsets(ptr, call.executor), as_view(readable), as_view(other), as_view(bias),
                             as_view(out), allow_tf32.value_or(false)});
  return out;
}

// Autograd often hands over a broadcast gradient, which the tuned kernels cannot read. They get a copy where the
// workspace limit, 64 MB plus twice the weights, has room for one beside the split-K partials. Odd widths need that
// room for packed weights.
Tensor readable_gradient(const Tensor& grad, int64_t groups, int64_t k) {
  const int64_t n = grad.size(1), weight_elements = (k | n) * grad.element_size() % 16 ? 0 : groups * k * n;
  const bool strided = grad.stride(1) != 1 || grad.stride(0) == 0;
  const bool affordable = grad.numel() <= 2 * weight_elements + (1 << 19);
  return grad.is_cuda() && strided && affordable ? as_contiguous(grad) : grad;
}

// The gradients of inputs (given `other`), of other (given `inputs`) and of the bias. One that is not asked
// for is None. With `transposed`, other's comes as [G, N, K], the layout of a parameter stored that way.
std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> segment_matmul_backward(
    const Tensor& grad, const Tensor& ptr, const OptionalTensor& inputs, const OptionalTensor& other, bool bias,
    bool transposed, bool allow_tf32) {
  const Argument rows{"grad", grad};
  Call call("segment_matmul's backward", rows, "[M, N]");
  const int64_t groups = check_ptr(call, ptr, rows);
  if (inputs) call.rank({"inputs", *inputs}, 2, "[M, K]");
  if (other) call.rank({"other", *other}, 3, "[G, K, N]");
  const int64_t k = inputs ? inputs->size(1) : other ? other->size(1) : 0;
  call.operand("inputs", inputs, {grad.size(0), k}, "[M, K]");
  call.operand("other", other, {groups, k, grad.size(1)}, "[G, K, N]");

  const Allocator& allocator = call.allocator;
  const Offsets offsets = place_offsets(ptr, call.executor);
  const Tensor readable = readable_gradient(grad, groups, k);
  const TensorView values = as_view(readable);
  const TensorView left = transposed ? values : as_view(inputs);
  const TensorView right = transposed ? as_view(inputs) : values;
  OptionalTensor grad_inputs, grad_other, grad_bias;
  gemm::SegmentBackward both{{}, {}, {}, transposed};
  if (other) {
    grad_inputs = allocator.empty(values.rows, k);
    both.input_gradient = {offsets,   values, as_view(*other).transposed(), TensorView{}, as_view(grad_inputs),
                           allow_tf32};
  }
  if (inputs) {
    grad_other = allocator.empty(groups, left.cols, right.cols);
    both.weight_gradient = {offsets, left, right, as_view(*grad_other), allow_tf32};
  }
  if (other && inputs && gemm::fused_plan(both, call.executor.info)) {
    call.run(both, "both gradients");
  } else {
    if (other) call.run(both.input_gradient, "input gradient");
    if (inputs) call.run(both.weight_gradient, "weight gradient");
  }
  if (bias) {
    grad_bias = allocator.empty(groups, values.cols);
    call.run(gemm::SegmentSum{offsets, values, as_view(grad_bias)}, "bias gradient");
  }
  return {grad_inputs, grad_other, grad_bias};
}

Tensors grouped_matmul(const Tensors& inputs, const Tensors& others, const std::optional<Tensors>& biases,
                       std::optional<bool> allow_tf32) {
  const Checks check{"grouped_matmul"};
  const int64_t count = std::ssize(inputs);
  check.same_length("others", std::ssize(others), "inputs", count);
  if (biases) check.same_length("biases", std::ssize(*biases), "inputs", count);
  if (count > gemm::kMaxGroups) check.fail("inputs must hold at most ", gemm::kMaxGroups, " tensors, got ", count);
  check.refuse_invariance("it splits sums by the sizes of all its matrices; use linear or segment_matmul");
  if (count == 0) return {};

  const Argument model{"inputs", inputs[0], 0};
  Call call(check.op, model);
  check.floating(model);
  gemm::GroupedGemm problem{std::vector<gemm::Gemm>(count), allow_tf32.value_or(false)};
  for (int64_t index = 0; index < count; ++index) {
    const Argument a{"inputs", inputs[index], index}, b{"others", others[index], index};
    check.rank(a, 2, "[M, K]");
    check.rank(b, 2, "[K, N]");
    check.same_dtype_and_device(a, model);
    check.same_dtype_and_device(b, model);
    gemm::Gemm& gemm = problem.gemms[index];
    gemm.a = as_view(a.tensor);
    gemm.b = as_view(b.tensor);
    check.shape(b, {gemm.a.cols, gemm.b.cols}, "[K, N]");
    if (biases) {
      const Argument bias{"biases", (*biases)[index], index};
      check.shape(bias, {gemm.b.cols}, "[N]");
      check.same_dtype_and_device(bias, model);
      gemm.bias = as_view(bias.tensor);
    }
  }

  Tensors outputs;
  outputs.reserve(count);
  for (gemm::Gemm& gemm : problem.gemms) {
    gemm.out = as_view(outputs.emplace_back(call.allocator.empty(gemm.a.rows, gemm.b.cols)));
  }
  call.run(problem);
  return outputs;
}

const Operators operators{
    {"segment_matmul(Tensor inputs, Tensor ptr, Tensor other, Tensor? bias=None, bool? allow_tf32=None) -> "
     "Tensor",
     kernel<segment_matmul>()},
    {"_segment_matmul_backward(Tensor grad, Tensor ptr, Tensor? inputs, Tensor? other, bool bias, "
     "bool transposed, bool allow_tf32) -> (Tensor?, Tensor?, Tensor?)",
     kernel<segment_matmul_backward>()},
    {"grouped_matmul(Tensor[] inputs, Tensor[] others, Tensor[]? biases=None, bool? allow_tf32=None) -> "
     "Tensor[]",
     kernel<grouped_matmul>()},
};

}  // namespace

}  // namespace tilewright::ops
