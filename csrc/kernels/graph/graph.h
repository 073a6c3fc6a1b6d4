// Sums over a node's edges. Rows of matrices are contiguous, except in `weights`.
#pragma once

#include "core/index_view.h"
#include "core/tensor_view.h"
#include "runtime/gpu.h"
#include "runtime/report.h"

namespace tilewright::graph {

// out[s] = the sum over e in ptr[s]..ptr[s + 1] - 1 of weights[e] * values[index[e]].
struct GatherSum {
  TensorView values;
  IndexView index;  // [E, 1]
  Offsets ptr;
  TensorView weights;  // [1, E] in any dtype, or absent
  TensorView out;

  bool empty() const { return out.empty(); }
};

inline void describe(const GatherSum&, const DeviceInfo&, Report& report) { report.kernel("gather_sum"); }

// Takes a valid `ptr` and `index`.
void run_on_cpu(const GatherSum& problem);

// Answers a bad entry of either with NaN in the sums that it belongs to.
void run_on_gpu(const GatherSum& problem, Gpu& gpu);

}  // namespace tilewright::graph
