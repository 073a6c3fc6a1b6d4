// moe_dispatch and moe_combine: schemas, argument checks, allocation and dispatch.
#include "ops/moe/routing.h"

namespace tilewright::ops {
namespace {

std::tuple<Tensor, Tensor, Tensor> moe_dispatch(const Tensor& hidden, const Tensor& top_k_index, int64_t num_experts) {
  RoutingCall call("moe_dispatch", {"hidden", hidden}, "[T, H]");
  call.check_slots({"top_k_index", top_k_index}, hidden.size(0));
  if (num_experts < 0 || num_experts > moe::kMaxExperts) {
    call.fail("num_experts must be within 0..", moe::kMaxExperts, ", got ", num_experts);
  }
  const Allocator integers = call.integers();
  const Tensor ptr = integers.empty(num_experts + 1), positions = integers.shaped(top_k_index.sizes());
  const Tensor tokens = integers.empty(top_k_index.numel());
  const moe::Sources sources{data_of<int32_t>(tokens), {}};
  call.sort(top_k_index, num_experts, data_of<int32_t>(ptr), data_of<int32_t>(positions), sources);
  return {call.gather(with_plain_rows(hidden), sources, top_k_index.numel(), "rows"), ptr, positions};
}

void check_row_count(const Checks& check, int64_t rows) {
  if (rows < 0 || rows > kMaxIndices) check.fail("rows must have at most ", kMaxIndices, " rows, got ", rows);
}

Tensor moe_combine(const Tensor& rows, const Tensor& positions, const OptionalTensor& weights) {
  RoutingCall call("moe_combine", {"rows", rows}, "[R, H]");
  check_row_count(call, rows.size(0));
  call.check_slots({"positions", positions}, -1, "weights", weights);
  call.check_entries({"positions", positions}, rows.size(0), "rows");
  return call.combine(with_plain_rows(rows), as_indices(positions), weights, "forward");
}

void check_distinct(const Checks& check, const IndexView& positions, int64_t rows) {
  std::vector<bool> named(rows);
  for (int slot = 0; slot < positions.size(); ++slot) {
    const int row = positions.below(rows, slot / positions.cols, slot % positions.cols);
    if (row < 0) continue;
    if (named[row]) check.fail("positions must name each row at most once, got ", row, " more than once");
    named[row] = true;
  }
}

// The gradients of rows (if wanted) and of weights (given `rows`).
std::tuple<OptionalTensor, OptionalTensor> moe_combine_backward(const Tensor& grad, const Tensor& positions,
                                                                const OptionalTensor& weights,
                                                                const OptionalTensor& rows, int64_t row_count,
                                                                bool wants_rows) {
  RoutingCall call("moe_combine's backward", {"grad", grad}, "[T, H]");
  check_row_count(call, row_count);
  call.check_slots({"positions", positions}, grad.size(0), "weights", weights);
  if (rows) {
    call.shape({"rows", *rows}, {row_count, grad.size(1)}, "[R, H]");
    call.same_dtype_and_device({"rows", *rows}, {"grad", grad});
  }
  const Tensor plain_grad = with_plain_rows(grad);
  const IndexView slots = as_indices(positions);
  OptionalTensor grad_rows, grad_weights;
  if (wants_rows) {
    if (const auto readable = values_to_check(positions)) check_distinct(call, as_indices(*readable), row_count);
    const Tensor tokens = call.integers().empty(row_count);
    const OptionalTensor row_weights = call.empty_weights(row_count, weights.has_value());
    const moe::Sources sources{data_of<int32_t>(tokens), as_view(row_weights)};
    call.run(moe::FindSources{slots, as_view(weights), row_count, sources});
    grad_rows = call.gather(plain_grad, sources, row_count);
  }
  if (rows) {
    const Tensor table = with_plain_rows(*rows);
    grad_weights = Allocator::like(weights.value_or(grad)).shaped(positions.sizes());
    call.run(moe::SlotDots{as_view(plain_grad), as_view(table), slots, {}, slots, as_view(grad_weights)});
  }
  return {grad_rows, grad_weights};
}

const Operators operators{
    {"moe_dispatch(Tensor hidden, Tensor top_k_index, SymInt num_experts) -> (Tensor, Tensor, Tensor)",
     kernel<moe_dispatch>()},
    {"moe_combine(Tensor rows, Tensor positions, Tensor? weights=None) -> Tensor", kernel<moe_combine>()},
    {"_moe_combine_backward(Tensor grad, Tensor positions, Tensor? weights, Tensor? rows, SymInt row_count, "
     "bool wants_rows) -> (Tensor?, Tensor?)",
     kernel<moe_combine_backward>()},
};

}  // namespace

}  // namespace tilewright::ops
