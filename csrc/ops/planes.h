// Tensors of any rank as matrices, or stacks of them.
#pragma once

#include "core/plane.h"
#include "ops/tensors.h"

namespace tilewright::ops {

// The dimensions before the last become the rows. In a stack, those before the last two become the layers.
enum class Flatten { kToMatrix, kToStack };

struct Flat {
  int64_t layers;
  int64_t rows;
  int64_t cols;
  Plane plane;
  bool in_place;  // false if no one stride steps through the dimensions that were joined
};

inline Flat as_flat(const Tensor& tensor, Flatten form = Flatten::kToMatrix) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t bytes = tensor.element_size();
  bool in_place = true;
  const auto join = [&](int begin, int end, int64_t stride) {
    int64_t size = 1;
    for (int dim = end - 1; dim >= std::max(begin, 0); size *= sizes[dim--]) {
      if (sizes[dim] == 1) continue;
      if (size == 1) stride = strides[dim] * bytes;
      in_place &= strides[dim] * bytes == size * stride;
    }
    return std::pair(size, stride);
  };
  const int last = static_cast<int>(sizes.size()) - 1, first_row_dim = form == Flatten::kToStack ? last - 1 : 0;
  const auto [cols, col_stride] = join(last, last + 1, bytes);
  const auto [rows, row_stride] = join(first_row_dim, last, 0);
  const auto [layers, layer_stride] = join(0, first_row_dim, 0);
  // The const pointer, since asking for a mutable one would copy a copy-on-write input.
  char* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {layers, rows, cols, {data, row_stride, col_stride, layer_stride}, in_place || tensor.numel() == 0};
}

}  // namespace tilewright::ops
