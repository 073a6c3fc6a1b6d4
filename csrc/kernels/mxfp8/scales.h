// MXFP8's scales: how a block's is chosen, what its byte means, and where it lies.
#pragma once

#include "core/fp8.h"
#include "core/tensor_view.h"

namespace tilewright::mxfp8 {

inline constexpr int kBlockSize = 32;
inline constexpr uint32_t kNanScale = 255;

// Tells the compiler that a format is not FNUZ.
TW_HOST_DEVICE DType ocp_only(DType format) { return format == DType::kE4M3 ? DType::kE4M3 : DType::kE5M2; }

enum class Rounding { kCeil, kFloor };

// Works on the bits of a block's largest magnitude, so it is exact.
class ScaleChooser {
 public:
  ScaleChooser() = default;

  // Adding `carry_` raises the exponent exactly where the mantissa is above that of the format's largest value.
  ScaleChooser(DType format, Rounding rounding)
      : carry_(rounding == Rounding::kCeil ? kMantissaBits - (to_bits(largest_value(format)) & kMantissaBits) : 0),
        largest_exponent_((to_bits(largest_value(format)) >> 23) - 127) {}

  TW_HOST_DEVICE uint32_t operator()(uint32_t magnitude) const {
    return magnitude < kInfinityBits ? larger((magnitude + carry_) >> 23, largest_exponent_) - largest_exponent_
                                     : kNanScale;
  }

 private:
  static constexpr uint32_t kMantissaBits = 0x7fffff;

  uint32_t carry_;
  uint32_t largest_exponent_;
};

// 2^(127 - scale). ScaleChooser stays below 248, so this is a normal float.
TW_HOST_DEVICE float inverse_of(uint32_t scale) {
  return from_bits(scale == kNanScale ? kMagnitudeBits : (254 - scale) << 23);
}

// 2^(scale - 127), which is subnormal for 0.
TW_HOST_DEVICE float value_of(uint32_t scale) {
  return from_bits(scale == kNanScale ? kMagnitudeBits : larger(scale << 23, 1u << 22));
}

// The bits of `code * scale`, which saturates unless the code itself is infinite.
template <DType kOutput>
TW_HOST_DEVICE uint32_t scaled_element(float code, float scale) {
  constexpr uint32_t kLargest = kOutput == DType::kFloat16    ? 0x477fe000
                                : kOutput == DType::kBFloat16 ? 0x7f7f0000
                                                              : 0x7f7fffff;
  const uint32_t product = to_bits(code * scale), magnitude = product & kMagnitudeBits;
  const uint32_t limit = larger(kLargest, (to_bits(code) | -(magnitude > kInfinityBits)) & kMagnitudeBits);
  return narrow<kOutput>(from_bits((product ^ magnitude) | smaller(magnitude, limit)));
}

// Up to this scale no code overflows.
TW_HOST_DEVICE uint32_t largest_harmless_scale(DType format, DType output) {
  return 127 + (output == DType::kFloat16 ? 15 : 127) - (format == DType::kE4M3 ? 8 : 15);
}

// A line is a row or a column, whichever the blocks run along. Plain scales are a matrix of lines by blocks. Swizzled
// ones come in panels of 128 lines by 4 blocks: their view's rows are the bands of 128 lines, and its columns bytes.
struct Scales {
  static constexpr int kPanelLines = 128, kPanelBlocks = 4, kPanelBytes = kPanelLines * kPanelBlocks;

  TensorView view;
  bool swizzled;

  static int64_t band_bytes(int64_t blocks) { return ceil_div(blocks, kPanelBlocks) * kPanelBytes; }

  // From one line's scale to the next, within 32 lines.
  TW_HOST_DEVICE int64_t line_stride() const { return swizzled ? 16 * view.col_stride : view.row_stride; }

  TW_HOST_DEVICE uint8_t* at(int64_t layer, uint64_t line, uint64_t block) const {
    if (!swizzled) return reinterpret_cast<uint8_t*>(view.at(layer, line, block));
    const uint32_t in_panel = line % 32 * 16 + line % kPanelLines / 32 * kPanelBlocks + block % kPanelBlocks;
    return reinterpret_cast<uint8_t*>(
        view.at(layer, line / kPanelLines, block / kPanelBlocks * kPanelBytes + in_panel));
  }
};

}  // namespace tilewright::mxfp8
