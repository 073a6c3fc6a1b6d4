// The gated delta rule, and the short convolution in front of it.
#pragma once

#include "core/activation.h"
#include "core/tensor_view.h"
#include "runtime/gpu.h"

namespace tilewright::delta {

inline constexpr int kDimMultiple = 8, kMaxKeyDim = 256;
inline constexpr int kMaxTaps = 4;
// Tokens, heads and features are counted in 32 bits.
inline constexpr int64_t kMaxExtent = 1 << 30;
// Added to a sum of squares, before a head is scaled to unit length.
inline constexpr float kLengthEpsilon = 1e-6f;

struct Gates {
  float log_decay;
  float beta;
};

// For each token and value head, with a state S of [key_dim, value_dim]:
//   S *= exp(g);  S += outer(k, beta * (v - k @ S));  out = scale * q @ S
struct DeltaRule {
  // [B, T, heads * dim]. Rows are contiguous, from multiples of 16 bytes.
  TensorView q, k, v, out = {};
  TensorView g, beta;  // [B, T, value_heads], in any dtypes of up to 4 bytes
  int key_heads, value_heads, key_dim, value_dim;
  // [B, value_heads, key_dim, value_dim], from a multiple of 16 bytes. The two may be one. Null stands for zeros.
  const float* first_state = nullptr;
  float* last_state = nullptr;
  float scale;
  bool normalize;
  // One for each value head, or null. With them, g stands for rate * softplus(g + shift), and beta for its sigmoid.
  const float* rates = nullptr;
  const float* shifts = nullptr;

  bool empty() const { return heads() == 0 || value_dim == 0; }
  TW_HOST_DEVICE int tokens() const { return static_cast<int>(v.rows); }
  TW_HOST_DEVICE int64_t heads() const { return v.layers * value_heads; }  // of the whole batch
  TW_HOST_DEVICE int group() const { return value_heads / key_heads; }

  TW_HOST_DEVICE int first_key_col(uint32_t value_head) const { return value_head / group() * key_dim; }
  TW_HOST_DEVICE int64_t state_index(int batch, int head, int row) const {
    return ((int64_t{batch} * value_heads + head) * key_dim + row) * value_dim;
  }

  // The states' columns are independent, and are shared out in parts of `cols`.
  struct Part {
    int batch;
    int head;
    int first_col;
  };
  int64_t parts(int cols) const { return heads() * ceil_div(value_dim, cols); }
  TW_HOST_DEVICE Part part(uint32_t index, int cols) const {
    const uint32_t across = ceil_div(value_dim, cols), head = index / across;
    return {static_cast<int>(head / value_heads), static_cast<int>(head % value_heads),
            static_cast<int>(index % across * cols)};
  }

  // Every load is on its way before the first is used.
  TW_HOST_DEVICE Gates gates(int64_t batch, int token, int head) const {
    const uint32_t g_bits = bits_of(g, batch, token, head), beta_bits = bits_of(beta, batch, token, head);
    const float rate = rates ? rates[head] : 0, shift = rates ? shifts[head] : 0;
    const Gates given{widened(g.dtype, g_bits), widened(beta.dtype, beta_bits)};
    if (!rates) return given;
    const float time = given.log_decay + shift;
    return {rate * (time > 20 ? time : log1pf(expf(time))), 1 / (1 + expf(-given.beta))};
  }

  TW_HOST_DEVICE float length_factor(float squares) const {
    return normalize ? math::reciprocal_root(squares + kLengthEpsilon) : 1;
  }

 private:
  TW_HOST_DEVICE static uint32_t bits_of(const TensorView& view, int64_t batch, int token, int head) {
    char* const address = view.at(batch, token, head);
    return view.dtype == DType::kFloat32 ? bits_at<4>(address) : bits_at<2>(address);
  }

  TW_HOST_DEVICE static float widened(DType dtype, uint32_t bits) {
    return dtype == DType::kFloat16 ? widen<DType::kFloat16>(bits)
                                    : from_bits(dtype == DType::kFloat32 ? bits : bits << 16);
  }
};

// out[t] = silu(the sum over i of weights[:, i] * x[t - (taps - 1) + i]), for each channel by itself.
struct Convolution {
  TensorView x, out;     // [B, T, C], with contiguous rows
  const float* weights;  // [C, taps]
  int taps;
  TensorView history;  // [B, taps - 1, C]: the tokens before x, and afterwards the last ones. Zeros if it is absent.

  bool empty() const { return x.empty(); }

  // Null for zeros.
  TW_HOST_DEVICE char* token_at(int64_t batch, int token, int64_t channel) const {
    if (token >= 0) return x.at(batch, token, channel);
    return history.data && token > -taps ? history.at(batch, taps - 1 + token, channel) : nullptr;
  }
};

// What a decoding step does between a layer's large projection and the rule, in one launch: the convolution of one
// token, and gates = x @ weights^T, whose few rows would leave a GEMM's tiles empty.
struct StepInputs {
  Convolution convolution;
  TensorView x, weights, gates;  // matrices with contiguous rows; the first two from multiples of 16 bytes

  bool empty() const { return x.rows == 0; }
};

void run_on_cpu(const StepInputs& problem);
void run_on_cpu(const DeltaRule& problem);
void run_on_cpu(const Convolution& problem);

void run_on_gpu(const StepInputs& problem, Gpu& gpu);
void run_on_gpu(const DeltaRule& problem, Gpu& gpu);
void run_on_gpu(const Convolution& problem, Gpu& gpu);

}  // namespace tilewright::delta
