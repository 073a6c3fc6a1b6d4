// What attention's operators and both passes share, checked.
#pragma once

#include <cmath>

#include "ops/attention/bounds.h"

namespace tilewright::ops {

enum class AttentionForm { kPadded, kPacked, kPaged };

struct AttentionOptions {
  std::optional<double> scale;
  bool causal;
  const Sizes& window;
  double softcap;
  double dropout_p;
  const OptionalTensor& dropout_seed;
};

class AttentionCall : public Call {
  using Heads = attention::Heads;
  using enum AttentionForm;

 public:
  AttentionCall(AttentionForm form, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options)
      : Call(form == kPadded   ? "attention"
             : form == kPacked ? "attention_varlen"
                               : "attention_paged",
             {"q", q}),
        form_(form),
        k_(k),
        v_(v) {
    check_tensors();
    check_scoring(options);
    check_dropout(options.dropout_p, options.dropout_seed);
  }

  AttentionBounds& bounds() { return bounds_; }

  // Without a query or a key there is nothing for a kernel to do.
  bool skips(const char* step) const {
    const bool trivial = model_.tensor.numel() == 0 || k_.numel() == 0 || inputs_.layout.key_rows == 0;
    if (trivial) executor.skip(step);
    return trivial;
  }

  // For the forward pass.
  void follow_invariance() {
    if (inputs_.layout.dropout.on()) refuse_invariance("dropout's mask depends on a token's place in the batch");
    if (executor.info.amd) refuse_invariance("only NVIDIA's GPUs and the CPU have kernels for that");
    inputs_.layout.invariant = batch_invariant;
  }

  Tensor new_out() const { return allocator.shaped(out_shape()); }
  OptionalTensor new_lse(bool wanted) const {
    return wanted || !executor.on_gpu() ? OptionalTensor(allocator.of(lse_type()).shaped(lse_shape())) : std::nullopt;
  }

  void like_out(const Argument& argument) const {
    shape(argument, out_shape(), "of the output");
    same_dtype_and_device(argument, model_);
  }

  void* statistics(const Argument& argument) {
    shape(argument, lse_shape(), "of lse");
    dtype(argument, lse_type());
    device(argument, model_);
    return data_of(kept_.emplace_back(as_contiguous(argument.tensor)));
  }

  template <class T>
  const T* vector(const Argument& argument, ScalarType type, int64_t count) {
    shape(argument, {count}, "of a vector");
    dtype(argument, type);
    device(argument, model_);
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
    inputs_.q = heads(model_.tensor);
    inputs_.k = heads(k_);
    inputs_.v = heads(v_);
    return inputs_;
  }

 private:
  ScalarType lse_type() const {
    return model_.tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
  }

  Sizes lse_shape() const {
    const attention::Layout& layout = inputs_.layout;
    return form_ == kPadded ? Sizes{layout.batch, layout.query_heads, layout.query_rows}
                            : Sizes{layout.query_heads, layout.query_rows};
  }

  Sizes out_shape() const {
    Sizes sizes = sizes_of(model_.tensor);
    sizes.back() = inputs_.layout.value_dim;
    return sizes;
  }

  int head_dim(const Argument& argument) const {
    const int64_t dim = argument.tensor.sizes().back();
    if (dim % 8 || dim < 8 || dim > attention::kMaxDim)
      fail(argument, "'s head dimension must be a multiple of 8 from 8 to ", attention::kMaxDim, ", got ", dim);
    return dim;
  }

  void check_tensors() {
    const Tensor& q = model_.tensor;
    const Argument k{form_ == kPaged ? "k_cache" : "k", k_}, v{form_ == kPaged ? "v_cache" : "v", v_};
    const int query_rank = form_ == kPadded ? 4 : 3, key_rank = form_ == kPacked ? 3 : 4;
    const char* const query_dims = form_ == kPadded ? "[B, S, H, D]" : "[total, H, D]";
    const char* const key_dims = form_ == kPaged ? "[pages, page size, H, D]" : query_dims;
    rank(model_, query_rank, query_dims);
    for (const Argument& argument : {k, v}) rank(argument, key_rank, key_dims);
    floating(model_);
    for (const Argument& argument : {k, v}) same_dtype_and_device(argument, model_);

    attention::Layout& layout = inputs_.layout;
    Sizes expected = sizes_of(k_);
    expected.back() = layout.dim = head_dim(model_);
    if (form_ == kPadded) expected.front() = q.size(0);
    shape(k, expected, key_dims);
    expected.back() = layout.value_dim = head_dim(v);
    shape(v, expected, key_dims);
    const int64_t query_heads = q.size(query_rank - 2), key_heads = k_.size(key_rank - 2);
    if (key_heads ? query_heads % key_heads || !query_heads : query_heads)
      fail("q's heads must be a positive multiple of ", k, "'s, ", key_heads, ", got ", query_heads);
    for (const Argument& argument : {model_, k}) {
      if (std::ranges::max(argument.tensor.sizes()) > attention::kMaxTokens)
        fail(argument, " must have no size above 2^29, got shape ", shape_text(argument.tensor.sizes()));
    }

    layout.dtype = dtype_of(q);
    layout.batch = layout.sequences = form_ == kPadded ? q.size(0) : 1;
    layout.max_queries = layout.query_rows = q.size(query_rank - 3);
    layout.max_keys = layout.key_rows = k_.size(key_rank - 3);
    layout.query_heads = query_heads;
    layout.key_heads = key_heads;
  }

  void check_scoring(const AttentionOptions& options) {
    inputs_.scale = options.scale.value_or(1 / std::sqrt(inputs_.layout.dim));
    inputs_.softcap = options.softcap;
    if (!std::isfinite(inputs_.scale)) fail("softmax_scale must be finite, got ", inputs_.scale);
    if (!(inputs_.softcap >= 0 && std::isfinite(inputs_.softcap))) {
      fail("softcap must be finite and not negative, got ", inputs_.softcap);
    }
    // Beyond these a cap does nothing, or leaves nothing, that could be told. Within them it fits float32.
    if (inputs_.softcap > 0) inputs_.softcap = std::clamp(inputs_.softcap, 1e-30, 1e30);
    if (options.window.size() != 2) fail("window_size must be (left, right), got ", shape_text(options.window));
    inputs_.layout.reach = attention::Reach::of(options.causal, options.window[0], options.window[1]);
  }

  void check_dropout(double rate, const OptionalTensor& seed) {
    if (!(rate >= 0 && rate <= 1)) fail("dropout_p must be within 0..1, got ", rate);
    if (rate == 0) return;
    if (!seed) fail("dropout_seed must be a random int64 tensor of shape [1] for a dropout_p of ", rate, ", got None");
    inputs_.layout.dropout =
        attention::Dropout::of(rate, vector<int64_t>({"dropout_seed", *seed}, ScalarType::Long, 1));
  }

  AttentionForm form_;
  const Tensor& k_;
  const Tensor& v_;
  attention::Inputs inputs_{};
  AttentionBounds bounds_{*this, model_, inputs_.layout};
  Tensors kept_;
};

}  // namespace tilewright::ops
