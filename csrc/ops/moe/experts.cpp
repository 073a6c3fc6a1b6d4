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
    check_grouped_invariance();
    route(false);
    OptionalTensor first;
    OptionalTensor rows = activate(first, keep_first);
    if (!keep_first) first.reset();
    rows = multiply("second product", *rows, as_view(down).transposed(), down_bias);
    return {combine(*rows, positions_, top_k_weights), first, std::nullopt};
  }

 private:
  Tensor activate(OptionalTensor& first, bool keep_first) {
    const Feed feed = moe::plan_for(layer(), executor.info).first_gemm;
    if (feed == Feed::kPlain) {
      first = multiply("first product", sorted(tokens_), as_view(gate_up).transposed(), gate_up_bias);
      return gated(*first);
    }
    if (keep_first) first = allocator.empty(rows_, 2 * inner_);
    const Tensor activated = allocator.empty(rows_, inner_);
    const moe::Gate gate{gating_, as_view(first), as_view(activated)};
    const auto copy = feed == Feed::kCopy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
    run(moe::GatedGemm{{}, ptr_, routed(tokens_, copy), as_view(gate_up), as_view(gate_up_bias), gate},
        "first product");
    return activated;
  }
};

// Two operators, so that the first GEMM's result can be freed between them.
class Backward : public ExpertsCall {
 public:
  using ExpertsCall::ExpertsCall;

  // Returns the gradient of the first GEMM's result, and those of top_k_weights, down and down_bias.
  std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> through_down(const Wanted& wanted,
                                                                                  const Tensor& kept) {
    operand("first", kept, {rows_, 2 * inner_}, "[T * k, 2I]");
    const OptionalTensor of_down_bias = begin_backward(wanted);
    const moe::LayerPlan plan = moe::plan_for(layer(), executor.info);
    const bool needs_copy = plan.gate_gradient != Feed::kGather || (wanted.down && plan.down_gradient != Feed::kGather);
    const auto copy = needs_copy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
    const bool plain = plan.gate_gradient == Feed::kPlain;
    const Tensor weighted = plain ? multiply("gate gradient", *copy, as_view(down)) : allocator.empty(rows_, inner_);
    const Tensor first = with_plain_rows(as_contiguous(kept)), grad_first = dense_like(first), dots = empty_dots();
    const moe::GateBackward gate = gate_backward(first, grad_first, weighted, dots);
    plain ? run(gate, nullptr)
          : run(moe::GatedGradient{{}, ptr_, routed(tokens_, copy), as_view(down), gate}, "gate gradient");

    OptionalTensor of_weights, of_down;
    if (wanted.top_k_weights) of_weights = slot_dots(dots);
    if (wanted.down) {
      of_down = empty_gradient(down);
      wgrad("down gradient", weighted, copy, as_view(of_down).transposed(), !as_view(down).is_transposed());
    }
    return {grad_first, of_weights, of_down, of_down_bias};
  }

  // Returns the gradients of hidden, gate_up and gate_up_bias. For the second, the tokens are `hidden`.
  std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> through_gate_up(const Wanted& wanted,
                                                                             const Tensor& given) {
    operand("grad_first", given, {rows_, 2 * inner_}, "[T * k, 2I]");
    route(false);
    const Tensor grad_first = with_plain_rows(given);
    OptionalTensor of_hidden, of_gate_up, of_bias;
    if (wanted.gate_up_bias) of_bias = sums_by_expert(grad_first);
    if (wanted.hidden) of_hidden = combine(multiply("hidden gradient", grad_first, as_view(gate_up)), positions_);
    if (wanted.gate_up) {
      const bool gathers = moe::plan_for(layer(), executor.info).gate_up_gradient == Feed::kGather;
      of_gate_up = empty_gradient(gate_up);
      wgrad("gate_up gradient", grad_first, gathers ? std::nullopt : OptionalTensor(sorted(tokens_)),
            as_view(of_gate_up), as_view(gate_up).is_transposed());
    }
    return {of_hidden, of_gate_up, of_bias};
  }

 private:
  // out = rows^T @ the tokens in their order, which `copy` may hold. Its rows are contiguous unless it is `transposed`.
  void wgrad(const char* step, const Tensor& rows, const OptionalTensor& copy, TensorView out, bool transposed) {
    if (transposed) out = out.transposed();
    if (!copy) return run(gemm::GatheredWgrad{{}, ptr_, as_view(rows), routed(tokens_, copy), out, transposed}, step);
    const TensorView left = as_view(transposed ? *copy : rows), right = as_view(transposed ? rows : *copy);
    run(gemm::SegmentWgrad{ptr_, left, right, out, allow_tf32}, step);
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
                 const std::optional<std::string>& recipe, bool interleaved) {
  const Operands operands{
      top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias, activation, limit, allow_tf32.value_or(false),
      interleaved};
  const auto [out, first, first_scales] =
      is_fp8(recipe) ? Fp8ExpertsCall("moe_experts", {"hidden", hidden}, operands).forward(kKeepFirst)
                     : Forward(hidden, operands).compute(kKeepFirst);
  if constexpr (kKeepFirst) {
    return std::tuple(out, *first, first_scales);
  } else {
    return out;
  }
}

// The schema of a backward operator is kStep's own tensors, and then kLayer. A gradient that is not wanted is None.
template <auto kStep>
struct BackwardStep;

template <class Pass, class Result, class... Own, Result (Pass::*kStep)(const Wanted&, Own...)>
struct BackwardStep<kStep> {
  static Result call(const Tensor& tokens, Own... own, const Tensor& top_k_index, const Tensor& top_k_weights,
                     const Tensor& gate_up, const Tensor& down, const OptionalTensor& down_bias,
                     const std::string& activation, std::optional<double> limit, bool allow_tf32, bool interleaved,
                     int64_t wanted) {
    const OptionalTensor no_bias;
    const Operands operands{top_k_index, top_k_weights, gate_up, down,       no_bias,
                            down_bias,   activation,    limit,   allow_tf32, interleaved};
    return (Pass("moe_experts' backward", {"grad", tokens}, operands).*kStep)(Wanted::of(wanted), own...);
  }
};

const std::string kArguments =
    "(Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, "
    "Tensor? gate_up_bias=None, Tensor? down_bias=None, str activation='silu', float? limit=None, "
    "bool? allow_tf32=None, str? recipe=None, bool interleaved=False)";
const std::string kLayer =
    "Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, Tensor? down_bias, str activation, "
    "float? limit, bool allow_tf32, bool interleaved, int wanted) -> ";

const Operators operators{
    {"moe_experts" + kArguments + " -> Tensor", kernel<moe_experts<false>>()},
    {"_moe_experts_with_first" + kArguments + " -> (Tensor, Tensor, Tensor?)", kernel<moe_experts<true>>()},
    {"_moe_down_backward(Tensor grad, Tensor first, " + kLayer + "(Tensor, Tensor?, Tensor?, Tensor?)",
     kernel<BackwardStep<&Backward::through_down>::call>()},
    {"_moe_gate_up_backward(Tensor tokens, Tensor grad_first, " + kLayer + "(Tensor?, Tensor?, Tensor?)",
     kernel<BackwardStep<&Backward::through_gate_up>::call>()},
    {"_moe_fp8_backward(Tensor grad, Tensor first, Tensor first_scales, " + kLayer +
         "(Tensor?, Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
     kernel<BackwardStep<&Fp8ExpertsCall::backward>::call>()},
    {"_moe_fp8_gate_up_gradient(Tensor hidden, Tensor codes, Tensor scales, " + kLayer + "Tensor",
     kernel<BackwardStep<&Fp8ExpertsCall::gate_up_gradient>::call>()},
};

}  // namespace

}  // namespace tilewright::ops
