// The MXFP8 family's problems, on plain pointers.
#pragma once

#include "core/activation.h"
#include "kernels/common/casts.h"
#include "kernels/mxfp8/scales.h"
#include "runtime/gpu.h"

namespace tilewright::mxfp8 {

// What is quantised.
enum class Mode {
  kPlain,          // x
  kSums,           // x, whose columns are summed too
  kGated,          // activation(gate) * up
  kGatedBackward,  // the gradients of gate and of up, side by side
};

struct Extents {
  int64_t layers;
  int64_t rows;
  int64_t cols;

  bool empty() const { return layers == 0 || rows == 0 || cols == 0; }
};

// One way to quantise. It is absent if it has no data.
struct Output {
  Plane data;  // [rows, cols], or [cols, rows] if transposed; its rows are contiguous
  bool transposed;
  Scales scales;
};

struct Quantize {
  Mode mode;
  Element input;
  Fp8 format;
  ScaleChooser choose_scale;
  Activation activation;

  Extents extents;  // of the values that are quantised
  Plane x;          // or the gate
  Plane up;
  Plane grad;
  Output along_rows;
  Output along_cols;
  char* column_sums;  // [cols] of the input's element type, over all layers

  // Of each input.
  TW_HOST_DEVICE int64_t input_cols() const { return mode == Mode::kGatedBackward ? extents.cols / 2 : extents.cols; }

  // What the scales cover. Their padding is that of zeros, which is what a tile reads beyond the matrix.
  Extents padded_extents() const {
    const int multiple = along_rows.scales.swizzled || along_cols.scales.swizzled ? Scales::kPanelLines : 1;
    return {extents.layers, round_up(extents.rows, multiple), round_up(extents.cols, multiple)};
  }
};

// The bits of a column's sum depend on how its rows are shared out, so every kernel shares them alike.
inline constexpr int kRowsPerPartialSum = 128;

inline int64_t partial_sum_rows(const Quantize& problem) {
  return problem.mode == Mode::kSums ? problem.extents.layers * ceil_div(problem.extents.rows, kRowsPerPartialSum) : 0;
}

struct Dequantize {
  Extents extents;
  Fp8 format;
  Plane data;
  Scales scales;
  bool along_cols;
  Element output;
  Plane out;  // contiguous
};

// Calls body.template operator()<kActivation>(), for those that gate.
template <class Body>
TW_HOST_DEVICE void with_gate(Activation activation, Body&& body) {
  if (activation == Activation::kSilu) return body.template operator()<Activation::kSilu>();
  if (activation == Activation::kGelu) return body.template operator()<Activation::kGelu>();
  body.template operator()<Activation::kGeluTanh>();
}

template <Activation kActivation>
TW_HOST_DEVICE float gated(float gate, float up) {
  return math::multiply(activate<kActivation>(gate).value, up);
}

struct GatedGradients {
  float of_gate;
  float of_up;
};

template <Activation kActivation>
TW_HOST_DEVICE GatedGradients gated_gradients(float grad, float gate, float up) {
  const auto [value, slope] = activate<kActivation>(gate);
  return {math::multiply(math::multiply(grad, slope), up), math::multiply(grad, value)};
}

void run_on_cpu(const Quantize& problem);
void run_on_cpu(const Dequantize& problem);

void run_on_gpu(const Quantize& problem, Gpu& gpu);
void run_on_gpu(const Dequantize& problem, Gpu& gpu);

}  // namespace tilewright::mxfp8
