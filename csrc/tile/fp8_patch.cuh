// A patch's FP8 codes.
#pragma once

#include "arch/fp8_conversions.cuh"
#include "core/activation.h"
#include "tile/patch.cuh"

namespace tilewright {

// The codes of a patch, whose element (row, col) is multiplied by scale_of(row, col).
template <Element kElement, int kRows, int kCols, int kBytes, class ScaleOf>
TW_DEVICE Patch<kRows, kCols, 1> encode_patch(const Patch<kRows, kCols, kBytes>& patch, Fp8 format, ScaleOf scale_of) {
  Patch<kRows, kCols, 1> codes;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float scaled[kCols];
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
      scaled[col] = math::multiply(patch.template value<kElement>(row, col), scale_of(row, col));
    }
    encode_fp8_words(scaled, format, codes.words[row]);
  }
  return codes;
}

}  // namespace tilewright
