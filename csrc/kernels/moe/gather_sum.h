// Combine for lists of any length, as a graph's nodes have. Rows of matrices are contiguous, except in `weights`.
#pragma once

#include "kernels/moe/moe.h"

namespace tilewright::moe {

// out[s] = the sum over e in ptr[s]..ptr[s + 1] - 1 of weights[e] * values[index[e]].
struct GatherSum {
  Matrix values;
  Indices index;  // [E, 1]
  gemm::Offsets ptr;
  Matrix weights;  // [1, E] in any dtype, or absent
  Matrix out;
};

// Takes a valid `ptr` and `index`.
void run_on_cpu(const GatherSum& problem);

// Answers a bad entry of either with NaN in the sums that it belongs to.
void run_on_gpu(const GatherSum& problem, Gpu& gpu);

}  // namespace tilewright::moe
