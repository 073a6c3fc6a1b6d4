// The gate and its gradients on a thread's run, in a pass of their own or in a GEMM's epilogue.
#pragma once

#include "kernels/common/spans.cuh"
#include "kernels/moe/config.h"

namespace tilewright::moe {

template <class R>
struct GateInputs {
  R gate, up;

  // From two runs in which gates and up projections alternate.
  TW_DEVICE static GateInputs unzipped(const R& low, const R& high) {
    GateInputs pair;
#pragma unroll
    for (int word = 0; word < R::kWords; ++word) {
      const auto source = [&](int at) { return (at < R::kWords ? low : high).words[0][at % R::kWords]; };
      const auto a = source(2 * word), b = source(2 * word + 1);
      pair.gate.words[0][word] = R::kPerWord == 1 ? a : __byte_perm(a, b, 0x5410);
      pair.up.words[0][word] = R::kPerWord == 1 ? b : __byte_perm(a, b, 0x7632);
    }
    return pair;
  }

  // The first or the second of those runs.
  TW_DEVICE R zipped(int half) const {
    R run;
#pragma unroll
    for (int word = 0; word < R::kWords; ++word) {
      const int at = half * R::kWords + word;
      const auto a = gate.words[0][at / 2], b = up.words[0][at / 2];
      run.words[0][word] = R::kPerWord == 1 ? (at % 2 ? b : a) : __byte_perm(a, b, at % 2 ? 0x7632 : 0x5410);
    }
    return run;
  }

  // `col` counts the gates.
  template <class Rows>
  TW_DEVICE static GateInputs load(const Rows& first, bool interleaved, int64_t row, int64_t col = 0) {
    if (interleaved) return unzipped(R::at(first, row, 2 * col), R::at(first, row, 2 * col + R::kCols));
    return {R::at(first, row, col), R::at(first, row, first.cols / 2 + col)};
  }

  template <class Rows>
  TW_DEVICE void store(const Rows& first, bool interleaved, int64_t row, int64_t col = 0) const {
    R::at(first, row, interleaved ? 2 * col : col) = interleaved ? zipped(0) : gate;
    R::at(first, row, interleaved ? 2 * col + R::kCols : first.cols / 2 + col) = interleaved ? zipped(1) : up;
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
    TW_DEVICE void store(const Rows& grad_first, const Rows& all_weighted, bool interleaved, int64_t row,
                         int64_t col = 0) const {
      GateInputs{gate, up}.store(grad_first, interleaved, row, col);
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

// For kernels that the gate's instructions hold up: the commonest gate has a copy without the clamps.
template <class Body>
TW_DEVICE void with_quickest_unit(const Gating& gating, float limit, Body&& body) {
  if (gating.activation == Activation::kSilu && limit == INFINITY) return body(Swiglu());
  gating.with_unit(limit, body);
}

}  // namespace tilewright::moe
