// Between torch's tensors and the kernels' plain views: conversion and allocation.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/matrix.h"
#include "runtime/out_of_memory.h"

namespace tilewright::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline std::optional<DType> floating_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    default:
      return std::nullopt;
  }
}

// The last two dimensions of a floating-point tensor. A vector becomes one row.
inline Matrix as_matrix(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const size_t last = sizes.size() - 1;
  // The const pointer, since asking for a mutable one would copy a copy-on-write input.
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())),
          *floating_dtype(tensor),
          last ? sizes[last - 1] : 1,
          sizes[last],
          last ? strides[last - 1] : 0,
          strides[last]};
}

inline Matrix as_matrix(const std::optional<Tensor>& tensor) { return tensor ? as_matrix(*tensor) : Matrix{}; }

inline MatrixStack as_stack(const Tensor& tensor) { return {as_matrix(tensor), tensor.stride(0)}; }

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
    std::vector<int64_t> strides(rank);
    int64_t elements = 1;
    for (int step = 0; step < rank; ++step) {
      const int dim = rank - 1 - (column_major && step < 2 ? 1 - step : step);
      strides[dim] = elements;
      if (__builtin_mul_overflow(elements, std::max<int64_t>(sizes[dim], 1), &elements)) {
        throw std::runtime_error("tilewright: the result would have 2^63 elements or more");
      }
    }
    AtenTensorHandle handle = nullptr;
    if (aoti_torch_empty_strided(rank, sizes.data(), strides.data(), dtype, device_type, device_index, &handle)) {
      // Some batch-size finders look for the words "CUDA out of memory."
      const std::string device = device_type == aoti_torch_device_type_cuda() ? "CUDA" : "CPU";
      throw_out_of_memory(device + " out of memory. tilewright could not allocate " + std::to_string(elements) +
                          " elements of " + std::to_string(aoti_torch_dtype_element_size(dtype)) + " bytes");
    }
    return Tensor(handle);
  }
};

inline Tensor dense_like(const Tensor& tensor) { return Allocator::like(tensor).shaped(tensor.sizes()); }

// Copies and zeros are made here too, since the stable ABI's own functions do not tell why they failed.
inline Tensor dense_copy(const Tensor& tensor) {
  Tensor copy = dense_like(tensor);
  return torch::stable::copy_(copy, tensor);
}

inline Tensor as_contiguous(const Tensor& tensor) { return tensor.is_contiguous() ? tensor : dense_copy(tensor); }

inline Tensor zeroed(Tensor tensor) { return torch::stable::zero_(tensor); }

}  // namespace tilewright::ops
