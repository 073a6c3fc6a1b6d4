// The gradients of the norm and of SwiGLU. That of the transform is its inverse. Every output is contiguous.
#pragma once

#include "kernels/hadamard/hadamard.h"

namespace tilewright::hadamard {

struct Backward {
  TensorView grad;
  TensorView x;
  char* grad_x;

  // Whether these and a third operand can be read 16 bytes at a time.
  bool is_aligned(const TensorView& third) const {
    return x.cols % 8 == 0 && smaller(smaller(grad.alignment(), x.alignment()), third.alignment()) >= 16;
  }
};

struct NormBackward : Backward {
  TensorView weight;  // one row of fp32, contiguous from a multiple of 16 bytes
  float eps;
  TensorView grad_weight;  // one row of fp32, or absent

  bool empty() const { return x.cols == 0; }
};

// x is the gate.
struct SwigluBackward : Backward {
  TensorView up;
  char* grad_up;

  bool empty() const { return x.empty(); }
};

// What the gradient of each element needs from its row.
struct RowStatistics {
  float factor;      // rsqrt(mean(x^2) + eps)
  float projection;  // mean(grad * weight * x) * factor

  TW_HOST_DEVICE static RowStatistics of(float squares, float products, const NormBackward& problem) {
    const float factor = math::reciprocal_root(squares / problem.x.cols + problem.eps);
    return {factor, products / problem.x.cols * factor};
  }

  TW_HOST_DEVICE float gradient(float weighted_grad, float x) const {
    return math::multiply_add(x * factor, -projection, weighted_grad) * factor;
  }
};

void run_on_cpu(const NormBackward& problem);
void run_on_cpu(const SwigluBackward& problem);
void run_on_gpu(const NormBackward& problem, Gpu& gpu);
void run_on_gpu(const SwigluBackward& problem, Gpu& gpu);

}  // namespace tilewright::hadamard
