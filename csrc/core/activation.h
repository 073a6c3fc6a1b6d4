// Activation functions and their derivatives, in fp32. On the GPU each fused multiply-add is spelled out and no other
// may be formed, so that every kernel gives the same bits.
#pragma once

#include "core/dtype.h"

namespace tilewright {

// The last is only for gates: x * sigmoid(1.702 * x), whose partner is raised by 1.
enum class Activation { kRelu, kSilu, kGelu, kGeluTanh, kGptOss };

inline constexpr double kGptOssSlope = 1.702;

namespace math {

#if defined(__CUDA_ARCH__)
TW_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
TW_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
TW_DEVICE float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
TW_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
TW_DEVICE float reciprocal_root(float value) { return rsqrtf(value); }
#elif defined(__HIP_DEVICE_COMPILE__)  // the build forbids contraction
TW_DEVICE float multiply(float a, float b) { return a * b; }
TW_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TW_DEVICE float exp2(float value) { return __builtin_amdgcn_exp2f(value); }
TW_DEVICE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }
TW_DEVICE float reciprocal_root(float value) { return 1 / __builtin_sqrtf(value); }
#else
TW_HOST_DEVICE float multiply(float a, float b) { return a * b; }
TW_HOST_DEVICE float multiply_add(float a, float b, float c) { return a * b + c; }
// Without a call, so that loops are vectorised. It is 0 from -126.5 down and infinite from 127.5 up.
TW_HOST_DEVICE float exp2(float value) {
  const float capped = value > 128 ? 128 : value, clamped = capped < -127 ? -127 : capped;  // which keeps NaN
  const float rounded = clamped + 0x1.8p23f;  // whose low bits are the nearest integer
  const float rest = (clamped - (rounded - 0x1.8p23f)) * 0.69314718f;
  float series = 1;
  for (int term = 7; term > 0; --term) series = series * (rest * (1.0f / term)) + 1;
  return series * from_bits((to_bits(rounded) + 127) << 23);
}
TW_HOST_DEVICE float reciprocal(float value) { return 1 / value; }
TW_HOST_DEVICE float reciprocal_root(float value) { return 1 / sqrtf(value); }
#endif

inline constexpr float kLog2E = 1.44269504f;

// An activation at one point. A caller that reads one member does not pay for the other.
struct Activated {
  float value;
  float slope;
};

// x * sigmoid(u), given u and its derivative.
TW_HOST_DEVICE Activated sigmoid_gate(float x, float u, float u_slope) {
  const float gate = reciprocal(1 + exp2(multiply(u, -kLog2E)));
  return {multiply(x, gate), multiply_add(multiply(multiply(gate, 1 - gate), x), u_slope, gate)};
}

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, within 1e-7. It shares the density's exponential.
TW_HOST_DEVICE Activated gelu(float x) {
  const float bell = exp2(multiply(multiply(x, x), -kLog2E / 2));
  const float t = reciprocal(multiply_add(fabsf(x), 0.3275911f * 0.70710678f, 1));
  float series = multiply_add(t, 1.061405429f / 2, -1.453152027f / 2);
  series = multiply_add(t, series, 1.421413741f / 2);
  series = multiply_add(t, series, -0.284496736f / 2);
  series = multiply(t, multiply_add(t, series, 0.254829592f / 2));
  const float tail = multiply(bell, series);
  const float slope_at_minus_magnitude = multiply(bell, multiply_add(fabsf(x), -0.39894228f, series));
  return {multiply(x, x < 0 ? tail : 1 - tail), x < 0 ? slope_at_minus_magnitude : 1 - slope_at_minus_magnitude};
}

}  // namespace math

template <Activation kActivation>
TW_HOST_DEVICE math::Activated activate(float x) {
  using namespace math;
  static_assert(kActivation != Activation::kRelu);
  if constexpr (kActivation == Activation::kSilu) {
    return sigmoid_gate(x, x, 1);
  } else if constexpr (kActivation == Activation::kGelu) {
    return gelu(x);
  } else if constexpr (kActivation == Activation::kGptOss) {
    return sigmoid_gate(x, multiply(x, float{kGptOssSlope}), float{kGptOssSlope});
  } else {
    // (1 + tanh(v)) / 2 is sigmoid(2 * v).
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const float square = multiply(x, x), u = multiply(x, multiply_add(square, kCubic, kLinear));
    return sigmoid_gate(x, u, multiply_add(square, 3 * kCubic, kLinear));
  }
}

// The gradient of an activation's input `x`, from that of its output.
template <Activation kActivation>
TW_HOST_DEVICE float activation_gradient(float grad, float x) {
  if constexpr (kActivation == Activation::kRelu) {
    return x <= 0 ? 0 : grad;
  } else {
    return math::multiply(grad, activate<kActivation>(x).slope);
  }
}

// Calls body.template operator()<kActivation>().
template <class Body>
TW_HOST_DEVICE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kRelu:
      return body.template operator()<Activation::kRelu>();
    case Activation::kSilu:
      return body.template operator()<Activation::kSilu>();
    case Activation::kGelu:
      return body.template operator()<Activation::kGelu>();
    default:
      return body.template operator()<Activation::kGeluTanh>();
  }
}

}  // namespace tilewright
