// Between torch's tensors and the kernels' plain views: conversion and allocation.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "core/index_view.h"
#include "core/tensor_view.h"
#include "ops/dry_run.h"
#include "runtime/out_of_memory.h"

namespace tilewright::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalType = std::optional<ScalarType>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<int64_t>;

inline Sizes sizes_of(const Tensor& tensor) { return Sizes(tensor.sizes().begin(), tensor.sizes().end()); }

// The floating-point types that kernels know.
inline constexpr std::pair<ScalarType, DType> kKnownDtypes[] = {{ScalarType::BFloat16, DType::kBFloat16},
                                                                {ScalarType::Half, DType::kFloat16},
                                                                {ScalarType::Float, DType::kFloat32},
                                                                {ScalarType::Double, DType::kFloat64},
                                                                {ScalarType::Float8_e4m3fn, DType::kE4M3},
                                                                {ScalarType::Float8_e5m2, DType::kE5M2},
                                                                {ScalarType::Float8_e4m3fnuz, DType::kE4M3Fnuz},
                                                                {ScalarType::Float8_e5m2fnuz, DType::kE5M2Fnuz}};

inline std::optional<DType> known_dtype(ScalarType type) {
  for (const auto& [scalar_type, dtype] : kKnownDtypes) {
    if (scalar_type == type) return dtype;
  }
  return std::nullopt;
}

inline DType dtype_of(const Tensor& tensor) {
  const std::optional<DType> known = known_dtype(tensor.scalar_type());
  return known ? *known : dtype_of_size(tensor.element_size());
}

// The const pointer, since asking for a mutable one would copy a copy-on-write input. A meta tensor's is its offset
// from null, which would mean that it is absent; a dry run moves it to where it is as aligned as torch would allocate
// it.
template <class T = char>
T* data_of(const Tensor& tensor) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) + (dry_run ? 256 : 0));
}

// A vector, a matrix or a stack of them, as it is.
inline TensorView as_view(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const DType dtype = dtype_of(tensor);
  const auto size = [&](size_t back) { return back <= sizes.size() ? sizes[sizes.size() - back] : 1; };
  const auto stride = [&](size_t back) {
    return back <= sizes.size() ? strides[sizes.size() - back] * element_bytes(dtype) : 0;
  };
  return {data_of(tensor), dtype, size(2), size(1), stride(2), stride(1), size(3), stride(3)};
}

inline TensorView as_view(const OptionalTensor& tensor) { return tensor ? as_view(*tensor) : TensorView{}; }

// A contiguous tensor as a matrix. Unlike as_flat's, a single row keeps its stride.
inline TensorView dense_view(const Tensor& tensor, int64_t rows, int64_t cols) {
  return TensorView::dense(data_of(tensor), dtype_of(tensor), rows, cols);
}

// The dimensions before the last become the rows. In a stack, those before the last two become the layers.
enum class Flatten { kToMatrix, kToStack };

// A tensor of any rank. Clears `in_place` if no one stride steps through the dimensions that are joined.
inline TensorView as_flat(const Tensor& tensor, Flatten form = Flatten::kToMatrix, bool* in_place = nullptr) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t bytes = tensor.element_size();
  const auto join = [&](int begin, int end, int64_t stride) {
    int64_t size = 1;
    for (int dim = end - 1; dim >= std::max(begin, 0); size *= sizes[dim--]) {
      if (sizes[dim] == 1) continue;
      if (size == 1) stride = strides[dim] * bytes;
      if (in_place && strides[dim] * bytes != size * stride) *in_place = tensor.numel() == 0;
    }
    return std::pair(size, stride);
  };
  const int last = static_cast<int>(sizes.size()) - 1, first_row_dim = form == Flatten::kToStack ? last - 1 : 0;
  const auto [cols, col_stride] = join(last, last + 1, bytes);
  const auto [rows, row_stride] = join(first_row_dim, last, 0);
  const auto [layers, layer_stride] = join(0, first_row_dim, 0);
  return {data_of(tensor), dtype_of(tensor), rows, cols, row_stride, col_stride, layers, layer_stride};
}

// A vector or a matrix.
inline IndexView as_indices(const Tensor& tensor) {
  const bool matrix = tensor.dim() == 2;
  return {data_of(tensor),
          tensor.scalar_type() == ScalarType::Long,
          matrix ? static_cast<int>(tensor.size(1)) : 1,
          tensor.size(0),
          tensor.stride(0),
          matrix ? tensor.stride(1) : 0};
}

// Makes uninitialised dense tensors of one dtype on one device.
struct Allocator {
  int32_t dtype = 0;
  int32_t device_type = 0;
  int32_t device_index = 0;

  static Allocator like(const Tensor& tensor) {
    Allocator allocator;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &allocator.dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &allocator.device_type));
    allocator.device_index = tensor.get_device_index();
    return allocator;
  }

  Allocator of(ScalarType type) const {
    return {torch::stable::detail::to<int32_t>(torch::stable::detail::from(type)), device_type, device_index};
  }

  template <class... Sizes>
  Tensor empty(Sizes... extents) const {
    return shaped(std::array<int64_t, sizeof...(Sizes)>{static_cast<int64_t>(extents)...});
  }

  // With `column_major`, the last two dimensions swap places in memory.
  Tensor shaped(std::span<const int64_t> sizes, bool column_major = false) const {
    const int rank = sizes.size();
    int64_t usual[8] = {};
    std::vector<int64_t> many(rank > std::ssize(usual) ? rank : 0);
    int64_t* const strides = many.empty() ? usual : many.data();
    int64_t elements = 1;
    for (int step = 0; step < rank; ++step) {
      const int dim = rank - 1 - (column_major && step < 2 ? 1 - step : step);
      strides[dim] = elements;
      if (__builtin_mul_overflow(elements, std::max<int64_t>(sizes[dim], 1), &elements)) {
        throw std::runtime_error("tilewright: the result would have 2^63 elements or more");
      }
    }
    AtenTensorHandle handle = nullptr;
    if (aoti_torch_empty_strided(rank, sizes.data(), strides, dtype, device_type, device_index, &handle)) {
      // Some batch-size finders look for the words "CUDA out of memory."
      const std::string device = device_type == aoti_torch_device_type_cuda() ? "CUDA" : "CPU";
      throw_out_of_memory(device + " out of memory. tilewright could not allocate " + std::to_string(elements) +
                          " elements of " + std::to_string(aoti_torch_dtype_element_size(dtype)) + " bytes");
    }
    return Tensor(handle);
  }
};

// A dense matrix at the start of a vector's memory.
inline Tensor leading_matrix(const Tensor& vector, int64_t rows, int64_t cols) {
  const int64_t sizes[] = {rows, cols}, strides[] = {std::max<int64_t>(cols, 1), 1};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(vector.get(), 2, sizes, strides, 0, &handle));
  return Tensor(handle);
}

inline Tensor dense_like(const Tensor& tensor) { return Allocator::like(tensor).shaped(tensor.sizes()); }

// Copies and zeros are made here too, since the stable ABI's own functions do not tell why they failed.
inline Tensor dense_copy(const Tensor& tensor) {
  Tensor copy = dense_like(tensor);
  return torch::stable::copy_(copy, tensor);
}

inline Tensor as_contiguous(const Tensor& tensor) { return tensor.is_contiguous() ? tensor : dense_copy(tensor); }

// Whether the rows are contiguous, in order, less than 2^31 bytes apart, and aligned if their length allows.
inline bool is_plain(const TensorView& matrix, int alignment) {
  const int64_t length = matrix.cols * matrix.bytes();
  const bool in_order = matrix.row_stride >= length && matrix.row_stride < int64_t{1} << 31;
  return matrix.has_contiguous_rows() && in_order && (matrix.rows_aligned(alignment) || length % alignment);
}

// The matrix, or a plain copy of it.
inline Tensor with_plain_rows(const Tensor& tensor) {
  return is_plain(as_view(tensor), 16) ? tensor : dense_copy(tensor);
}

inline Tensor zeroed(Tensor tensor) { return torch::stable::zero_(tensor); }

}  // namespace tilewright::ops
