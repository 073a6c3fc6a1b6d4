// From a query's product with a key to the exponent, in base 2, of its weight on a GPU.
#pragma once

#include <algorithm>
#include <cfloat>
#include <numbers>

#include "core/activation.h"

namespace tilewright::attention {

// The exponent is outer * f(inner * product), where f is tanh if `capped`.
struct Scoring {
  float outer;
  float inner;
  bool capped;

  static Scoring of(double scale, double softcap) {
    if (softcap == 0) return {static_cast<float>(scale * std::numbers::log2e), 1, false};
    const double inner = std::clamp<double>(scale / softcap, -FLT_MAX, FLT_MAX);
    return {static_cast<float>(softcap * std::numbers::log2e), static_cast<float>(inner), true};
  }

  // A running maximum needs `outer` to be positive.
  Scoring for_maximum() const {
    if (outer > 0) return *this;
    return outer == 0 ? Scoring{1, 0, false} : Scoring{-outer, -1, false};
  }

  TW_HOST_DEVICE bool plain() const { return !capped && inner == 1; }

  TW_HOST_DEVICE bool is_small(float product) const {
    const float x = math::multiply(product, inner);
    return math::multiply(x, x) < 1.f / 16;
  }

  TW_HOST_DEVICE float tanh_of_small(float product) const {
    using namespace math;
    const float x = multiply(product, inner), square = multiply(x, x);
    const float series = multiply_add(square, multiply_add(square, -17.f / 315, 2.f / 15), -1.f / 3);
    return multiply_add(multiply(x, square), series, x);
  }

  // Within a few roundings. The hardware's own is off by 2^-11, which a cap of 50 would make 2% of a weight.
  TW_HOST_DEVICE float tanh_of(float product) const {
    using namespace math;
    const float far = multiply_add(reciprocal(1 + math::exp2(multiply(multiply(product, inner), 2 * kLog2E))), -2, 1);
    // Computed ahead of `far`, the small case would make the portable forward pass spill at 64 features.
    return is_small(product) ? tanh_of_small(product) : far;
  }
};

}  // namespace tilewright::attention
