// The MXFP8 family's problems, on plain pointers.
#pragma once

#include "core/gating.h"
#include "core/tiling.h"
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

// One way to quantise. It is absent if it has no data.
struct Output {
  TensorView data;  // [rows, cols], or [cols, rows] if transposed; its rows are contiguous
  bool transposed;
  Scales scales;
};

struct Quantize {
  Mode mode;
  DType format;
  ScaleChooser choose_scale;
  Activation activation;

  Extents extents;  // of the values that are quantised; simplify sets them
  TensorView x;     // or the gate
  TensorView up;
  TensorView grad;
  Output along_rows;
  Output along_cols;
  TensorView column_sums;  // over all layers

  bool empty() const { return x.empty() && !column_sums.data; }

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
  TensorView data;
  Scales scales;
  bool along_cols;
  TensorView out;  // contiguous

  bool empty() const { return data.empty(); }
};

void run_on_cpu(const Quantize& problem);
void run_on_cpu(const Dequantize& problem);

void run_on_gpu(const Quantize& problem, Gpu& gpu);
void run_on_gpu(const Dequantize& problem, Gpu& gpu);

}  // namespace tilewright::mxfp8
