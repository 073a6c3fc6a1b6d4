// The element types, and their conversions on raw bits. Needs no toolkit header, so NVRTC compiles it too.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// An enumerator over 8 is the logarithm of its size. The FNUZ forms of FP8 have no infinity and no negative zero, whose
// code is their NaN.
enum class DType { kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz, kByte, kBFloat16 = 8, kFloat16, kFloat32 = 16, kFloat64 = 24 };

TW_HOST_DEVICE constexpr int element_bytes(DType dtype) { return 1 << (static_cast<int>(dtype) >> 3); }

// Where elements are only moved, one type stands for all of its size.
TW_HOST_DEVICE constexpr DType dtype_of_size(int bytes) {
  return bytes == 1 ? DType::kByte : bytes == 2 ? DType::kBFloat16 : bytes == 4 ? DType::kFloat32 : DType::kFloat64;
}

TW_HOST_DEVICE constexpr DType accumulator_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// By an element's size: the integer that holds its bits, and the type that it is computed in.
template <int kBytes>
struct SizeTraits {
  using Bits = uint32_t;
  using Real = float;
};
template <>
struct SizeTraits<1> : SizeTraits<4> {
  using Bits = uint8_t;
};
template <>
struct SizeTraits<2> : SizeTraits<4> {
  using Bits = uint16_t;
};
template <>
struct SizeTraits<8> {
  using Bits = uint64_t;
  using Real = double;
};

template <int kBytes>
using Bits = typename SizeTraits<kBytes>::Bits;
template <DType kDType>
using RealOf = typename SizeTraits<element_bytes(kDType)>::Real;
// The register that an element travels in.
template <DType kDType>
using WordOf = Bits<sizeof(RealOf<kDType>)>;

inline constexpr uint32_t kMagnitudeBits = 0x7fffffff;  // also a NaN
inline constexpr uint32_t kInfinityBits = 0x7f800000;

template <class To, class From>
TW_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if defined(__CUDA_ARCH__)
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

TW_HOST_DEVICE uint32_t to_bits(float value) { return bit_cast<uint32_t>(value); }
TW_HOST_DEVICE float from_bits(uint32_t bits) { return bit_cast<float>(bits); }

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
template <DType kDType>
TW_HOST_DEVICE RealOf<kDType> widen(WordOf<kDType> bits) {
  if constexpr (kDType == DType::kFloat64) {
    return bit_cast<double>(bits);
  } else if constexpr (kDType == DType::kFloat16) {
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
    return from_bits(kDType == DType::kBFloat16 ? bits << 16 : bits);
  }
}

// The bits of the nearest element, ties to even. Below float64, every NaN gets the same bits.
template <DType kDType>
TW_HOST_DEVICE WordOf<kDType> narrow(RealOf<kDType> value) {
  if constexpr (kDType == DType::kFloat64) return bit_cast<uint64_t>(value);
  const uint32_t bits = to_bits(value);
  if constexpr (kDType == DType::kFloat32) return value == value ? bits : kMagnitudeBits;
#if defined(__CUDA_ARCH__)
  uint16_t rounded;
  if constexpr (kDType == DType::kFloat16) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(static_cast<float>(value)));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(static_cast<float>(value)));
  }
  return rounded;
#else
  const uint32_t magnitude = bits & kMagnitudeBits;
  uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if constexpr (kDType == DType::kFloat16) {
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
template <DType kDType>
TW_HOST_DEVICE uint32_t narrow_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  uint32_t pair;
  if constexpr (kDType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
#else
  return narrow<kDType>(low) | narrow<kDType>(high) << 16;
#endif
}

// The unsigned integer of `kBytes` bytes at `address`.
template <int kBytes>
TW_HOST_DEVICE auto& bits_at(char* address) {
  return *reinterpret_cast<Bits<kBytes>*>(address);
}

template <DType kDType>
TW_HOST_DEVICE RealOf<kDType> load_element(char* address) {
  return widen<kDType>(bits_at<element_bytes(kDType)>(address));
}

template <DType kDType>
TW_HOST_DEVICE void store_element(char* address, RealOf<kDType> value) {
  bits_at<element_bytes(kDType)>(address) = narrow<kDType>(value);
}

// Returns body.template operator()<kDType>(), for a floating-point type of 16 bits or more.
template <class Body>
TW_HOST_DEVICE auto with_real_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kBFloat16) return body.template operator()<DType::kBFloat16>();
  if (dtype == DType::kFloat16) return body.template operator()<DType::kFloat16>();
  if (dtype == DType::kFloat32) return body.template operator()<DType::kFloat32>();
  return body.template operator()<DType::kFloat64>();
}

}  // namespace tilewright
