// A decoding step's convolution and gates, whose time is all latency. The first blocks each take a row of the gates'
// weights for a few sequences, and the others a channel for each thread.
#include "arch/pdl.cuh"
#include "arch/shuffle.cuh"
#include "kernels/common/launchers.cuh"
#include "kernels/delta/delta.h"
#include "tile/reg_tile.cuh"

namespace tilewright::delta {
namespace {

constexpr int kThreads = 256, kRun = 8;

struct Job {
  StepInputs problem;
  uint32_t gate_blocks;
  uint32_t channel_blocks;  // of a sequence
};

template <DType kDType, int kSequences>
TW_DEVICE void project(const StepInputs& problem) {
  using Run = RegTile<kDType, 1, kRun>;
  constexpr int kAtOnce = kSequences == 1 ? 3 : 1, kBytes = element_bytes(kDType);
  const uint32_t rows = problem.weights.rows;
  const int row = blockIdx.x % rows, first = blockIdx.x / rows * kSequences, cols = problem.x.cols;
  char* const weights = computed_here(problem.weights.at(0, row, 0));
  char* x[kSequences];
#pragma unroll
  for (int index = 0; index < kSequences; ++index)
    x[index] = computed_here(problem.x.at(0, at_most(problem.x.rows - 1, first + index), 0));
  for (int byte = threadIdx.x * 64; first == 0 && byte < cols * kBytes; byte += kThreads * 64)
    prefetch_to_l2(weights + byte);
  pdl_wait();

  float sums[kSequences] = {};
#pragma unroll 1
  for (int start = threadIdx.x * kRun; start < cols; start += kAtOnce * kThreads * kRun) {
    Run factors[kAtOnce], values[kAtOnce][kSequences];
#pragma unroll
    for (int at = 0; at < kAtOnce; ++at) {
      const int col = start + at * kThreads * kRun;
      factors[at] = Run::template load_run<true>(weights + col * kBytes, kBytes, cols - col);
#pragma unroll
      for (int index = 0; index < kSequences; ++index)
        values[at][index] = Run::template load_run<true>(x[index] + col * kBytes, kBytes, cols - col);
    }
#pragma unroll
    for (int at = 0; at < kAtOnce * kRun; ++at) {
#pragma unroll
      for (int index = 0; index < kSequences; ++index)
        sums[index] = math::multiply_add(factors[at / kRun].value(0, at % kRun),
                                         values[at / kRun][index].value(0, at % kRun), sums[index]);
    }
  }

  __shared__ float of_warps[kSequences][kThreads / 32];
#pragma unroll
  for (int index = 0; index < kSequences; ++index) {
    const float sum = sum_over_lanes<32>(sums[index]);
    if (threadIdx.x % 32 == 0) of_warps[index][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kSequences || first + threadIdx.x >= problem.x.rows) return;
  float total = 0;
  for (const float part : of_warps[threadIdx.x]) total += part;
  store_element<kDType>(problem.gates.at(0, first + threadIdx.x, row), total);
}

template <DType kDType>
TW_DEVICE void convolve(const Convolution& problem, int sequence, int channel) {
  const bool present = channel < problem.x.cols;
  const int unused_taps = kMaxTaps - problem.taps;
  const float* const weights = problem.weights + int64_t{channel} * problem.taps - unused_taps;
  char* tokens[kMaxTaps];
#pragma unroll
  for (int tap = 0; tap < kMaxTaps; ++tap) {
    tokens[tap] = present ? computed_here(problem.token_at(sequence, tap + 1 - kMaxTaps, channel)) : nullptr;
    if (tokens[tap] && tap + 1 < kMaxTaps && threadIdx.x % 16 == 0) prefetch_to_l2(tokens[tap]);
  }
  if (present && sequence == 0 && threadIdx.x % 4 == 0) prefetch_to_l2(weights + unused_taps);
  char* const out = computed_here(problem.out.at(sequence, 0, channel));
  pdl_wait();
  if (!present) return;

  float values[kMaxTaps], factors[kMaxTaps], sum = 0;
#pragma unroll
  for (int tap = 0; tap < kMaxTaps; ++tap) {
    values[tap] = tokens[tap] ? load_element<kDType>(tokens[tap]) : 0;
    factors[tap] = tokens[tap] ? weights[tap] : 0;
  }
#pragma unroll
  for (int tap = 0; tap < kMaxTaps; ++tap) {
    sum = math::multiply_add(factors[tap], values[tap], sum);
    if (tap > 0 && tokens[tap - 1]) store_element<kDType>(tokens[tap - 1], values[tap]);
  }
  store_element<kDType>(out, activate<Activation::kSilu>(sum).value);
}

template <DType kDType, int kSequences>
__global__ void __launch_bounds__(kThreads) step_inputs_kernel(const __grid_constant__ Job job) {
  pdl_launch_dependents();
  if (blockIdx.x < job.gate_blocks) return project<kDType, kSequences>(job.problem);
  const uint32_t block = blockIdx.x - job.gate_blocks;
  convolve<kDType>(job.problem.convolution, block / job.channel_blocks,
                   block % job.channel_blocks * kThreads + threadIdx.x);
}

}  // namespace

void run_on_gpu(const StepInputs& problem, Gpu& gpu) {
  const int sequences = problem.x.rows > 2 ? 4 : 1;
  const int64_t gate_blocks = ceil_div(problem.x.rows, sequences) * problem.weights.rows;
  const int64_t channel_blocks = ceil_div(problem.convolution.x.cols, kThreads);
  LaunchShape shape = pdl_launch(gate_blocks + problem.x.rows * channel_blocks, kThreads);
  shape.beside_large_blocks = true;
  const Job job{problem, static_cast<uint32_t>(gate_blocks), static_cast<uint32_t>(channel_blocks)};
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    with_constant<1, 4>(sequences,
                        [&]<int kSequences>() { launch<step_inputs_kernel<kDType, kSequences>>(gpu, shape, job); });
  });
}

}  // namespace tilewright::delta
