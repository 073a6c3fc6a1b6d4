// The Walsh-Hadamard transform of rows, and the operators that can be fused in front of it.
#pragma once

#include "core/gating.h"
#include "core/tensor_view.h"
#include "core/with_constant.h"
#include "kernels/common/digits.h"
#include "runtime/gpu.h"

namespace tilewright::hadamard {

inline constexpr int kMinBlock = 32;
inline constexpr int kMaxBlock = 8192;
inline constexpr int kMaxNormWidth = 32768;

// What is transformed. Each result is first rounded to the element type, as an operator of its own would.
enum class Source {
  kPlain,    // x
  kNorm,     // the RMS norm of x
  kAddNorm,  // that of x + other, which is also written to `sum`
  kSwiglu,   // silu(x) * other
  // These two end a model's mixers in a decoding step, and have only the kernel for few rows.
  kSigmoidGate,  // sigmoid(x) * other
  kGatedNorm,    // silu(x) * the RMS norm of each head of other, which is as wide as the weight
};

TW_HOST_DEVICE constexpr bool is_norm(Source source) { return source == Source::kNorm || source == Source::kAddNorm; }
TW_HOST_DEVICE constexpr bool has_weight(Source source) { return is_norm(source) || source == Source::kGatedNorm; }
TW_HOST_DEVICE constexpr bool has_other(Source source) { return source != Source::kPlain && source != Source::kNorm; }
constexpr bool is_output_gate(Source source) { return source == Source::kSigmoidGate || source == Source::kGatedNorm; }

// The first of its two roundings is that of a tensor of the sigmoids.
template <DType kDType>
TW_HOST_DEVICE float sigmoid_gated(float gate, float value) {
  return math::multiply(widen<kDType>(narrow<kDType>(1 / (1 + expf(-gate)))), value);
}

template <class Body>
void with_source(Source source, Body&& body) {
  with_constant<Source::kPlain, Source::kNorm, Source::kAddNorm, Source::kSwiglu>(source, body);
}

// In any dtype. A value other than +1 and -1 is a mistake, which a GPU answers with NaN.
struct Signs {
  char* data;  // null for all +1
  int64_t stride;
  int bytes;  // of each, or 0 without data
  // The bits of the two values. A type without a sign has those of +1 in both.
  uint64_t plus = 0;
  uint64_t minus = 0;

  TW_HOST_DEVICE float operator[](int64_t col) const {
    char* const address = data + col * stride;
    const uint64_t bits = bytes == 1   ? bits_at<1>(address)
                          : bytes == 2 ? bits_at<2>(address)
                          : bytes == 4 ? bits_at<4>(address)
                                       : *reinterpret_cast<const uint64_t*>(address);
    return bits == plus ? 1 : bits == minus ? -1 : from_bits(kMagnitudeBits);
  }
};

struct Transform {
  Source source;
  TensorView x;
  TensorView other;
  TensorView weight;  // one row
  float eps;
  int block;  // 1 leaves the source as it is
  Signs signs;
  bool inverse;  // for kPlain: the signs come last
  char* out;     // this and `sum` are contiguous
  char* sum;
  Digits digits = {};  // a further form of the result, where the plan can make it

  bool empty() const { return x.empty(); }
  float scale() const { return static_cast<float>(1 / std::sqrt(static_cast<double>(block))); }
};

void run_on_cpu(const Transform& problem);
void run_on_gpu(const Transform& problem, Gpu& gpu);

}  // namespace tilewright::hadamard
