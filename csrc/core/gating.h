// activation(gate) * up, and its gradients, for one element on the CPU or a GPU.
#pragma once

#include "core/activation.h"

namespace tilewright {

template <class Real>
struct GateGradients {
  Real activated;
  Real gate;
  Real up;
};

template <Activation kActivation, class Real = float>
class GatedUnit {
 public:
  TW_HOST_DEVICE explicit GatedUnit(Real limit = INFINITY) : limit_(limit) {}

  TW_HOST_DEVICE Real forward(Real gate, Real up) const { return times(activation(capped(gate)).value, factor(up)); }

  // A value on the limit has a gradient, as in torch.clamp before 2.14.
  TW_HOST_DEVICE GateGradients<Real> backward(Real gate, Real up, Real grad) const {
    const auto [value, slope] = activation(capped(gate));
    return {times(value, factor(up)), gate > limit_ ? 0 : times(times(grad, factor(up)), slope),
            std::abs(up) > limit_ ? 0 : times(grad, value)};
  }

 private:
  struct Precise {
    double value;
    double slope;
  };

  TW_HOST_DEVICE static float times(float a, float b) { return math::multiply(a, b); }
  TW_HOST_DEVICE static double times(double a, double b) { return a * b; }

  // Both keep NaN.
  TW_HOST_DEVICE Real capped(Real value) const { return value > limit_ ? limit_ : value; }
  TW_HOST_DEVICE Real clamped(Real value) const { return value < -limit_ ? -limit_ : capped(value); }
  TW_HOST_DEVICE Real factor(Real up) const {
    return kActivation == Activation::kGptOss ? clamped(up) + 1 : clamped(up);
  }

  TW_HOST_DEVICE static math::Activated activation(float x) { return activate<kActivation>(x); }

  TW_HOST_DEVICE static Precise activation(double x) {
    constexpr double kRootOfHalf = 0.7071067811865476, kPeakDensity = 0.3989422804014327;
    if constexpr (kActivation == Activation::kGelu) {
      const double below = erfc(-x * kRootOfHalf) / 2;
      return {x * below, below + x * kPeakDensity * exp(-x * x / 2)};
    }
    constexpr bool kTanh = kActivation == Activation::kGeluTanh;
    constexpr double kLinear = kTanh ? 4 * kPeakDensity : kActivation == Activation::kSilu ? 1 : kGptOssSlope;
    constexpr double kCubic = kTanh ? kLinear * 0.044715 : 0;
    const double gate = 1 / (1 + exp(-x * (kLinear + kCubic * x * x)));
    return {x * gate, gate + x * gate * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
  }

  Real limit_;
};

using Swiglu = GatedUnit<Activation::kSilu>;

// Calls body(unit).
template <class Real, class Body>
TW_HOST_DEVICE void with_gated_unit(Activation activation, Real limit, Body&& body) {
  if (activation == Activation::kSilu) return body(GatedUnit<Activation::kSilu, Real>(limit));
  if (activation == Activation::kGelu) return body(GatedUnit<Activation::kGelu, Real>(limit));
  body(GatedUnit<Activation::kGeluTanh, Real>(limit));
}

// An expert's gate.
struct Gating {
  Activation activation;
  double limit;      // or infinity
  bool interleaved;  // whether each gate is followed by its up projection, or all gates by all of those

  // Calls body(unit), with the limit in the unit's precision.
  template <class Real, class Body>
  TW_HOST_DEVICE void with_unit(Real own_limit, Body&& body) const {
    if (activation == Activation::kGptOss) return body(GatedUnit<Activation::kGptOss, Real>(own_limit));
    with_gated_unit(activation, own_limit, body);
  }
};

}  // namespace tilewright
