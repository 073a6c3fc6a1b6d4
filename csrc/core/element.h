// Floating-point elements as raw bits, on the host and the GPU. Needs no toolkit header, so NVRTC compiles it too.
#pragma once

#include "core/host_device.h"

namespace tilewright {

enum class Element { kBFloat16, kFloat16, kFloat32, kByte };

TW_HOST_DEVICE constexpr int element_bytes(Element element) {
  return element == Element::kByte ? 1 : element == Element::kFloat32 ? 4 : 2;
}

inline constexpr uint32_t kMagnitudeBits = 0x7fffffff;  // also a NaN
inline constexpr uint32_t kInfinityBits = 0x7f800000;

TW_HOST_DEVICE uint32_t to_bits(float value) {
#if defined(__CUDA_ARCH__)
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(uint32_t, value);
#endif
}

TW_HOST_DEVICE float from_bits(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

// The mantissa's length and the exponent's bias of a format narrower than fp32. Both conversions are free of
// branches, so that a CPU loop over them is vectorised.
struct SmallFloat {
  int mantissa_bits;
  int bias;

  // The code of the value nearest to `magnitude`, ties to even, as if the exponent had no upper limit.
  TW_HOST_DEVICE uint32_t nearest_code(float magnitude) const {
    const int dropped = 23 - mantissa_bits;
    const uint32_t smallest_normal = (128u - bias) << 23;
    const uint32_t exponent = larger(to_bits(magnitude) & kInfinityBits, smallest_normal);
    // The last bit of this power of two is worth one step of the format, so adding it does the rounding.
    const uint32_t anchor = exponent + (dropped << 23);
    const uint32_t steps = to_bits(magnitude + from_bits(anchor)) - anchor;
    return steps + ((exponent - smallest_normal) >> dropped);
  }

  // The value of a code without its sign, as if no code meant infinity or NaN.
  TW_HOST_DEVICE float magnitude_of(uint32_t code) const {
    const uint32_t smallest_normal = (128u - bias) << 23;
    const uint32_t subnormal = -static_cast<uint32_t>(code >> mantissa_bits == 0);
    const uint32_t bits = (code << (23 - mantissa_bits)) + smallest_normal - (~subnormal & 1u << 23);
    return from_bits(bits) - from_bits(subnormal & smallest_normal);
  }
};

// The value of the element in the low bits of `bits`.
template <Element kElement>
TW_HOST_DEVICE float widen(uint32_t bits) {
  if constexpr (kElement == Element::kFloat16) {
#if defined(__CUDA_ARCH__)
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
#elif defined(__HIP_DEVICE_COMPILE__)
    return __builtin_bit_cast(_Float16, static_cast<uint16_t>(bits));
#else
    const uint32_t code = bits & 0x7fff, special = code >= 0x7c00 ? kInfinityBits : 0;
    return from_bits(to_bits(SmallFloat{10, 15}.magnitude_of(code)) | special | (bits & 0x8000) << 16);
#endif
  } else {
    return from_bits(kElement == Element::kBFloat16 ? bits << 16 : bits);
  }
}

// The bits of the nearest element, ties to even. Every NaN gets the same bits.
template <Element kElement>
TW_HOST_DEVICE uint32_t narrow(float value) {
  const uint32_t bits = to_bits(value);
  if constexpr (kElement == Element::kFloat32) return value == value ? bits : kMagnitudeBits;
#if defined(__CUDA_ARCH__)
  uint16_t rounded;
  if constexpr (kElement == Element::kFloat16) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  }
  return rounded;
#else
  const uint32_t magnitude = bits & kMagnitudeBits;
  uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if constexpr (kElement == Element::kFloat16) {
#if defined(__HIP_DEVICE_COMPILE__)
    rounded = __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
#else
    rounded = SmallFloat{10, 15}.nearest_code(from_bits(smaller(magnitude, to_bits(65536.f)))) | bits >> 31 << 15;
#endif
  }
  return magnitude > kInfinityBits ? 0x7fff : rounded;
#endif
}

// Two 16-bit elements in a word, `low` at the lower address.
template <Element kElement>
TW_HOST_DEVICE uint32_t narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  uint32_t pair;
  if constexpr (kElement == Element::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
#else
  return narrow<kElement>(low) | narrow<kElement>(high) << 16;
#endif
}

template <int kBytes>
struct Unsigned {
  using Type = uint32_t;
};
template <>
struct Unsigned<2> {
  using Type = uint16_t;
};
template <>
struct Unsigned<1> {
  using Type = uint8_t;
};

// The unsigned integer of `kBytes` bytes at `address`.
template <int kBytes>
TW_HOST_DEVICE auto& bits_at(char* address) {
  return *reinterpret_cast<typename Unsigned<kBytes>::Type*>(address);
}

template <Element kElement>
TW_HOST_DEVICE float load_element(char* address) {
  return widen<kElement>(bits_at<element_bytes(kElement)>(address));
}

template <Element kElement>
TW_HOST_DEVICE void store_element(char* address, float value) {
  bits_at<element_bytes(kElement)>(address) = narrow<kElement>(value);
}

}  // namespace tilewright
