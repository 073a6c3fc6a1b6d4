// Attention: schemas, argument checks, allocation and dispatch.
#include "kernels/attention/config.h"

#include <cmath>
#include "kernels/attention/append.h"
#include "ops/call.h"

namespace tilewright::ops {
namespace {

using attention::Heads;
using attention::kMaxTokens;

struct Scoring {
  std::optional<double> scale;
  bool causal;
  const Sizes& window;
  double softcap;
};

// cu_seqlens_q and cu_seqlens_k for packed sequences, and else key_start and key_end.
struct Bounds {
  const OptionalTensor& first;
  const OptionalTensor& second;
  bool packed = false;
  int64_t max_queries = kMaxTokens;
  int64_t max_keys = kMaxTokens;
};

// What both passes share, checked.
class AttentionCall : public Call {
 public:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, const Bounds& bounds, const Scoring& scoring)
      : Call(bounds.packed ? "attention_varlen" : "attention", {"q", q}), q_{"q", q}, k_(k), v_(v), bounds_(bounds) {
    check_tensors();
    check_scoring(scoring);
    bounds.packed ? check_cu_seqlens() : check_key_ranges();
  }

  // Without a query or a key there is nothing for a kernel to do.
  bool skips(const char* step) const {
    const bool trivial = q_.tensor.numel() == 0 || k_.numel() == 0;
    if (trivial) executor.skip(step);
    return trivial;
  }

  ScalarType lse_type() const {
    return q_.tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  Sizes lse_shape() const {
    const attention::Layout& layout = inputs_.layout;
    return bounds_.packed ? Sizes{layout.query_heads, layout.query_rows}
                          : Sizes{layout.batch, layout.query_heads, layout.query_rows};
  }

  void like_q(const Argument& argument) const {
    shape(argument, q_.tensor.sizes(), "of q");
    same_dtype_and_device(argument, q_);
  }

  void* statistics(const Argument& argument) {
    shape(argument, lse_shape(), "of lse");
    dtype(argument, lse_type());
    device(argument, q_);
    return data_of(kept_.emplace_back(as_contiguous(argument.tensor)));
  }

  template <class T>
  const T* vector(const Argument& argument, ScalarType type, int64_t count) {
    shape(argument, {count}, "of a vector");
    dtype(argument, type);
    device(argument, q_);
    return data_of<T>(kept_.emplace_back(as_contiguous(argument.tensor)));
  }

  // Layouts that the kernels cannot read are copied.
  Heads heads(const Tensor& tensor) {
    const int64_t bytes = tensor.element_size(), last = tensor.dim() - 1;
    const auto stride = [&](int64_t dim) {
      return dim >= 0 && tensor.size(dim) > 1 ? tensor.stride(dim) * bytes : tensor.size(last) * bytes;
    };
    const Heads view{data_of(tensor), stride(last - 3), stride(last - 2), stride(last - 1)};
    const uint64_t bits =
        reinterpret_cast<uintptr_t>(view.data) | view.batch_stride | view.row_stride | view.head_stride;
    if (tensor.stride(last) == 1 && (tensor.is_cpu() || (bits % 16 == 0 && view.row_stride > 0))) return view;
    return heads(Tensor(kept_.emplace_back(dense_copy(tensor))));
  }

  attention::Inputs inputs() {
    const auto place = [&](const char* name, const OptionalTensor& tensor) -> const int32_t* {
      if (!tensor) return nullptr;
      const bool lone = bounds_.packed && tensor->numel() == 1;
      const Tensor& entries = kept_.emplace_back(lone ? torch::stable::pad(*tensor, {1, 0}) : as_contiguous(*tensor));
      const void* data = data_of(entries);
      if (executor.on_gpu() && entries.is_cpu()) {
        data = executor.upload_argument(name, data, entries.numel() * sizeof(int32_t));
      }
      return static_cast<const int32_t*>(data);
    };
    attention::Layout& layout = inputs_.layout;
    if (bounds_.packed) {
      layout.query_starts = place("cu_seqlens_q", bounds_.first);
      layout.key_starts = place("cu_seqlens_k", bounds_.second);
      layout.key_ends = layout.key_starts + 1;
    } else {
      layout.key_starts = place("key_start", bounds_.first);
      layout.key_ends = place("key_end", bounds_.second);
    }
    inputs_.q = heads(q_.tensor);
    inputs_.k = heads(k_);
    inputs_.v = heads(v_);
    return inputs_;
  }

 private:
  void check_tensors() {
    const Tensor& q = q_.tensor;
    const Argument k{"k", k_}, v{"v", v_};
    const int dims = bounds_.packed ? 3 : 4;
    const char* const names = bounds_.packed ? "[total, H, D]" : "[B, S, H, D]";
    for (const Argument& argument : {q_, k, v}) rank(argument, dims, names);
    floating(q_);
    for (const Argument& argument : {k, v}) same_dtype_and_device(argument, q_);

    const int64_t dim = q.size(dims - 1), query_heads = q.size(dims - 2), key_heads = k_.size(dims - 2);
    if (dim % 8 || dim < 8 || dim > attention::kMaxDim) {
      fail("q's head dimension must be a multiple of 8 from 8 to ", attention::kMaxDim, ", got ", dim);
    }
    Sizes expected = sizes_of(k_);
    expected.back() = dim;
    if (!bounds_.packed) expected.front() = q.size(0);
    shape(k, expected, names);
    shape(v, expected, "of k");
    if (key_heads ? query_heads % key_heads || !query_heads : query_heads) {
      fail("q's heads must be a positive multiple of k's, ", key_heads, ", got ", query_heads);
    }
    for (const Argument& argument : {q_, k}) {
      if (std::ranges::max(argument.tensor.sizes()) > kMaxTokens) {
        fail(argument, " must have no size above 2^29, got shape ", shape_text(argument.tensor.sizes()));
      }
    }

    attention::Layout& layout = inputs_.layout;
    layout.dtype = dtype_of(q);
    layout.batch = layout.sequences = bounds_.packed ? 1 : q.size(0);
    layout.max_queries = layout.query_rows = q.size(dims - 3);
    layout.max_keys = layout.key_rows = k_.size(dims - 3);
    layout.query_heads = query_heads;
    layout.key_heads = key_heads;
    layout.dim = dim;
  }

  void check_scoring(const Scoring& scoring) {
    inputs_.scale = scoring.scale.value_or(1 / std::sqrt(inputs_.layout.dim));
    inputs_.softcap = scoring.softcap;
    if (!std::isfinite(inputs_.scale)) fail("softmax_scale must be finite, got ", inputs_.scale);
    if (!(inputs_.softcap >= 0 && std::isfinite(inputs_.softcap))) {
      fail("softcap must be finite and not negative, got ", inputs_.softcap);
    }
    // Beyond these a cap does nothing, or leaves nothing, that could be told. Within them it fits float32.
    if (inputs_.softcap > 0) inputs_.softcap = std::clamp(inputs_.softcap, 1e-30, 1e30);
    if (scoring.window.size() != 2) fail("window_size must be (left, right), got ", shape_text(scoring.window));
    inputs_.layout.reach = attention::Reach::of(scoring.causal, scoring.window[0], scoring.window[1]);
  }

  // Returns the entries, if they can be read without waiting for a GPU, or the user has agreed to that.
  const int32_t* checked_entries(const Argument& argument, int64_t count, const char* dims, int rows) {
    dense(argument);
    dtype(argument, ScalarType::Int);
    shape(argument, {count}, dims);
    if (!argument.tensor.is_cpu()) device(argument, q_);
    const OptionalTensor readable = values_to_check(argument.tensor);
    if (!readable) return nullptr;
    const auto* entries = data_of<int32_t>(kept_.emplace_back(as_contiguous(*readable)));
    for (int index = 0; index < count; ++index) {
      if (entries[index] < 0 || entries[index] > rows) {
        fail(Label{argument.name, index}, " must be within 0..", rows, ", got ", entries[index]);
      }
    }
    return entries;
  }

  void check_key_ranges() {
    const attention::Layout& layout = inputs_.layout;
    const auto entries = [&](const char* name, const OptionalTensor& tensor) {
      return tensor ? checked_entries({name, *tensor}, layout.batch, "[B]", layout.key_rows) : nullptr;
    };
    const int32_t *starts = entries("key_start", bounds_.first), *ends = entries("key_end", bounds_.second);
    for (int index = 0; starts && ends && index < layout.batch; ++index) {
      if (ends[index] < starts[index]) {
        fail(Label{"key_end", index}, " must be at least key_start's, ", starts[index], ", got ", ends[index]);
      }
    }
  }

  void check_cu_seqlens() {
    attention::Layout& layout = inputs_.layout;
    if (!bounds_.first || !bounds_.second) fail("cu_seqlens_q and cu_seqlens_k must both be given");
    rank({"cu_seqlens_q", *bounds_.first}, 1, "[B + 1]");
    const int64_t count = bounds_.first->size(0);
    if (count < 1 || count > kMaxTokens) fail("cu_seqlens_q must have from 1 to 2^29 entries, got ", count);
    // A lone entry must be 0 too. The kernels check it as the end of one sequence, which may hold no token.
    layout.sequences = larger<int64_t>(count - 1, 1);

    const auto check_side = [&](const Argument& argument, const char* limit_name, int64_t limit, int rows) {
      if (limit < 0) fail(limit_name, " must not be negative, got ", limit);
      const int32_t* const entries = checked_entries(argument, count, "[B + 1]", rows);
      if (entries && entries[0] != 0) fail(Label{argument.name, 0}, " must be 0, got ", entries[0]);
      for (int index = 1; entries && index < count; ++index) {
        const int length = entries[index] - entries[index - 1];
        if (length < 0) {
          fail(Label{argument.name, index}, " must be at least the entry before it, ", entries[index - 1], ", got ",
               entries[index]);
        }
        if (length > limit)
          fail(limit_name, " must be at least the length of sequence ", index - 1, ", ", length, ", got ", limit);
      }
      return count == 1 ? 0 : at_most(limit, rows);
    };
    layout.max_queries =
        check_side({"cu_seqlens_q", *bounds_.first}, "max_seqlen_q", bounds_.max_queries, layout.query_rows);
    layout.max_keys = check_side({"cu_seqlens_k", *bounds_.second}, "max_seqlen_k", bounds_.max_keys, layout.key_rows);
  }

  Argument q_;
  const Tensor& k_;
  const Tensor& v_;
  Bounds bounds_;
  attention::Inputs inputs_{};
  Tensors kept_;
};

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v, const Bounds& bounds,
                                   const Scoring& scoring) {
  AttentionCall call(q, k, v, bounds, scoring);
  Tensor out = dense_like(q), lse = call.allocator.of(call.lse_type()).shaped(call.lse_shape());
  if (call.skips("forward")) return {torch::stable::zero_(out), torch::stable::fill_(lse, -INFINITY)};
  call.run(attention::Forward{call.inputs(), call.heads(out), data_of(lse)});
  return {out, lse};
}

// `deterministic` is for the backward pass.
std::tuple<Tensor, Tensor> attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                              std::optional<double> scale, bool causal, const Sizes& window,
                                              double softcap, bool /*deterministic*/, const OptionalTensor& key_start,
                                              const OptionalTensor& key_end) {
  return forward(q, k, v, {key_start, key_end}, {scale, causal, window, softcap});
}

std::tuple<Tensor, Tensor> attention_varlen_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                                     const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k,
                                                     int64_t max_seqlen_q, int64_t max_seqlen_k,
                                                     std::optional<double> scale, bool causal, const Sizes& window,
                                                     double softcap, bool /*deterministic*/) {
  return forward(q, k, v, {cu_seqlens_q, cu_seqlens_k, true, max_seqlen_q, max_seqlen_k},
                 {scale, causal, window, softcap});
}

// One token of each sequence, from its projections: see append.h.
Tensor attention_step(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& q_weight,
                      const OptionalTensor& k_weight, double eps, const Tensor& frequencies, double amplitude,
                      const Tensor& positions, const Tensor& keys, const Tensor& values) {
  const OptionalTensor none;
  const Tensor turned = dense_like(q);
  AttentionCall call(turned, keys, values, {none, none}, {std::nullopt, false, {-1, -1}, 0});
  const int64_t batch = q.size(0), dim = q.size(3), pairs = frequencies.numel();
  call.narrow_floating({"q", q});
  call.shape({"q", q}, {batch, 1, q.size(2), dim}, "[B, 1, H, D]");
  call.operand("k", k, {batch, 1, keys.size(2), dim}, "[B, 1, Hk, D]");
  call.operand("v", v, {batch, 1, keys.size(2), dim}, "[B, 1, Hk, D]");
  if (2 * pairs > dim) call.fail("frequencies must have at most ", dim / 2, " values, got ", pairs);
  const auto weights = [&](const char* name, const OptionalTensor& weight) {
    return weight ? call.vector<float>({name, *weight}, ScalarType::Float, dim) : nullptr;
  };
  Tensor out = dense_like(q), lse = call.allocator.of(call.lse_type()).shaped(call.lse_shape());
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
  call.run(attention::Forward{inputs, call.heads(out), data_of(lse), /*in_step=*/true});
  return out;
}

template <auto kWithLse>
struct WithoutLse;

template <class... Arguments, std::tuple<Tensor, Tensor> (*kWithLse)(Arguments...)>
struct WithoutLse<kWithLse> {
  static Tensor call(Arguments... arguments) { return std::get<0>(kWithLse(arguments...)); }
};

std::tuple<Tensor, Tensor, Tensor> attention_backward(const Tensor& grad_out, const OptionalTensor& grad_lse,
                                                      const Tensor& q, const Tensor& k, const Tensor& v,
                                                      const Tensor& out, const Tensor& lse,
                                                      const OptionalTensor& first_bounds,
                                                      const OptionalTensor& second_bounds, int64_t max_seqlen_q,
                                                      int64_t max_seqlen_k, std::optional<double> scale, bool causal,
                                                      const Sizes& window, double softcap, bool deterministic) {
  AttentionCall call(q, k, v, {first_bounds, second_bounds, q.dim() == 3, max_seqlen_q, max_seqlen_k},
                     {scale, causal, window, softcap});
  call.like_q({"out", out});
  call.like_q({"grad_out", grad_out});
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
const std::string kPadded =
    "(Tensor q, Tensor k, Tensor v, " + kOptions + ", Tensor? key_start=None, Tensor? key_end=None)";
const std::string kPacked =
    "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt "
    "max_seqlen_k, " +
    kOptions + ")";

const Operators operators{
    {"attention" + kPadded + " -> Tensor", TORCH_BOX(&WithoutLse<attention_with_lse>::call)},
    {"attention_with_lse" + kPadded + " -> (Tensor, Tensor)", TORCH_BOX(&attention_with_lse)},
    {"attention_varlen" + kPacked + " -> Tensor", TORCH_BOX(&WithoutLse<attention_varlen_with_lse>::call)},
    {"attention_varlen_with_lse" + kPacked + " -> (Tensor, Tensor)", TORCH_BOX(&attention_varlen_with_lse)},
    {"_attention_step(Tensor q, Tensor k, Tensor v, Tensor? q_weight, Tensor? k_weight, float eps, Tensor frequencies, "
     "float amplitude, Tensor positions, Tensor(a!) keys, Tensor(b!) values) -> Tensor",
     TORCH_BOX(&attention_step)},
    // The bounds are cu_seqlens if q is 3-D, and else key ranges.
    {"_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
     "Tensor? first_bounds, Tensor? second_bounds, SymInt max_seqlen_q, SymInt max_seqlen_k, " +
         kOptions + ") -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&attention_backward)},
};

}  // namespace

}  // namespace tilewright::ops
