// What the mixture-of-experts operators share: a call's slots, and the steps between tokens and sorted rows.
#pragma once

#include "kernels/moe/moe.h"
#include "ops/checks.h"
#include "ops/executor.h"

namespace tilewright::ops {

using OptionalTensor = std::optional<Tensor>;

// The matrix, or a copy of it, with contiguous rows that are aligned if their length allows.
inline Tensor with_plain_rows(const Tensor& tensor) {
  const Matrix matrix = as_matrix(tensor);
  const bool aligned = matrix.rows_aligned(16) || matrix.cols * element_bytes(matrix.dtype) % 16;
  if (matrix.col_stride == 1 && matrix.row_stride >= matrix.cols && matrix.row_stride < 1 << 30 && aligned)
    return tensor;
  return dense_copy(tensor);
}

inline moe::Indices as_indices(const Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.size(0),   static_cast<int>(tensor.size(1)),
          tensor.stride(0),        tensor.stride(1), tensor.scalar_type() == ScalarType::Long};
}

inline int32_t* integers_of(const Tensor& tensor) { return static_cast<int32_t*>(tensor.mutable_data_ptr()); }

// The tensors behind moe::Sources.
struct RowSources {
  Tensor tokens;
  OptionalTensor weights;

  moe::Sources plain() const { return {integers_of(tokens), {}}; }
  moe::Sources weighted() const { return {integers_of(tokens), as_matrix(weights)}; }
};

struct Routing {
  Tensor ptr;
  Tensor positions;
  RowSources sources;

  gemm::Offsets offsets() const { return {ptr.const_data_ptr(), 1, static_cast<int>(ptr.size(0) - 1), false}; }
};

class RoutingCall : public Checks {
 public:
  // `model` is a matrix that sets the call's dtype and device.
  RoutingCall(const char* op, const Argument& model, const char* dims)
      : Checks{op},
        model_(checked(model, dims)),
        executor(op, model.tensor),
        allocator(Allocator::like(model.tensor)) {}

  // With `tokens` of -1, any number will do.
  void check_slots(const Argument& indices, int64_t tokens, const char* weights_name = nullptr,
                   const OptionalTensor& weights = std::nullopt) const {
    rank(indices, 2, "[T, k]");
    this->indices(indices);
    device(indices, model_);
    const int64_t per_token = indices.tensor.size(1);
    if (tokens >= 0) shape(indices, {tokens, per_token}, "[T, k]");
    if (std::max({indices.tensor.numel(), indices.tensor.size(0), per_token}) > moe::kMaxRows) {
      fail(indices, " must have at most ", moe::kMaxRows, " elements, got shape ", shape_text(indices.tensor.sizes()));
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
    const moe::Indices slots = as_indices(*readable);
    for (int slot = 0; slot < slots.slots(); ++slot) {
      const int token = slot / slots.per_token, choice = slot % slots.per_token;
      if (slots.below(count, token, choice) != moe::Indices::kBad) continue;
      fail(indices, "[", token, ", ", choice, "] must name one of the ", count, " ", things, ", or be -1 or ", count,
           " for none, got ", slots.entry(token, choice));
    }
  }

  Allocator integers() const { return allocator.of(ScalarType::Int); }

  Allocator accumulators() const {
    return model_.tensor.scalar_type() == ScalarType::Double ? allocator : allocator.of(ScalarType::Float);
  }

  RowSources empty_sources(int64_t rows, bool weighted) const {
    return {integers().empty(rows), weighted ? OptionalTensor(accumulators().empty(rows, 1)) : std::nullopt};
  }

  Routing sort(const Tensor& top_k_index, int experts, const OptionalTensor& weights = std::nullopt) {
    check_entries({"top_k_index", top_k_index}, experts, "experts");
    const Routing routing{integers().empty(experts + 1), integers().shaped(top_k_index.sizes()),
                          empty_sources(top_k_index.numel(), weights.has_value())};
    executor.run(moe::Sort{as_indices(top_k_index), experts, as_matrix(weights), integers_of(routing.ptr),
                           integers_of(routing.positions), routing.sources.weighted()});
    return routing;
  }

  // Here and below, matrices have plain rows.
  Tensor gather(const Tensor& values, const moe::Sources& sources, int64_t rows) {
    const Tensor out = allocator.empty(rows, values.size(1));
    executor.run(moe::Gather{as_matrix(values), sources, as_matrix(out)});
    return out;
  }

  Tensor combine(const Tensor& rows, const Tensor& positions, const OptionalTensor& weights = std::nullopt) {
    const Tensor out = allocator.empty(positions.size(0), rows.size(1));
    executor.run(moe::Combine{as_matrix(rows), as_indices(positions), as_matrix(weights), as_matrix(out)});
    return out;
  }

 protected:
  const Argument model_;

 public:
  Executor executor;
  const Allocator allocator;

 private:
  const Argument& checked(const Argument& model, const char* dims) const {
    rank(model, 2, dims);
    floating(model);
    return model;
  }
};

}  // namespace tilewright::ops
