// A register tile's FP8 codes.
#pragma once

#include "arch/fp8_conversions.cuh"
#include "core/activation.h"
#include "tile/reg_tile.cuh"

namespace tilewright {

// Element (row, col) is first multiplied by scale_of(row, col).
template <DType kDType, int kRows, int kCols, class ScaleOf>
TW_DEVICE auto encode_tile(const RegTile<kDType, kRows, kCols>& tile, DType format, ScaleOf scale_of) {
  RegTile<DType::kByte, kRows, kCols> codes;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    float scaled[kCols];
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
      scaled[col] = math::multiply(tile.value(row, col), scale_of(row, col));
    }
    encode_fp8_words(scaled, format, codes.words[row]);
  }
  return codes;
}

}  // namespace tilewright
