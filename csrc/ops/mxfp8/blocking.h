// The shape of an MXFP8 tensor's scales, and the kernels' view of them.
#pragma once

#include "kernels/mxfp8/config.h"
#include "ops/tensors.h"

namespace tilewright::ops {

class Blocking {
 public:
  using Scales = mxfp8::Scales;

  Blocking(const Sizes& sizes, int64_t dim, bool swizzle) : sizes_(sizes), along_cols_(dim == -2), swizzle_(swizzle) {}

  const Sizes& data_shape() const { return sizes_; }

  Sizes scale_shape() const {
    Sizes shape = sizes_;
    shape.end()[along_cols_ ? -2 : -1] = blocks();
    if (swizzle_) {
      shape.pop_back();
      shape.back() = ceil_div(sizes_.end()[along_cols_ ? -1 : -2], Scales::kPanelLines) * Scales::band_bytes(blocks());
    }
    return shape;
  }

  // A swizzled matrix is one row of its tensor.
  Flatten scale_form(Flatten data_form) const { return swizzle_ ? Flatten::kToMatrix : data_form; }

  Scales view(const TensorView& scales) const {
    if (!swizzle_) return {along_cols_ ? scales.transposed() : scales, false};
    TensorView bands = scales.stacked(scales.rows, scales.row_stride);
    bands.row_stride = Scales::band_bytes(blocks()) * scales.col_stride;
    return {bands, true};
  }

 private:
  int64_t blocks() const { return ceil_div(sizes_.end()[along_cols_ ? -2 : -1], mxfp8::kBlockSize); }

  Sizes sizes_;
  bool along_cols_;
  bool swizzle_;
};

}  // namespace tilewright::ops
