// The causal convolution. A thread slides a window over some tokens of a run of channels. The one with the first tokens
// alone reads the history, so it can write the new one too.
#include "arch/arguments.cuh"
#include "kernels/common/spans.cuh"
#include "kernels/delta/delta.h"

namespace tilewright::delta {
namespace {

constexpr int kTokens = 8, kEarlier = kMaxTaps - 1;

struct Job {
  Convolution problem;
  Spans spans;  // whose rows are each sequence's tiles of tokens
  uint32_t tiles;
};

template <class R>
__global__ void __launch_bounds__(kPassThreads) convolution_kernel(const __grid_constant__ Job given) {
  const auto& [problem, spans, tiles] = held_in_memory(given);
  const auto [row, span, lane] = spans.begin();
  const int64_t channel = (span * spans.lanes + lane) * R::kCols;
  if (row >= spans.rows || channel >= problem.x.cols) return;
  const int batch = static_cast<uint32_t>(row) / tiles, first = static_cast<uint32_t>(row) % tiles * kTokens;
  const int tokens = problem.x.rows, unused_taps = kMaxTaps - problem.taps;
  const auto load = [&](int token) {
    const char* const address = token < tokens ? problem.token_at(batch, token, channel) : nullptr;
    return address ? *reinterpret_cast<const R*>(address) : R{};
  };

  R window[kEarlier + kTokens], last[kEarlier];
#pragma unroll
  for (int at = 0; at < kEarlier + kTokens; ++at) window[at] = load(first - kEarlier + at);
  const bool keeps = first == 0 && problem.history.data;
#pragma unroll
  for (int at = 0; at < kEarlier; ++at) last[at] = keeps ? load(tokens - kEarlier + at) : R{};
  typename R::Values weights[kMaxTaps] = {};
#pragma unroll
  for (int index = 0; index < kMaxTaps * R::kCols; ++index) {
    const int tap = index % kMaxTaps, col = index / kMaxTaps;
    if (tap >= unused_taps) weights[tap][col] = problem.weights[(channel + col) * problem.taps + tap - unused_taps];
  }

#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    if (first + token >= tokens) break;
    typename R::Values sums{};
#pragma unroll
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      if (tap < unused_taps) continue;
#pragma unroll
      for (int col = 0; col < R::kCols; ++col)
        sums[col] = math::multiply_add(weights[tap][col], window[token + tap].value(0, col), sums[col]);
    }
#pragma unroll
    for (auto& sum : sums.values) sum = activate<Activation::kSilu>(sum).value;
    *reinterpret_cast<R*>(problem.out.at(batch, first + token, channel)) = R::nearest(sums);
  }
#pragma unroll
  for (int at = 0; at < kEarlier; ++at) {
    if (keeps && at >= unused_taps)
      *reinterpret_cast<R*>(problem.history.at(batch, at - unused_taps, channel)) = last[at];
  }
}

}  // namespace

void run_on_gpu(const Convolution& problem, Gpu& gpu) {
  const TensorView& x = problem.x;
  const bool aligned = smaller(x.alignment(), problem.history.alignment()) >= 16;
  with_float_dtype(x.dtype, [&]<DType kDType>() {
    // A decoding step has too few tokens to spread a thread's loads of the weights over.
    with_constant<4, 1>(aligned && x.rows > 1 ? 4 : 1, [&]<int kCols>() {
      const uint32_t tiles = ceil_div(x.rows, kTokens);
      const Job job{problem, Spans::of({.rows = x.layers * tiles, .cols = x.cols}, kCols, 1), tiles};
      LaunchShape shape = job.spans.launch_shape();
      shape.beside_large_blocks = x.rows == 1;
      launch<convolution_kernel<RegTile<kDType, 1, kCols>>>(gpu, shape, job);
    });
  });
}

}  // namespace tilewright::delta
