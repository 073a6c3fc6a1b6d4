// The gated delta rule and its convolution: schemas, argument checks, allocation and dispatch.
#include "kernels/delta/config.h"
#include "ops/call.h"

namespace tilewright::ops {
namespace {

class DeltaCall : public Call {
 public:
  DeltaCall(const char* op, const Argument& model, int rank, const char* dims) : Call(op, model) {
    this->rank(model, rank, dims);
    narrow_floating(model);
    check_extents(model);
  }

  void check_extents(const Argument& argument) const {
    const auto sizes = argument.tensor.sizes();
    const double features = static_cast<double>(sizes[2]) * (sizes.size() > 3 ? sizes[3] : 1);
    if (std::ranges::max(sizes) > delta::kMaxExtent || features > delta::kMaxExtent) {
      fail(argument, " must have at most ", delta::kMaxExtent, " sequences, tokens and features, got shape ",
           shape_text(sizes));
    }
  }

  // [B, T, ...] as a stack whose rows are contiguous, from multiples of `bytes`. Other layouts are copied.
  TensorView tokens(const Argument& argument, int bytes) {
    use(argument, Access::kRead);
    const auto sizes = argument.tensor.sizes(), strides = argument.tensor.strides();
    bool in_place = reinterpret_cast<uintptr_t>(data_of(argument.tensor)) % bytes == 0;
    int64_t cols = 1;
    for (size_t dim = sizes.size(); dim-- > 0; cols *= dim >= 2 ? sizes[dim] : 1) {
      in_place &= sizes[dim] == 1 ||
                  (dim >= 2 ? strides[dim] == cols : strides[dim] * argument.tensor.element_size() % bytes == 0);
    }
    return joined(in_place ? argument.tensor : held_.emplace_back(dense_copy(argument.tensor)));
  }

  static TensorView joined(const Tensor& tensor) {
    const int64_t bytes = tensor.element_size(), cols = tensor.size(2) * (tensor.dim() > 3 ? tensor.size(3) : 1);
    return {data_of(tensor), dtype_of(tensor), tensor.size(1),          cols, tensor.stride(1) * bytes,
            bytes,           tensor.size(0),   tensor.stride(0) * bytes};
  }

  // One in any of the narrow dtypes, read as it is.
  TensorView numbers(const Argument& argument, std::initializer_list<int64_t> sizes, const char* dims) {
    shape(argument, sizes, dims);
    narrow_floating(argument);
    use(argument, Access::kRead);
    return as_view(argument.tensor);
  }

  // The same in float32, contiguous from a multiple of 16 bytes.
  const float* floats(const Argument& argument, std::initializer_list<int64_t> sizes, const char* dims) {
    numbers(argument, sizes, dims);
    const Tensor& tensor = argument.tensor;
    if (tensor.scalar_type() == ScalarType::Float && is_dense_and_aligned(tensor)) return data_of<float>(tensor);
    return data_of<float>(
        torch::stable::copy_(held_.emplace_back(allocator.of(ScalarType::Float).shaped(tensor.sizes())), tensor));
  }

  void updates(const Argument& argument) {
    use(argument, Access::kWrite);
    if (!argument.tensor.is_contiguous())
      fail(argument, " must be contiguous, got strides ", shape_text(argument.tensor.strides()));
  }

  static bool is_dense_and_aligned(const Tensor& tensor) {
    return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(data_of(tensor)) % 16 == 0;
  }

 private:
  Tensors held_;
};

// Without its states and its output.
delta::DeltaRule delta_rule(DeltaCall& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                            const Tensor& beta, std::optional<double> scale, bool normalize) {
  const int64_t batch = q.size(0), tokens = q.size(1), key_heads = q.size(2), key_dim = q.size(3);
  call.operand("k", k, {batch, tokens, key_heads, key_dim}, "[B, T, Hk, D]");
  call.rank({"v", v}, 4, "[B, T, Hv, Dv]");
  const int64_t value_heads = v.size(2), value_dim = v.size(3);
  call.operand("v", v, {batch, tokens, value_heads, value_dim}, "[B, T, Hv, Dv]");
  call.check_extents({"v", v});
  if (key_heads == 0 || value_heads % key_heads)
    call.fail("v must have a multiple of q's heads, which must be 1 or more, got ", value_heads, " and ", key_heads);
  if (key_dim == 0 || key_dim % delta::kDimMultiple || key_dim > delta::kMaxKeyDim)
    call.fail("q must have a multiple of ", delta::kDimMultiple, " features, from that to ", delta::kMaxKeyDim,
              ", got ", key_dim);
  if (value_dim % delta::kDimMultiple)
    call.fail("v must have a multiple of ", delta::kDimMultiple, " features, got ", value_dim);
  const auto factor = static_cast<float>(scale.value_or(1 / std::sqrt(key_dim)));
  if (!std::isfinite(factor)) call.fail("scale must be finite in float32, got ", *scale);
  return {.q = call.tokens({"q", q}, 16),
          .k = call.tokens({"k", k}, 16),
          .v = call.tokens({"v", v}, 16),
          .g = call.numbers({"g", g}, {batch, tokens, value_heads}, "[B, T, Hv]"),
          .beta = call.numbers({"beta", beta}, {batch, tokens, value_heads}, "[B, T, Hv]"),
          .key_heads = static_cast<int>(key_heads),
          .value_heads = static_cast<int>(value_heads),
          .key_dim = static_cast<int>(key_dim),
          .value_dim = static_cast<int>(value_dim),
          .scale = factor,
          .normalize = normalize};
}

const float* state_of(DeltaCall& call, const delta::DeltaRule& problem, const Tensor& state) {
  call.dtype({"state", state}, ScalarType::Float);
  return call.floats({"state", state}, {problem.v.layers, problem.value_heads, problem.key_dim, problem.value_dim},
                     "[B, Hv, D, Dv]");
}

Tensor run(DeltaCall& call, delta::DeltaRule problem, const Tensor& v, const Tensor& last_state) {
  call.refuse_invariance("it takes a prompt in chunks, which round otherwise than single tokens");
  Tensor out = dense_like(v);
  problem.out = DeltaCall::joined(out);
  problem.last_state = data_of<float>(last_state);
  call.run(problem);
  return out;
}

std::tuple<Tensor, Tensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                            const Tensor& beta, const OptionalTensor& state,
                                            std::optional<double> scale, bool normalize) {
  DeltaCall call("gated_delta_rule", {"q", q}, 4, "[B, T, Hk, D]");
  delta::DeltaRule problem = delta_rule(call, q, k, v, g, beta, scale, normalize);
  problem.first_state = state ? state_of(call, problem, *state) : nullptr;
  Tensor last_state = call.allocator.of(ScalarType::Float).empty(q.size(0), v.size(2), q.size(3), v.size(3));
  return {run(call, problem, v, last_state), last_state};
}

// A layer's whole use of the rule: it forms the gates from their projections, and updates the state in place.
Tensor gated_delta_layer(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                         const Tensor& rates, const Tensor& shifts, const Tensor& state) {
  DeltaCall call("gated_delta_rule", {"q", q}, 4, "[B, T, Hk, D]");
  delta::DeltaRule problem = delta_rule(call, q, k, v, g, beta, std::nullopt, true);
  problem.rates = call.floats({"rates", rates}, {problem.value_heads}, "[Hv]");
  problem.shifts = call.floats({"shifts", shifts}, {problem.value_heads}, "[Hv]");
  call.dtype({"state", state}, ScalarType::Float);
  call.shape({"state", state}, {q.size(0), v.size(2), q.size(3), v.size(3)}, "[B, Hv, D, Dv]");
  call.updates({"state", state});
  if (!DeltaCall::is_dense_and_aligned(state))
    call.fail("state must start at a multiple of 16 bytes, got offset ", state.storage_offset());
  problem.first_state = data_of<float>(state);
  return run(call, problem, v, state);
}

delta::Convolution convolution(DeltaCall& call, const Tensor& x, const Tensor& weight, const OptionalTensor& state,
                               const Tensor& out) {
  call.rank({"weight", weight}, 2, "[C, taps]");
  const int64_t channels = x.size(2), taps = weight.size(1);
  if (taps < 1 || taps > delta::kMaxTaps) call.fail("weight must have 1 to ", delta::kMaxTaps, " taps, got ", taps);
  const float* const weights = call.floats({"weight", weight}, {channels, taps}, "[C, taps]");
  call.operand("state", state, {x.size(0), taps - 1, channels}, "[B, taps - 1, C]");
  if (state) call.updates({"state", *state});
  return {call.tokens({"x", x}, x.element_size()), DeltaCall::joined(out), weights, static_cast<int>(taps),
          state && taps > 1 ? DeltaCall::joined(*state) : TensorView{}};
}

Tensor causal_conv_silu(const Tensor& x, const Tensor& weight, const OptionalTensor& state) {
  DeltaCall call("causal_conv_silu", {"x", x}, 3, "[B, T, C]");
  Tensor out = dense_like(x);
  call.run(convolution(call, x, weight, state, out));
  return out;
}

std::tuple<Tensor, Tensor> delta_step_inputs(const Tensor& x, const Tensor& weight, const Tensor& state,
                                             const Tensor& hidden, const Tensor& gate_weight) {
  DeltaCall call("delta_step_inputs", {"x", x}, 3, "[B, 1, C]");
  call.shape({"x", x}, {x.size(0), 1, x.size(2)}, "[B, 1, C]");
  call.rank({"gate_weight", gate_weight}, 2, "[N, K]");
  const int64_t gates = gate_weight.size(0), width = gate_weight.size(1);
  if (width % 8 || width > (1 << 24))
    call.fail("gate_weight must have a multiple of 8 columns, up to 2^24, got ", width);
  call.operand("gate_weight", gate_weight, {gates, width}, "[N, K]");
  call.operand("hidden", hidden, {x.size(0), 1, width}, "[B, 1, K]");
  Tensor out = dense_like(x), projected = call.allocator.empty(x.size(0), 1, gates);
  call.run(delta::StepInputs{convolution(call, x, weight, state, out), call.aligned_input({"hidden", hidden}, 16),
                             call.aligned_input({"gate_weight", gate_weight}, 16),
                             dense_view(projected, x.size(0), gates)});
  return {out, projected};
}

const Operators operators{
    {"gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state=None, float? scale=None, "
     "bool normalize=False) -> (Tensor, Tensor)",
     kernel<gated_delta_rule>()},
    {"_gated_delta_layer(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor rates, Tensor shifts, "
     "Tensor(a!) state) -> Tensor",
     kernel<gated_delta_layer>()},
    {"causal_conv_silu(Tensor x, Tensor weight, Tensor(a!)? state=None) -> Tensor", kernel<causal_conv_silu>()},
    // causal_conv_silu of one token, and hidden @ gate_weight^T.
    {"_delta_step_inputs(Tensor x, Tensor weight, Tensor(a!) state, Tensor hidden, Tensor gate_weight) -> (Tensor, "
     "Tensor)",
     kernel<delta_step_inputs>()},
};

}  // namespace

}  // namespace tilewright::ops
