// What the mixture-of-experts operators share: a call's slots, and the steps between tokens and sorted rows.
#pragma once

#include "kernels/moe/config.h"
#include "ops/call.h"

namespace tilewright::ops {

class RoutingCall : public Call {
 public:
  using Call::Call;

  // With `tokens` of -1, any number will do.
  void check_slots(const Argument& indices, int64_t tokens, const char* weights_name = nullptr,
                   const OptionalTensor& weights = std::nullopt) const {
    rank(indices, 2, "[T, k]");
    this->indices(indices);
    device(indices, model_);
    const int64_t per_token = indices.tensor.size(1);
    if (tokens >= 0) shape(indices, {tokens, per_token}, "[T, k]");
    if (std::max({indices.tensor.numel(), indices.tensor.size(0), per_token}) > kMaxIndices) {
      fail(indices, " must have at most ", kMaxIndices, " elements, got shape ", shape_text(indices.tensor.sizes()));
    }
    if (!weights) return;
    const Argument argument{weights_name, *weights};
    floating(argument);
    device(argument, model_);
    shape(argument, indices.tensor.sizes(), "[T, k]");
  }

  // Each entry must name one of `count` things, or none.
  void check_entries(const Argument& indices, int64_t count, const char* things) const {
    const OptionalTensor readable = values_to_check(indices.tensor);
    if (!readable) return;
    const IndexView slots = as_indices(*readable);
    for (int slot = 0; slot < slots.size(); ++slot) {
      const int token = slot / slots.cols, choice = slot % slots.cols;
      if (slots.below(count, token, choice) != IndexView::kBad) continue;
      fail(indices, "[", token, ", ", choice, "] must name one of the ", count, " ", things, ", or be -1 or ", count,
           " for none, got ", slots.at(token, choice));
    }
  }

  Allocator integers() const { return allocator.of(ScalarType::Int); }

  Allocator accumulators() const {
    return model_.tensor.scalar_type() == ScalarType::Double ? allocator : allocator.of(ScalarType::Float);
  }

  OptionalTensor empty_weights(int64_t rows, bool wanted) const {
    return wanted ? OptionalTensor(accumulators().empty(rows, 1)) : std::nullopt;
  }

  // Fills `ptr`, `positions` and `sources`.
  void sort(const Tensor& top_k_index, int experts, int32_t* ptr, int32_t* positions, const moe::Sources& sources,
            const TensorView& weights = {}) {
    check_entries({"top_k_index", top_k_index}, experts, "experts");
    run(moe::Sort{as_indices(top_k_index), experts, weights, ptr, positions, sources}, "sort");
  }

  // Here and below, matrices have plain rows.
  Tensor gather(const Tensor& values, const moe::Sources& sources, int64_t rows, const char* step = nullptr) {
    const Tensor out = allocator.empty(rows, values.size(1));
    run(moe::Gather{as_view(values), sources, as_view(out)}, step);
    return out;
  }

  Tensor combine(const Tensor& rows, const IndexView& positions, const OptionalTensor& weights = std::nullopt,
                 const char* step = nullptr) {
    const Tensor out = allocator.empty(positions.rows, rows.size(1));
    run(moe::Combine{as_view(rows), positions, as_view(weights), as_view(out)}, step);
    return out;
  }
};

}  // namespace tilewright::ops
