// activation(gate) * up, and its gradients, for one element on the CPU or a GPU.
#pragma once

#include "core/activation.h"

namespace tilewright {

struct Gating {
  Activation activation;
  double limit;  // or infinity
};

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

  TW_HOST_DEVICE Real forward(Real gate, Real up) const { return times(activation(capped(gate)).value, clamped(up)); }

  // A value on the limit has a gradient, as in torch.clamp before 2.14.
  TW_HOST_DEVICE GateGradients<Real> backward(Real gate, Real up, Real grad) const {
    const auto [value, slope] = activation(capped(gate));
    return {times(value, clamped(up)), gate > limit_ ? 0 : times(times(grad, clamped(up)), slope),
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

  TW_HOST_DEVICE static math::Activated activation(float x) { return activate<kActivation>(x); }

  TW_HOST_DEVICE static Precise activation(double x) {
    constexpr double kRootOfHalf = 0.7071067811865476, kPeakDensity = 0.3989422804014327;
    if constexpr (kActivation == Activation::kGelu) {
      const double below = erfc(-x * kRootOfHalf) / 2;
      return {x * below, below + x * kPeakDensity * exp(-x * x / 2)};
    }
    constexpr bool kSilu = kActivation == Activation::kSilu;
    constexpr double kLinear = kSilu ? 1 : 4 * kPeakDensity, kCubic = kSilu ? 0 : kLinear * 0.044715;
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

}  // namespace tilewright
