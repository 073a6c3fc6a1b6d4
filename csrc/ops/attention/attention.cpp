// Attention: schemas, allocation and dispatch.
#include "kernels/attention/append.h"
#include "kernels/attention/config.h"
#include "ops/attention/call.h"

namespace tilewright::ops {
namespace {

using enum AttentionForm;

template <bool kWithLse>
auto forward(AttentionCall& call) {
  call.follow_invariance();
  Tensor out = call.new_out();
  OptionalTensor lse = call.new_lse(kWithLse);
  if (call.skips("forward")) {
    torch::stable::zero_(out);
    if (lse) torch::stable::fill_(*lse, -INFINITY);
  } else {
    call.run(attention::Forward{call.inputs(), call.heads(out), lse ? data_of(*lse) : nullptr});
  }
  if constexpr (kWithLse) {
    return std::tuple(out, *lse);
  } else {
    return out;
  }
}

// `deterministic` is for the backward pass.
template <bool kWithLse>
auto padded_attention(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<double> scale, bool causal,
                      const Sizes& window, double softcap, bool /*deterministic*/, const OptionalTensor& key_start,
                      const OptionalTensor& key_end, double dropout_p, const OptionalTensor& seed,
                      const OptionalTensor& key_offset) {
  AttentionCall call(kPadded, q, k, v, {scale, causal, window, softcap, dropout_p, seed});
  call.bounds().key_ranges(key_start, key_end);
  call.bounds().key_offsets(key_offset);
  return forward<kWithLse>(call);
}

template <bool kWithLse>
auto packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cu_seqlens_q,
                      const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k,
                      std::optional<double> scale, bool causal, const Sizes& window, double softcap,
                      bool /*deterministic*/, double dropout_p, const OptionalTensor& seed,
                      const OptionalTensor& key_offset) {
  AttentionCall call(kPacked, q, k, v, {scale, causal, window, softcap, dropout_p, seed});
  call.bounds().packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
  call.bounds().key_offsets(key_offset);
  return forward<kWithLse>(call);
}

template <bool kWithLse>
auto paged_attention(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& block_table,
                     const Tensor& cu_seqlens_q, const Tensor& cache_seqlens, int64_t max_seqlen_q,
                     std::optional<double> scale, bool causal, const Sizes& window, double softcap,
                     bool /*deterministic*/, double dropout_p, const OptionalTensor& seed) {
  AttentionCall call(kPaged, q, k_cache, v_cache, {scale, causal, window, softcap, dropout_p, seed});
  call.bounds().paged(k_cache, block_table, cu_seqlens_q, cache_seqlens, max_seqlen_q);
  return forward<kWithLse>(call);
}

// One token of each sequence, from its projections: see append.h.
Tensor attention_step(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& q_weight,
                      const OptionalTensor& k_weight, double eps, const Tensor& frequencies, double amplitude,
                      const Tensor& positions, const Tensor& keys, const Tensor& values) {
  const OptionalTensor none;
  const Tensor turned = dense_like(q);
  AttentionCall call(kPadded, turned, keys, values, {std::nullopt, false, {-1, -1}, 0, 0, none});
  const int64_t batch = q.size(0), dim = q.size(3), pairs = frequencies.numel();
  call.refuse_invariance("a ternary model's decoding step rounds otherwise than its prefill");
  call.narrow_floating({"q", q});
  call.shape({"q", q}, {batch, 1, q.size(2), dim}, "[B, 1, H, D]");
  call.operand("k", k, {batch, 1, keys.size(2), dim}, "[B, 1, Hk, D]");
  call.operand("v", v, {batch, 1, keys.size(2), dim}, "[B, 1, Hk, D]");
  call.shape({"values", values}, keys.sizes(), "of keys");
  if (2 * pairs > dim) call.fail("frequencies must have at most ", dim / 2, " values, got ", pairs);
  const auto weights = [&](const char* name, const OptionalTensor& weight) {
    return weight ? call.vector<float>({name, *weight}, ScalarType::Float, dim) : nullptr;
  };
  Tensor out = call.new_out();
  const OptionalTensor lse = call.new_lse(false);
  const Tensor key_ends = call.allocator.of(ScalarType::Int).empty(batch);
  if (call.skips("forward")) return torch::stable::zero_(out);

  attention::Inputs inputs = call.inputs();
  if (inputs.k.data != data_of(keys) || inputs.v.data != data_of(values))
    call.fail("the caches must have contiguous features from multiples of 16 bytes, got strides ",
              shape_text(keys.strides()), " and ", shape_text(values.strides()));
  call.run(attention::Append{inputs.layout,
                             {call.heads(q), call.heads(k), call.heads(v)},
                             {inputs.q, inputs.k, inputs.v},
                             {weights("q_weight", q_weight), weights("k_weight", k_weight)},
                             static_cast<float>(eps),
                             call.vector<float>({"frequencies", frequencies}, ScalarType::Float, pairs),
                             static_cast<int>(pairs),
                             static_cast<float>(amplitude),
                             call.vector<int64_t>({"positions", positions}, ScalarType::Long, batch),
                             data_of<int32_t>(key_ends)},
           "append");
  inputs.layout.key_ends = data_of<int32_t>(key_ends);
  call.run(attention::Forward{inputs, call.heads(out), lse ? data_of(*lse) : nullptr, /*in_step=*/true});
  return out;
}

std::tuple<Tensor, Tensor, Tensor> attention_backward(
    const Tensor& grad_out, const OptionalTensor& grad_lse, const Tensor& q, const Tensor& k, const Tensor& v,
    const Tensor& out, const Tensor& lse, const OptionalTensor& first_bounds, const OptionalTensor& second_bounds,
    int64_t max_seqlen_q, int64_t max_seqlen_k, std::optional<double> scale, bool causal, const Sizes& window,
    double softcap, bool deterministic, double dropout_p, const OptionalTensor& seed) {
  const bool packed = q.dim() == 3;
  AttentionCall call(packed ? kPacked : kPadded, q, k, v, {scale, causal, window, softcap, dropout_p, seed});
  if (packed && !(first_bounds && second_bounds)) call.fail("cu_seqlens_q and cu_seqlens_k must both be given");
  packed ? call.bounds().packed(*first_bounds, *second_bounds, max_seqlen_q, max_seqlen_k)
         : call.bounds().key_ranges(first_bounds, second_bounds);
  call.like_out({"out", out});
  call.like_out({"grad_out", grad_out});
  void* const totals = call.statistics({"lse", lse});
  const void* const grad_totals = grad_lse ? call.statistics({"grad_lse", *grad_lse}) : nullptr;

  Tensor grad_q = dense_like(q), grad_k = dense_like(k), grad_v = dense_like(v);
  if (call.skips("backward"))
    return {torch::stable::zero_(grad_q), torch::stable::zero_(grad_k), torch::stable::zero_(grad_v)};
  call.run(attention::Backward{{call.inputs(), call.heads(out), totals},
                               call.heads(grad_out),
                               grad_totals,
                               call.heads(grad_q),
                               call.heads(grad_k),
                               call.heads(grad_v),
                               deterministic},
           "backward");
  return {grad_q, grad_k, grad_v};
}

const std::string kOptions =
    "float? softmax_scale=None, bool causal=False, int[] window_size=[-1, -1], float softcap=0.0, bool "
    "deterministic=True";
const std::string kDropout = ", float dropout_p=0.0, Tensor? dropout_seed=None",
                  kKeyOffset = ", Tensor? key_offset=None)";
const std::string kPaddedArguments = "(Tensor q, Tensor k, Tensor v, " + kOptions +
                                     ", Tensor? key_start=None, Tensor? key_end=None" + kDropout + kKeyOffset;
const std::string kPackedArguments =
    "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt "
    "max_seqlen_k, " +
    kOptions + kDropout + kKeyOffset;
const std::string kPagedArguments =
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor cu_seqlens_q, Tensor cache_seqlens, SymInt "
    "max_seqlen_q, " +
    kOptions + kDropout + ")";

const Operators operators{
    {"attention" + kPaddedArguments + " -> Tensor", kernel<padded_attention<false>>()},
    {"attention_with_lse" + kPaddedArguments + " -> (Tensor, Tensor)", kernel<padded_attention<true>>()},
    {"attention_varlen" + kPackedArguments + " -> Tensor", kernel<packed_attention<false>>()},
    {"attention_varlen_with_lse" + kPackedArguments + " -> (Tensor, Tensor)", kernel<packed_attention<true>>()},
    {"attention_paged" + kPagedArguments + " -> Tensor", kernel<paged_attention<false>>()},
    {"attention_paged_with_lse" + kPagedArguments + " -> (Tensor, Tensor)", kernel<paged_attention<true>>()},
    {"_attention_step(Tensor q, Tensor k, Tensor v, Tensor? q_weight, Tensor? k_weight, float eps, Tensor frequencies, "
     "float amplitude, Tensor positions, Tensor(a!) keys, Tensor(b!) values) -> Tensor",
     kernel<attention_step>()},
    // The bounds are cu_seqlens if q is 3-D, and else key ranges.
    {"_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
     "Tensor? first_bounds, Tensor? second_bounds, SymInt max_seqlen_q, SymInt max_seqlen_k, " +
         kOptions + kDropout + ") -> (Tensor, Tensor, Tensor)",
     kernel<attention_backward>()},
};

}  // namespace

}  // namespace tilewright::ops
