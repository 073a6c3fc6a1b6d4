// The delta rule and the convolution on the CPU, token by token in float32.
#include "kernels/common/cpu.h"

#include "kernels/delta/delta.h"

namespace tilewright::delta {
namespace {

// Of a head's state, which then stay in the first cache.
constexpr int kCols = 32;

template <DType kDType>
void load_head(const DeltaRule& problem, char* head, float factor, float* values) {
  float squares[kDimMultiple] = {}, total = 0;
  for (int first = 0; first < problem.key_dim; first += kDimMultiple) {
    for (int at = 0; at < kDimMultiple; ++at) {
      const float value = values[first + at] = load_element<kDType>(head + (first + at) * element_bytes(kDType));
      squares[at] += value * value;
    }
  }
  for (const float sum : squares) total += sum;
  factor *= problem.length_factor(total);
  for (int row = 0; row < problem.key_dim; ++row) values[row] *= factor;
}

template <DType kDType>
void run_columns(const DeltaRule& problem, const DeltaRule::Part& part) {
  constexpr int kBytes = element_bytes(kDType);
  const auto [batch, head, first_col] = part;
  const int64_t stride = problem.value_dim, corner = problem.state_index(batch, head, 0) + first_col;
  const int rows = problem.key_dim, cols = at_most(stride - first_col, kCols);
  const int key_col = problem.first_key_col(head), value_col = head * stride + first_col;
  alignas(64) float state[kMaxKeyDim][kCols];
  for (int row = 0; row < rows; ++row) {
    std::fill_n(state[row], kCols, 0);
    if (problem.first_state) std::copy_n(problem.first_state + corner + row * stride, cols, state[row]);
  }

  for (int token = 0; token < problem.tokens(); ++token) {
    float q[kMaxKeyDim], k[kMaxKeyDim], update[kCols] = {}, out[kCols] = {};
    load_head<kDType>(problem, problem.q.at(batch, token, key_col), problem.scale, q);
    load_head<kDType>(problem, problem.k.at(batch, token, key_col), 1, k);
    const Gates gates = problem.gates(batch, token, head);
    const float decay = expf(gates.log_decay);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < kCols; ++col) update[col] += k[row] * state[row][col];
    }
    char* const v = problem.v.at(batch, token, value_col);
    for (int col = 0; col < cols; ++col)
      update[col] = gates.beta * (load_element<kDType>(v + col * kBytes) - decay * update[col]);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < kCols; ++col) {
        state[row][col] = decay * state[row][col] + k[row] * update[col];
        out[col] += q[row] * state[row][col];
      }
    }
    char* const result = problem.out.at(batch, token, value_col);
    for (int col = 0; col < cols; ++col) store_element<kDType>(result + col * kBytes, out[col]);
  }
  for (int row = 0; row < rows; ++row) std::copy_n(state[row], cols, problem.last_state + corner + row * stride);
}

template <DType kDType>
void convolve_token(const Convolution& problem, int64_t batch, int token) {
  constexpr int kBytes = element_bytes(kDType), kChannels = 256;
  for (int64_t first = 0; first < problem.x.cols; first += kChannels) {
    const int cols = at_most(problem.x.cols - first, kChannels), taps = problem.taps;
    const float* const weights = problem.weights + first * taps;
    float sums[kChannels] = {};
    for (int tap = 0; tap < taps; ++tap) {
      char* const x = problem.token_at(batch, token - (taps - 1) + tap, first);
      for (int col = 0; x && col < cols; ++col)
        sums[col] += weights[col * taps + tap] * load_element<kDType>(x + col * kBytes);
    }
    char* const out = problem.out.at(batch, token, first);
    for (int col = 0; col < cols; ++col)
      store_element<kDType>(out + col * kBytes, activate<Activation::kSilu>(sums[col]).value);
  }
}

}  // namespace

void run_on_cpu(const DeltaRule& problem) {
  check_tile_count(problem.parts(kCols));
  with_float_dtype(problem.v.dtype, [&]<DType kDType>() {
    cpu::for_each_row(problem.parts(kCols), int64_t{problem.tokens() + 1} * problem.key_dim * kCols,
                      [&](int64_t part) { run_columns<kDType>(problem, problem.part(part, kCols)); });
  });
}

void run_on_cpu(const Convolution& problem) {
  const TensorView &x = problem.x, &history = problem.history;
  with_float_dtype(x.dtype, [&]<DType kDType>() {
    cpu::for_each_row(x.layers * x.rows, x.cols * problem.taps,
                      [&](int64_t row) { convolve_token<kDType>(problem, row / x.rows, row % x.rows); });
  });
  for (int64_t batch = 0; history.data && batch < x.layers; ++batch) {
    for (int row = 0; row < history.rows; ++row)
      std::memcpy(history.at(batch, row, 0), problem.token_at(batch, x.rows - history.rows + row, 0),
                  x.cols * x.bytes());
  }
}

void run_on_cpu(const StepInputs& problem) {
  if (!problem.convolution.empty()) run_on_cpu(problem.convolution);
  cpu::gemm(problem.x, problem.weights.transposed(), {}, problem.gates);
}

}  // namespace tilewright::delta
