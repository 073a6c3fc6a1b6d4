// The gradients of the norm and of SwiGLU. That of the transform is its inverse. Every output is contiguous.
#pragma once

#include "kernels/hadamard/hadamard.h"

namespace tilewright::hadamard {

struct Backward {
  Element element;
  int64_t rows;
  int64_t cols;
  Plane grad;
  Plane x;
  char* grad_x;
};

struct NormBackward : Backward {
  Plane weight;  // one row of fp32
  float eps;
  float* grad_weight;  // or null
};

// x is the gate.
struct SwigluBackward : Backward {
  Plane up;
  char* grad_up;
};

// What the gradient of each element needs from its row.
struct RowStatistics {
  float factor;      // rsqrt(mean(x^2) + eps)
  float projection;  // mean(grad * weight * x) * factor

  TW_HOST_DEVICE static RowStatistics of(float squares, float products, const NormBackward& problem) {
    const float factor = math::reciprocal_root(squares / problem.cols + problem.eps);
    return {factor, products / problem.cols * factor};
  }

  TW_HOST_DEVICE float gradient(float weighted_grad, float x) const {
    return math::multiply_add(x * factor, -projection, weighted_grad) * factor;
  }
};

struct SwigluGradients {
  float gate;
  float up;
};

TW_HOST_DEVICE SwigluGradients swiglu_gradients(float grad, float gate, float up) {
  const math::Activated silu = activate<Activation::kSilu>(gate);
  return {grad * up * silu.slope, grad * silu.value};
}

void run_on_cpu(const NormBackward& problem);
void run_on_cpu(const SwigluBackward& problem);
void run_on_gpu(const NormBackward& problem, Gpu& gpu);
void run_on_gpu(const SwigluBackward& problem, Gpu& gpu);

}  // namespace tilewright::hadamard
