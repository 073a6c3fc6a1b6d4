// Scales from amaxes, directly and through the histories of delayed scaling.
#include "arch/pdl.cuh"
#include "arch/shuffle.cuh"
#include "kernels/fp8/launchers.cuh"

namespace tilewright::fp8 {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) scales_kernel(const ScalesFromAmax problem) {
  pdl_launch_dependents();
  pdl_wait();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < problem.count()) problem.compute(index);
}

__global__ void __launch_bounds__(kThreads) choice_kernel(const ScaleChoice problem) {
  pdl_launch_dependents();
  pdl_wait();
  if (threadIdx.x == 0) problem.compute();
}

// As many states as fit in a kernel's arguments: 32 KB, or 4 KB on AMD.
struct UpdateJob {
  static constexpr int kCapacity = TILEWRIGHT_HIP ? 48 : 400;

  ScaleRule rule;
  ScalingState states[kCapacity];
};

// A block shifts one history at a time, from its old end, so that each entry is read before it is overwritten.
__global__ void __launch_bounds__(kThreads) update_kernel(const __grid_constant__ UpdateJob job) {
  const ScalingState& state = job.states[blockIdx.y];
  pdl_launch_dependents();
  pdl_wait();
  for (int64_t index = blockIdx.x; index < state.count; index += gridDim.x) {
    const float amax = state.amax[index];
    __syncthreads();
    if (threadIdx.x == 0) state.amax[index] = 0;
    if (!is_positive_and_finite(amax)) continue;

    const StridedFloats history = state.history(index);
    uint32_t largest = 0;
    for (int end = state.history_length; end > 0; end -= kThreads) {
      const int age = end - 1 - static_cast<int>(threadIdx.x);
      const float entry = age > 0 ? history[age - 1] : amax;
      __syncthreads();
      if (age >= 0) history[age] = entry;
      largest = max(largest, to_bits(entry) & kMagnitudeBits);
    }
    largest = max_over_threads(largest, kThreads);
    if (threadIdx.x == 0) state.set_scale(index, largest, job.rule);
  }
}

}  // namespace

void run_on_gpu(const ScalesFromAmax& problem, Gpu& gpu) {
  launch<scales_kernel>(gpu, pdl_launch(ceil_div(problem.count(), kThreads), kThreads), problem);
}

void run_on_gpu(const ScaleChoice& problem, Gpu& gpu) { launch<choice_kernel>(gpu, pdl_launch(1, kThreads), problem); }

void run_on_gpu(const ScaleUpdate& problem, Gpu& gpu) {
  UpdateJob job{problem.rule, {}};
  for (int64_t first = 0; first < std::ssize(problem.states); first += UpdateJob::kCapacity) {
    const int states = at_most(problem.states.size() - first, UpdateJob::kCapacity);
    int longest = 1;
    for (int index = 0; index < states; ++index) {
      job.states[index] = problem.states[first + index];
      longest = larger(longest, job.states[index].count);
    }
    LaunchShape shape = pdl_launch(smaller(longest, 1024), kThreads);
    shape.blocks.y = states;
    launch<update_kernel>(gpu, shape, job);
  }
}

}  // namespace tilewright::fp8
