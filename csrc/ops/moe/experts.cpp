// moe_experts: schemas, and the order of its steps. A tensor between two steps lives no longer than
// it must.
#include "ops/moe/experts_fp8.h"

namespace tilewright::ops {
namespace {

using moe::Feed;

class Forward : public ExpertsCall {
 public:
  Forward(const Tensor& hidden, const Operands& operands) : ExpertsCall("moe_experts", {"hidden", hidden}, operands) {}

  Kept compute(bool keep_first) {
    route(false);
    OptionalTensor first;
    OptionalTensor rows = activate(first, keep_first);
    if (!keep_first) first.reset();
    rows = multiply("second product", *rows, as_view(down).transposed(), down_bias);
    return {combine(*rows, routing_.positions, top_k_weights), first, std::nullopt};
  }

 private:
  Tensor activate(OptionalTensor& first, bool keep_first) {
    if (plan_.first_gemm == Feed::kPlain) {
      first = multiply("first product", sorted(tokens_), as_view(gate_up).transposed(), gate_up_bias);
      return gated(*first);
    }
    if (keep_first) first = allocator.empty(rows_, 2 * inner_);
    const Tensor activated = allocator.empty(rows_, inner_);
    const moe::Gate gate{gating_, as_view(first), as_view(activated)};
    const auto copy = plan_.first_gemm == Feed::kCopy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
    run(moe::GatedGemm{{}, ptr_, routed(tokens_, copy), as_view(gate_up), as_view(gate_up_bias), gate},
        "first product");
    return activated;
  }
};

class Backward : public ExpertsCall {
 public:
  Backward(const Tensor& grad, const Operands& operands)
      : ExpertsCall("moe_experts' backward", {"grad", grad}, operands) {}

  Gradients compute(const Tensor& first, const OptionalTensor& hidden, const Wanted& wanted) {
    operand("first", first, {rows_, 2 * inner_}, "[T * k, 2I]");
    Gradients gradients = begin_backward(hidden, wanted);
    auto& [of_hidden, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias] = gradients;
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
    const Tensor grad_first = dense_like(first), dots = empty_dots();
    const moe::GateBackward gate = gate_backward(first, grad_first, weighted, dots);
    plain ? run(gate, nullptr)
          : run(moe::GatedGradient{{}, ptr_, routed(tokens_, copy), as_view(down), gate}, "gate gradient");

    if (wanted.top_k_weights) of_weights = slot_dots(dots);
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
};

bool is_fp8(const std::optional<std::string>& recipe) {
  if (recipe && *recipe != "blockwise")
    Checks{"moe_experts"}.fail("recipe must be 'blockwise' or None, got '", *recipe, "'");
  return recipe.has_value();
}

template <bool kKeepFirst>
auto moe_experts(const Tensor& hidden, const Tensor& top_k_index, const Tensor& top_k_weights, const Tensor& gate_up,
                 const Tensor& down, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                 const std::string& activation, std::optional<double> limit, std::optional<bool> allow_tf32,
                 const std::optional<std::string>& recipe) {
  const Operands operands{top_k_index, top_k_weights, gate_up,
                          down,        gate_up_bias,  down_bias,
                          activation,  limit,         allow_tf32.value_or(false)};
  const auto [out, first, first_scales] =
      is_fp8(recipe) ? Fp8ExpertsCall("moe_experts", {"hidden", hidden}, operands).forward(kKeepFirst)
                     : Forward(hidden, operands).compute(kKeepFirst);
  if constexpr (kKeepFirst) {
    return std::tuple(out, *first, first_scales);
  } else {
    return out;
  }
}

// A gradient that is not wanted is None. gate_up's is wanted if `hidden` is given. With scales, the GEMMs are in FP8.
Gradients moe_experts_backward(const Tensor& grad, const Tensor& first, const OptionalTensor& first_scales,
                               const OptionalTensor& hidden, const Tensor& top_k_index, const Tensor& top_k_weights,
                               const Tensor& gate_up, const Tensor& down, const OptionalTensor& down_bias,
                               const std::string& activation, std::optional<double> limit, bool allow_tf32,
                               bool wants_hidden, bool wants_weights, bool wants_down, bool wants_gate_up_bias,
                               bool wants_down_bias) {
  const OptionalTensor no_bias;
  const Operands operands{top_k_index, top_k_weights, gate_up, down, no_bias, down_bias, activation, limit, allow_tf32};
  const Wanted wanted{wants_hidden, wants_weights, wants_down, wants_gate_up_bias, wants_down_bias};
  if (!first_scales) return Backward(grad, operands).compute(first, hidden, wanted);
  return Fp8ExpertsCall("moe_experts' backward", {"grad", grad}, operands)
      .backward(first, *first_scales, hidden, wanted);
}

const std::string kArguments =
    "(Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, str activation='silu', float? limit=None, "
    "bool? allow_tf32=None, str? recipe=None)";

const Operators operators{
    {"moe_experts" + kArguments + " -> Tensor", TORCH_BOX(&moe_experts<false>)},
    {"_moe_experts_with_first" + kArguments + " -> (Tensor, Tensor, Tensor?)", TORCH_BOX(&moe_experts<true>)},
    {"_moe_experts_backward(Tensor grad, Tensor first, Tensor? first_scales, Tensor? hidden, Tensor top_k_index, "
     "Tensor top_k_weights, "
     "Tensor gate_up, Tensor down, Tensor? down_bias, str activation, float? limit, bool allow_tf32, "
     "bool wants_hidden, bool wants_top_k_weights, bool wants_down, bool wants_gate_up_bias, bool wants_down_bias) -> "
     "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
     TORCH_BOX(&moe_experts_backward)},
};

}  // namespace

}  // namespace tilewright::ops
