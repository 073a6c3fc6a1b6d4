// mma.sync: a warp's 16 x 8 tile over 32 bytes of K. For T = float the operands are TF32.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "arch/conversions.cuh"

namespace tilewright {

template <class T>
TW_DEVICE void warp_mma(float (&accumulator)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, float>, cute::SM80_16x8x8_F32TF32TF32F32_TN,
                                  std::conditional_t<std::is_same_v<T, Float16>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                                     cute::SM80_16x8x16_F32BF16BF16F32_TN>>;
  Atom::fma(accumulator[0], accumulator[1], accumulator[2], accumulator[3], a[0], a[1], a[2], a[3], b0, b1,
            accumulator[0], accumulator[1], accumulator[2], accumulator[3]);
}

// Of unsigned bytes in A with signed ones in B.
TW_DEVICE void warp_mma_bytes(uint32_t (&accumulator)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  cute::SM80_16x8x32_S32U8S8S32_TN::fma(accumulator[0], accumulator[1], accumulator[2], accumulator[3], a[0], a[1],
                                        a[2], a[3], b0, b1, accumulator[0], accumulator[1], accumulator[2],
                                        accumulator[3]);
}

}  // namespace tilewright
