// What the passes of moe_experts share: the checks of its arguments, and the steps that every recipe takes.
#pragma once

#include <cmath>

#include "ops/activations.h"
#include "ops/moe/routing.h"

namespace tilewright::ops {

struct Operands {
  const Tensor& top_k_index;
  const Tensor& top_k_weights;
  const Tensor& gate_up;
  const Tensor& down;
  const OptionalTensor& gate_up_bias;
  const OptionalTensor& down_bias;
  const std::string& activation;
  std::optional<double> limit;
  bool allow_tf32;
  bool interleaved;
};

// Which gradients, from a bit for each.
struct Wanted {
  bool hidden, top_k_weights, gate_up, down, gate_up_bias, down_bias;

  static Wanted of(int64_t bits) {
    return {bool(bits & 1), bool(bits & 2), bool(bits & 4), bool(bits & 8), bool(bits & 16), bool(bits & 32)};
  }
};

// The output and, for the backward pass, the first GEMM's result and in FP8 its scales.
using Kept = std::tuple<Tensor, OptionalTensor, OptionalTensor>;

// What both passes share. `tokens` is `hidden`, or the output's gradient.
class ExpertsCall : public RoutingCall, protected Operands {
 public:
  ExpertsCall(const char* op, const Argument& tokens, const Operands& operands)
      : RoutingCall(op, tokens, "[T, H]"), Operands(operands) {
    check_slots({"top_k_index", top_k_index}, tokens.tensor.size(0), "top_k_weights", top_k_weights);
    rank({"gate_up", gate_up}, 3, "[E, 2I, H]");
    if (gate_up.size(0) > moe::kMaxExperts)
      fail("gate_up must hold at most ", moe::kMaxExperts, " experts, got ", gate_up.size(0));
    if (gate_up.size(1) % 2)
      fail("gate_up must have an even number of rows, 2I, got shape ", shape_text(gate_up.sizes()));
    rows_ = top_k_index.numel();
    experts_ = gate_up.size(0);
    inner_ = gate_up.size(1) / 2;
    width_ = tokens.tensor.size(1);
    operand("gate_up", gate_up, {experts_, 2 * inner_, width_}, "[E, 2I, H]");
    operand("down", down, {experts_, width_, inner_}, "[E, H, I]");
    operand("gate_up_bias", gate_up_bias, {experts_, 2 * inner_}, "[E, 2I]");
    operand("down_bias", down_bias, {experts_, width_}, "[E, H]");
    if (limit && !(*limit > 0)) fail("limit must be positive or None, got ", *limit);
    gating_ = {parse_expert_activation(*this, activation), limit.value_or(INFINITY), interleaved};
  }

 protected:
  void route(bool with_weights) {
    tokens_ = with_plain_rows(model_.tensor);
    const int64_t part = round_up(rows_, 64), per_token = top_k_index.size(1);
    int32_t* const positions = data_of<int32_t>(routing_.emplace(integers().empty(2 * part + experts_ + 1)));
    int32_t* const ptr = positions + 2 * part;
    row_weights_ = empty_weights(rows_, with_weights);
    positions_ = {positions, false, static_cast<int>(per_token), top_k_index.size(0), per_token, 1};
    sources_ = {positions + part, as_view(row_weights_)};
    ptr_ = {{.data = ptr, .rows = experts_ + 1}};
    sort(top_k_index, experts_, ptr, positions, sources_, with_weights ? as_view(top_k_weights) : TensorView{});
  }

  Tensor positions_tensor() const { return leading_matrix(*routing_, top_k_index.size(0), top_k_index.size(1)); }

  moe::Layer layer() const { return {rows_, experts_, as_view(tokens_), as_view(gate_up), as_view(down), interleaved}; }

  // Laid out as the weights are, or autograd would copy it.
  Tensor empty_gradient(const Tensor& weights) const {
    return allocator.shaped(weights.sizes(), as_view(weights).is_transposed());
  }

  Tensor sorted(const Tensor& values) { return gather(values, {sources_.tokens, {}}, rows_); }

  gemm::GatheredRows routed(const Tensor& values, const OptionalTensor& sorted_copy) const {
    if (sorted_copy) return {as_view(sorted_copy)};
    return {as_view(values), sources_.tokens};
  }

  Tensor multiply(const char* step, const Tensor& inputs, const TensorView& weights,
                  const OptionalTensor& bias = std::nullopt) {
    const Tensor out = allocator.empty(rows_, weights.cols);
    run(gemm::SegmentGemm{ptr_, as_view(inputs), weights, as_view(bias), as_view(out), allow_tf32}, step);
    return out;
  }

  Tensor gated(const Tensor& first) {
    const Tensor activated = allocator.empty(rows_, inner_);
    run(moe::Gate{gating_, as_view(first), as_view(activated)}, nullptr);
    return activated;
  }

  // Returns the gradient of down_bias, which needs no GEMM.
  OptionalTensor begin_backward(const Wanted& wanted) {
    route(true);
    if (!wanted.down_bias) return std::nullopt;
    return sums_by_expert(gather(tokens_, sources_, rows_));
  }

  Tensor empty_dots() const { return accumulators().empty(rows_, ceil_div(inner_, moe::kDotCols)); }

  moe::GateBackward gate_backward(const Tensor& first, const Tensor& grad_first, const Tensor& weighted,
                                  const Tensor& dots) const {
    return {gating_, as_view(first), sources_.weights, as_view(grad_first), as_view(weighted), as_view(dots)};
  }

  // The gradient of top_k_weights.
  Tensor slot_dots(const Tensor& dots) {
    const auto bias = down_bias ? OptionalTensor(with_plain_rows(*down_bias)) : std::nullopt;
    const Tensor out = dense_like(top_k_weights);
    run(moe::SlotDots{as_view(tokens_), as_view(bias), as_indices(top_k_index), as_view(dots), positions_,
                      as_view(out)},
        nullptr);
    return out;
  }

  Tensor sums_by_expert(const Tensor& rows) {
    const Tensor out = allocator.empty(experts_, rows.size(1));
    run(gemm::SegmentSum{ptr_, as_view(rows), as_view(out)}, nullptr);
    return out;
  }

  int64_t rows_, inner_, width_;
  int experts_;
  Gating gating_;
  Tensor tokens_ = model_.tensor;
  OptionalTensor routing_, row_weights_;  // from `route` on, the memory of the views below
  IndexView positions_;
  moe::Sources sources_;
  Offsets ptr_;
};

}  // namespace tilewright::ops
