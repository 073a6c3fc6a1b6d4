// moe_experts: schemas, argument checks, and the order of its steps. A tensor between two steps lives no longer than
// it must.
#include <cmath>
#include "ops/activations.h"
#include "ops/moe/routing.h"

namespace tilewright::ops {
namespace {

using moe::Feed;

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
};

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
    gating_ = {parse_gate_activation(*this, activation), limit.value_or(INFINITY)};
  }

 protected:
  void route(bool with_weights) {
    tokens_ = with_plain_rows(model_.tensor);
    plan_ =
        moe::plan_for(moe::Layer{rows_, experts_, as_view(tokens_), as_view(gate_up), as_view(down)}, executor.info);
    routing_ = sort(top_k_index, experts_, with_weights ? OptionalTensor(top_k_weights) : std::nullopt);
    ptr_ = routing_.offsets();
  }

  Tensor sorted(const Tensor& values) { return gather(values, routing_.sources.plain(), rows_); }

  gemm::GatheredRows routed(const Tensor& values, const OptionalTensor& sorted_copy) const {
    if (sorted_copy) return {as_view(sorted_copy)};
    return {as_view(values), data_of<int32_t>(routing_.sources.tokens)};
  }

  Tensor multiply(const char* step, const Tensor& inputs, const TensorView& weights,
                  const OptionalTensor& bias = std::nullopt) {
    const Tensor out = allocator.empty(rows_, weights.cols);
    run(gemm::SegmentGemm{ptr_, as_view(inputs), weights, as_view(bias), as_view(out), allow_tf32}, step);
    return out;
  }

  int64_t rows_, inner_, width_;
  int experts_;
  Gating gating_;
  Tensor tokens_;
  moe::LayerPlan plan_;
  Routing routing_;
  Offsets ptr_;
};

class Forward : public ExpertsCall {
 public:
  Forward(const Tensor& hidden, const Operands& operands) : ExpertsCall("moe_experts", {"hidden", hidden}, operands) {}

  // Returns the output and, if it is to be kept, the first GEMM.
  std::pair<Tensor, OptionalTensor> compute(bool keep_first) {
    route(false);
    OptionalTensor first;
    OptionalTensor rows = activate(first, keep_first);
    if (!keep_first) first.reset();
    rows = multiply("second product", *rows, as_view(down).transposed(), down_bias);
    return {combine(*rows, routing_.positions, top_k_weights), first};
  }

 private:
  Tensor activate(OptionalTensor& first, bool keep_first) {
    if (plan_.first_gemm == Feed::kPlain) {
      first = multiply("first product", sorted(tokens_), as_view(gate_up).transposed(), gate_up_bias);
    } else if (keep_first) {
      first = allocator.empty(rows_, 2 * inner_);
    }
    const Tensor activated = allocator.empty(rows_, inner_);
    const moe::Gate gate{gating_, as_view(first), as_view(activated)};
    if (plan_.first_gemm == Feed::kPlain) {
      run(gate, nullptr);
    } else {
      const auto copy = plan_.first_gemm == Feed::kCopy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
      run(moe::GatedGemm{{}, ptr_, routed(tokens_, copy), as_view(gate_up), as_view(gate_up_bias), gate},
          "first product");
    }
    return activated;
  }
};

struct Wanted {
  bool hidden, top_k_weights, down, gate_up_bias, down_bias;
};

// Of hidden, top_k_weights, gate_up, down, gate_up_bias and down_bias.
using Gradients =
    std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

class Backward : public ExpertsCall {
 public:
  Backward(const Tensor& grad, const Operands& operands)
      : ExpertsCall("moe_experts' backward", {"grad", grad}, operands) {}

  Gradients compute(const Tensor& first, const OptionalTensor& hidden, const Wanted& wanted) {
    operand("first", first, {rows_, 2 * inner_}, "[T * k, 2I]");
    operand("hidden", hidden, {top_k_index.size(0), width_}, "[T, H]");
    route(true);
    Gradients gradients;
    auto& [of_hidden, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias] = gradients;
    if (wanted.down_bias) of_down_bias = sums_by_expert(gather(tokens_, routing_.sources.weighted(), rows_));
    const Tensor grad_first = through_down_and_gate(with_plain_rows(as_contiguous(first)), wanted, of_down, of_weights);
    if (wanted.gate_up_bias) of_gate_up_bias = sums_by_expert(grad_first);
    if (wanted.hidden)
      of_hidden = combine(multiply("hidden gradient", grad_first, as_view(gate_up)), routing_.positions);
    if (hidden) of_gate_up = wgrad(grad_first, with_plain_rows(*hidden), std::nullopt, plan_.gate_up_gradient, false);
    return gradients;
  }

 private:
  // Returns the gradient of the first GEMM.
  Tensor through_down_and_gate(const Tensor& first, const Wanted& wanted, OptionalTensor& of_down,
                               OptionalTensor& of_weights) {
    const bool needs_copy =
        plan_.gate_gradient != Feed::kGather || (wanted.down && plan_.down_gradient != Feed::kGather);
    const auto copy = needs_copy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
    const bool plain = plan_.gate_gradient == Feed::kPlain;
    const Tensor weighted = plain ? multiply("gate gradient", *copy, as_view(down)) : allocator.empty(rows_, inner_);
    const Tensor grad_first = dense_like(first), dots = accumulators().empty(rows_, ceil_div(inner_, moe::kDotCols));
    const moe::GateBackward gate{
        gating_,           as_view(first), as_view(routing_.sources.weights), as_view(grad_first),
        as_view(weighted), as_view(dots)};
    plain ? run(gate, nullptr)
          : run(moe::GatedGradient{{}, ptr_, routed(tokens_, copy), as_view(down), gate}, "gate gradient");

    if (wanted.top_k_weights) {
      const auto bias = down_bias ? OptionalTensor(with_plain_rows(*down_bias)) : std::nullopt;
      of_weights = dense_like(top_k_weights);
      run(moe::SlotDots{as_view(tokens_), as_view(bias), as_indices(top_k_index), as_view(dots),
                        as_indices(routing_.positions), as_view(of_weights)},
          nullptr);
    }
    if (wanted.down) of_down = wgrad(weighted, tokens_, copy, plan_.down_gradient, true);
    return grad_first;
  }

  // As gemm::GatheredWgrad. That of `down` is the transposed one.
  Tensor wgrad(const Tensor& rows, const Tensor& tokens, OptionalTensor copy, Feed feed, bool transposed) {
    if (!copy && feed != Feed::kGather) copy = sorted(tokens);
    const char* const step = transposed ? "down gradient" : "gate_up gradient";
    const int64_t cols = rows.size(1);
    const Tensor out = transposed ? allocator.empty(experts_, width_, cols) : allocator.empty(experts_, cols, width_);
    if (copy) {
      const TensorView left = as_view(transposed ? *copy : rows), right = as_view(transposed ? rows : *copy);
      run(gemm::SegmentWgrad{ptr_, left, right, as_view(out), allow_tf32}, step);
    } else {
      run(gemm::GatheredWgrad{{}, ptr_, as_view(rows), routed(tokens, std::nullopt), as_view(out), transposed}, step);
    }
    return out;
  }

  Tensor sums_by_expert(const Tensor& rows) {
    const Tensor out = allocator.empty(experts_, rows.size(1));
    run(gemm::SegmentSum{ptr_, as_view(rows), as_view(out)}, nullptr);
    return out;
  }
};

template <bool kKeepFirst>
auto moe_experts(const Tensor& hidden, const Tensor& top_k_index, const Tensor& top_k_weights, const Tensor& gate_up,
                 const Tensor& down, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                 const std::string& activation, std::optional<double> limit, std::optional<bool> allow_tf32) {
  const auto [out, first] = Forward(hidden, {top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias,
                                             activation, limit, allow_tf32.value_or(false)})
                                .compute(kKeepFirst);
  if constexpr (kKeepFirst) {
    return std::tuple(out, *first);
  } else {
    return out;
  }
}

// A gradient that is not wanted is None. gate_up's is wanted if `hidden` is given.
Gradients moe_experts_backward(const Tensor& grad, const Tensor& first, const OptionalTensor& hidden,
                               const Tensor& top_k_index, const Tensor& top_k_weights, const Tensor& gate_up,
                               const Tensor& down, const OptionalTensor& down_bias, const std::string& activation,
                               std::optional<double> limit, bool allow_tf32, bool wants_hidden, bool wants_weights,
                               bool wants_down, bool wants_gate_up_bias, bool wants_down_bias) {
  const OptionalTensor no_bias;
  return Backward(grad, {top_k_index, top_k_weights, gate_up, down, no_bias, down_bias, activation, limit, allow_tf32})
      .compute(first, hidden, {wants_hidden, wants_weights, wants_down, wants_gate_up_bias, wants_down_bias});
}

const std::string kArguments =
    "(Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, str activation='silu', float? limit=None, "
    "bool? allow_tf32=None)";

const Operators operators{
    {"moe_experts" + kArguments + " -> Tensor", TORCH_BOX(&moe_experts<false>)},
    {"_moe_experts_with_first" + kArguments + " -> (Tensor, Tensor)", TORCH_BOX(&moe_experts<true>)},
    {"_moe_experts_backward(Tensor grad, Tensor first, Tensor? hidden, Tensor top_k_index, Tensor top_k_weights, "
     "Tensor gate_up, Tensor down, Tensor? down_bias, str activation, float? limit, bool allow_tf32, "
     "bool wants_hidden, bool wants_top_k_weights, bool wants_down, bool wants_gate_up_bias, bool wants_down_bias) -> "
     "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
     TORCH_BOX(&moe_experts_backward)},
};

}  // namespace

}  // namespace tilewright::ops
