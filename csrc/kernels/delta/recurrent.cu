// The delta rule token by token, in float32. The state's columns are independent: a block holds a cache line of each
// row, and a thread a patch of that. The output is formed from the old state, which lets one reduction sum all that a
// token needs.
#include "arch/arguments.cuh"
#include "kernels/delta/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::delta {
namespace {

using StateRow = Vector<float, kPatchCols>;

// Of q and of k with the state, and of the two with each other.
struct Products {
  StateRow q_state, k_state;
  float q_q, q_k, k_k;

  template <class Body>
  TW_DEVICE void each_with(const Products& other, Body body) {
    body(q_q, other.q_q), body(q_k, other.q_k), body(k_k, other.k_k);
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col)
      body(q_state[col], other.q_state[col]), body(k_state[col], other.k_state[col]);
  }

  // Over the threads that hold the same columns. Tokens alternate between two arrays, which saves a barrier.
  TW_DEVICE void sum_down(int token) {
    __shared__ Products of_warps[2][kMaxKeyDim / kPatchRows * kLanesAcross / kWarpLanes][kLanesAcross];
#pragma unroll
    for (int distance = kLanesAcross; distance < kWarpLanes; distance *= 2)
      each_with(*this, [&](float& sum, float own) { sum += from_other_lane(own, distance); });
    if (threadIdx.x % kWarpLanes < kLanesAcross)
      of_warps[token % 2][threadIdx.x / kWarpLanes][threadIdx.x % kLanesAcross] = *this;
    __syncthreads();
    *this = {};
#pragma unroll 2
    for (uint32_t warp = 0; warp < blockDim.x / kWarpLanes; ++warp) {
      const Products part = of_warps[token % 2][warp][threadIdx.x % kLanesAcross];
      each_with(part, [](float& sum, float term) { sum += term; });
    }
  }
};

template <DType kDType>
__global__ void TW_LAUNCH_BOUNDS(kMaxKeyDim / kPatchRows * kLanesAcross, 3)
    recurrent_kernel(const __grid_constant__ DeltaRule given) {
  using Features = RegTile<kDType, 1, kPatchRows>;
  using Values = RegTile<kDType, 1, kPatchCols>;
  const DeltaRule& problem = held_in_memory(given);
  const auto [batch, head, first_col] = problem.part(blockIdx.x, kRecurrentCols);
  const int row = threadIdx.x / kLanesAcross * kPatchRows, col = first_col + threadIdx.x % kLanesAcross * kPatchCols;
  const bool present = row < problem.key_dim && col < problem.value_dim;
  const int64_t corner = problem.state_index(batch, head, row) + col, pitch = problem.value_dim / kPatchCols;
  const int key_col = problem.first_key_col(head) + row, value_col = head * problem.value_dim + col;
  char *q_at = computed_here(problem.q.at(batch, 0, key_col)), *k_at = computed_here(problem.k.at(batch, 0, key_col));
  char *v_at = computed_here(problem.v.at(batch, 0, value_col)), *out_at = problem.out.at(batch, 0, value_col);

  const bool continues = present && problem.first_state;
  const auto* const first = reinterpret_cast<const StateRow*>(problem.first_state + (continues ? corner : 0));
  // A request for each half of a line. Later blocks have nothing to wait for.
  if (continues && blockIdx.x < 512) {
#pragma unroll
    for (int below = threadIdx.x % 4; below < kPatchRows; below += 4) prefetch_to_l2(first + below * pitch);
  }
  // A layer's next projection then loads its weights meanwhile.
  if (problem.rates) pdl_launch_dependents();
  pdl_wait();
  pdl_launch_dependents();
  StateRow state[kPatchRows] = {};
#pragma unroll
  for (int below = 0; below < kPatchRows; ++below) {
    if (continues) state[below] = first[below * pitch];
  }

#pragma unroll 1
  for (int token = 0; token < problem.tokens(); ++token) {
    const Features q = Features::template load_run<true>(q_at, 0, present),
                   k = Features::template load_run<true>(k_at, 0, present);
    const Values v = present ? *reinterpret_cast<Values*>(v_at) : Values{};
    const Gates gates = problem.gates(batch, token, head);
    Products sums{};
#pragma unroll
    for (int below = 0; below < kPatchRows; ++below) {
      const float of_q = q.value(0, below), of_k = k.value(0, below);
      sums.q_q = math::multiply_add(of_q, of_q, sums.q_q);
      sums.q_k = math::multiply_add(of_q, of_k, sums.q_k);
      sums.k_k = math::multiply_add(of_k, of_k, sums.k_k);
#pragma unroll
      for (int at = 0; at < kPatchCols; ++at) {
        sums.q_state[at] = math::multiply_add(of_q, state[below][at], sums.q_state[at]);
        sums.k_state[at] = math::multiply_add(of_k, state[below][at], sums.k_state[at]);
      }
    }
    sums.sum_down(token);

    const float decay = expf(gates.log_decay), k_factor = problem.length_factor(sums.k_k);
    const float q_factor = problem.scale * problem.length_factor(sums.q_q);
    StateRow out;
#pragma unroll
    for (int at = 0; at < kPatchCols; ++at) {
      const float update = k_factor * gates.beta * (v.value(0, at) - decay * k_factor * sums.k_state[at]);
      out[at] = q_factor * math::multiply_add(sums.q_k, update, decay * sums.q_state[at]);
#pragma unroll
      for (int below = 0; below < kPatchRows; ++below)
        state[below][at] = math::multiply_add(k.value(0, below), update, decay * state[below][at]);
    }
    if (present && row == 0) *reinterpret_cast<Values*>(out_at) = Values::nearest(out);
    q_at += problem.q.row_stride, k_at += problem.k.row_stride;
    v_at += problem.v.row_stride, out_at += problem.out.row_stride;
  }
#pragma unroll
  for (int below = 0; below < kPatchRows; ++below) {
    if (present) reinterpret_cast<StateRow*>(problem.last_state + corner)[below * pitch] = state[below];
  }
}

}  // namespace

void launch_recurrent(const DeltaRule& problem, Gpu& gpu) {
  const int threads = round_up(problem.key_dim / kPatchRows * kLanesAcross, gpu.info.amd ? 64 : 32);
  LaunchShape shape = pdl_launch(problem.parts(kRecurrentCols), threads);
  shape.beside_large_blocks = true;
  with_float_dtype(problem.v.dtype, [&]<DType kDType>() { launch<recurrent_kernel<kDType>>(gpu, shape, problem); });
}

}  // namespace tilewright::delta
