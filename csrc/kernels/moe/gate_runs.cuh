// The gate and its gradients on a thread's run, in a pass of their own or in a GEMM's epilogue.
#pragma once

#include "kernels/common/spans.cuh"
#include "kernels/moe/config.h"

namespace tilewright::moe {

template <class R>
struct GateInputs {
  R gate, up;

  template <class Rows>
  TW_DEVICE static GateInputs load(const Rows& first, int64_t row, int64_t col = 0) {
    return {R::at(first, row, col), R::at(first, row, first.cols / 2 + col)};
  }

  template <class Rows>
  TW_DEVICE void store(const Rows& first, int64_t row, int64_t col = 0) const {
    R::at(first, row, col) = gate;
    R::at(first, row, first.cols / 2 + col) = up;
  }

  template <class Unit>
  TW_DEVICE R activated(const Unit& unit) const {
    auto values = gate.widened();
    const auto ups = up.widened();
#pragma unroll
    for (int at = 0; at < R::kCols; ++at) values[at] = unit.forward(values[at], ups[at]);
    return R::nearest(values);
  }

  // As in GateBackward.
  struct Gradients {
    R gate, up, weighted;
    typename R::Real dot;

    template <class Rows>
    TW_DEVICE void store(const Rows& grad_first, const Rows& all_weighted, int64_t row, int64_t col = 0) const {
      GateInputs{gate, up}.store(grad_first, row, col);
      R::at(all_weighted, row, col) = weighted;
    }
  };

  template <class Unit>
  TW_DEVICE Gradients gradients(const Unit& unit, R grad, typename R::Real weight) const {
    auto gates = gate.widened(), ups = up.widened(), values = grad.widened();
    typename R::Real dot = 0;
#pragma unroll
    for (int at = 0; at < R::kCols; ++at) {
      const auto gradients = unit.backward(gates[at], ups[at], weight * values[at]);
      dot = std::fma(values[at], gradients.activated, dot);
      gates[at] = gradients.gate;
      ups[at] = gradients.up;
      values[at] = weight * gradients.activated;
    }
    return {R::nearest(gates), R::nearest(ups), R::nearest(values), dot};
  }
};

}  // namespace tilewright::moe
