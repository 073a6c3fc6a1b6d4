// moe_experts: schemas, argument checks, and the order of its steps. A tensor between two steps lives no longer than
// it must.
#include <torch/csrc/stable/library.h>

#include <cmath>
#include <tuple>

#include "kernels/moe/config.h"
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
    check_operand("gate_up", gate_up, {experts_, 2 * inner_, width_}, "[E, 2I, H]");
    check_operand("down", down, {experts_, width_, inner_}, "[E, H, I]");
    check_operand("gate_up_bias", gate_up_bias, {experts_, 2 * inner_}, "[E, 2I]");
    check_operand("down_bias", down_bias, {experts_, width_}, "[E, H]");
    if (limit && !(*limit > 0)) fail("limit must be positive or None, got ", *limit);
    gating_ = {parse_gate_activation(*this, activation), limit.value_or(INFINITY)};
  }

 protected:
  void check_operand(const char* name, const OptionalTensor& tensor, std::initializer_list<int64_t> sizes,
                     const char* dims) const {
    if (!tensor) return;
    shape({name, *tensor}, sizes, dims);
    same_dtype_and_device({name, *tensor}, model_);
  }

  void route(bool with_weights) {
    tokens_ = with_plain_rows(model_.tensor);
    plan_ = moe::plan_for(moe::Layer{rows_, experts_, as_matrix(tokens_), as_stack(gate_up), as_stack(down)},
                          executor.info);
    routing_ = sort(top_k_index, experts_, with_weights ? OptionalTensor(top_k_weights) : std::nullopt);
    ptr_ = routing_.offsets();
  }

  Tensor sorted(const Tensor& values) { return gather(values, routing_.sources.plain(), rows_); }

  moe::RoutedRows routed(const Tensor& values, const OptionalTensor& sorted_copy) const {
    if (sorted_copy) return {as_matrix(sorted_copy)};
    return {as_matrix(values), integers_of(routing_.sources.tokens)};
  }

  Tensor gemm(const Tensor& inputs, const MatrixStack& weights, const OptionalTensor& bias = std::nullopt) {
    const Tensor out = allocator.empty(rows_, weights.first.cols);
    executor.run(gemm::SegmentGemm{ptr_, as_matrix(inputs), weights, as_matrix(bias), as_matrix(out), allow_tf32});
    return out;
  }

  // The plan names these steps only where they are compiled.
  template <class Problem>
  void run_fused([[maybe_unused]] const Problem& problem) {
#if TILEWRIGHT_GPU_KERNELS && TILEWRIGHT_HOPPER
    moe::launch_sm90(problem, executor);
#endif
  }

  int64_t rows_, inner_, width_;
  int experts_;
  moe::Gating gating_;
  Tensor tokens_;
  moe::LayerPlan plan_;
  Routing routing_;
  gemm::Offsets ptr_;
};

class Forward : public ExpertsCall {
 public:
  Forward(const Tensor& hidden, const Operands& operands) : ExpertsCall("moe_experts", {"hidden", hidden}, operands) {}

  // Returns the output and, if it is to be kept, the first GEMM.
  std::pair<Tensor, OptionalTensor> run(bool keep_first) {
    route(false);
    OptionalTensor first;
    OptionalTensor rows = activate(first, keep_first);
    if (!keep_first) first.reset();
    rows = gemm(*rows, as_stack(down).transposed(), down_bias);
    return {combine(*rows, routing_.positions, top_k_weights), first};
  }

 private:
  Tensor activate(OptionalTensor& first, bool keep_first) {
    if (plan_.first_gemm == Feed::kPlain) {
      first = gemm(sorted(tokens_), as_stack(gate_up).transposed(), gate_up_bias);
    } else if (keep_first) {
      first = allocator.empty(rows_, 2 * inner_);
    }
    const Tensor activated = allocator.empty(rows_, inner_);
    const moe::Gate gate{gating_, as_matrix(first), as_matrix(activated)};
    if (plan_.first_gemm == Feed::kPlain) {
      executor.run(gate);
    } else {
      const auto copy = plan_.first_gemm == Feed::kCopy ? OptionalTensor(sorted(tokens_)) : std::nullopt;
      run_fused(moe::GatedGemm{ptr_, routed(tokens_, copy), as_stack(gate_up), as_matrix(gate_up_bias), gate});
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

  Gradients run(const Tensor& first, const OptionalTensor& hidden, const Wanted& wanted) {
    check_operand("first", first, {rows_, 2 * inner_}, "[T * k, 2I]");
    check_operand("hidden", hidden, {top_k_index.size(0), width_}, "[T, H]");
    route(true);
    Gradients gradients;
    auto& [of_hidden, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias] = gradients;
    if (wanted.down_bias) of_down_bias = sums_by_expert(gather(tokens_, routing_.sources.weighted(), rows_));
    const Tensor grad_first = through_down_and_gate(with_plain_rows(as_contiguous(first)), wanted, of_down, of_weights);
    if (wanted.gate_up_bias) of_gate_up_bias = sums_by_expert(grad_first);
    if (wanted.hidden) of_hidden = combine(gemm(grad_first, as_stack(gate_up)), routing_.positions);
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
    const Tensor weighted = plain ? gemm(*copy, as_stack(down)) : allocator.empty(rows_, inner_);
    const Tensor grad_first = dense_like(first), dots = accumulators().empty(rows_, ceil_div(inner_, moe::kDotCols));
    const moe::GateBackward gate{gating_,
                                 as_matrix(first),
                                 as_matrix(routing_.sources.weights),
                                 as_matrix(grad_first),
                                 as_matrix(weighted),
                                 as_matrix(dots)};
    plain ? executor.run(gate) : run_fused(moe::GatedGradient{ptr_, routed(tokens_, copy), as_stack(down), gate});

    if (wanted.top_k_weights) {
      const auto bias = down_bias ? OptionalTensor(with_plain_rows(*down_bias)) : std::nullopt;
      of_weights = dense_like(top_k_weights);
      executor.run(moe::SlotDots{as_matrix(tokens_), as_matrix(bias), as_indices(top_k_index), as_matrix(dots),
                                 as_indices(routing_.positions), as_matrix(of_weights)});
    }
    if (wanted.down) of_down = wgrad(weighted, tokens_, copy, plan_.down_gradient, true);
    return grad_first;
  }

  // As moe::RoutedWgrad.
  Tensor wgrad(const Tensor& rows, const Tensor& tokens, OptionalTensor copy, Feed feed, bool transposed) {
    if (!copy && feed != Feed::kGather) copy = sorted(tokens);
    const int64_t cols = rows.size(1);
    const Tensor out = transposed ? allocator.empty(experts_, width_, cols) : allocator.empty(experts_, cols, width_);
    if (copy) {
      const Matrix left = as_matrix(transposed ? *copy : rows), right = as_matrix(transposed ? rows : *copy);
      executor.run(gemm::SegmentWgrad{ptr_, left, right, as_stack(out), allow_tf32});
    } else {
      run_fused(moe::RoutedWgrad{ptr_, as_matrix(rows), routed(tokens, std::nullopt), as_stack(out), transposed});
    }
    return out;
  }

  Tensor sums_by_expert(const Tensor& rows) {
    const Tensor out = allocator.empty(experts_, rows.size(1));
    executor.run(gemm::SegmentSum{ptr_, as_matrix(rows), {as_matrix(out).slice_rows(0, 1), rows.size(1)}});
    return out;
  }
};

template <bool kKeepFirst>
auto moe_experts(const Tensor& hidden, const Tensor& top_k_index, const Tensor& top_k_weights, const Tensor& gate_up,
                 const Tensor& down, const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                 const std::string& activation, std::optional<double> limit, std::optional<bool> allow_tf32) {
  const auto [out, first] = Forward(hidden, {top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias,
                                             activation, limit, allow_tf32.value_or(false)})
                                .run(kKeepFirst);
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
      .run(first, hidden, {wants_hidden, wants_weights, wants_down, wants_gate_up_bias, wants_down_bias});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  const std::string arguments =
      "(Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, Tensor down, "
      "Tensor? gate_up_bias=None, Tensor? down_bias=None, str activation='silu', float? limit=None, "
      "bool? allow_tf32=None)";
  library.def(("moe_experts" + arguments + " -> Tensor").c_str());
  library.def(("_moe_experts_with_first" + arguments + " -> (Tensor, Tensor)").c_str());
  library.def(
      "_moe_experts_backward(Tensor grad, Tensor first, Tensor? hidden, Tensor top_k_index, Tensor top_k_weights, "
      "Tensor gate_up, Tensor down, Tensor? down_bias, str activation, float? limit, bool allow_tf32, "
      "bool wants_hidden, bool wants_top_k_weights, bool wants_down, bool wants_gate_up_bias, bool wants_down_bias) -> "
      "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("moe_experts", TORCH_BOX(&moe_experts<false>));
  library.impl("_moe_experts_with_first", TORCH_BOX(&moe_experts<true>));
  library.impl("_moe_experts_backward", TORCH_BOX(&moe_experts_backward));
}

}  // namespace tilewright::ops
