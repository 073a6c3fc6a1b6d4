// The CPU path. A row is one thread's, so the bits do not depend on how many there are.
#include "kernels/common/cpu.h"

#include <numeric>

#include "kernels/moe/moe.h"

namespace tilewright::moe {
namespace {

using cpu::for_each_row;

template <class Body>
void for_each_slot(const IndexView& indices, Body&& body) {
  for (int slot = 0; slot < indices.size(); ++slot) body(slot, slot / indices.cols, slot % indices.cols);
}

// The sum of term(0..count - 1), in several chains so that it is vectorised.
template <class Real, class Term>
Real sum_of(int64_t count, Term&& term) {
  constexpr int kChains = 16;
  Real sums[kChains] = {};
  int64_t first = 0;
  for (; first + kChains <= count; first += kChains) {
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(first + chain);
  }
  for (; first < count; ++first) sums[first % kChains] += term(first);
  return std::accumulate(sums, sums + kChains, Real{0});
}

// Calls body.template operator()<kDType, the step from one gate to the next>(GatedUnit).
template <class Body>
void with_gating(DType dtype, const Gating& gating, Body&& body) {
  with_real_dtype(dtype, [&]<DType kDType>() {
    gating.with_unit<RealOf<kDType>>(gating.limit, [&](auto unit) {
      with_constant<1, 2>(gating.interleaved ? 2 : 1,
                          [&]<int kStep>() { body.template operator()<kDType, kStep>(unit); });
    });
  });
}

// Returns the inverse of their scale.
float encode_line(const float* values, int stride, int count, char* codes) {
  uint32_t largest = 0;
  for (int index = 0; index < count; ++index)
    largest = larger(largest, to_bits(values[index * stride]) & kMagnitudeBits);
  const float scale = kCastRule.of_block(largest);
  for (int index = 0; index < count; ++index) codes[index] = encode_fp8(values[index * stride] * scale, kCastFormat);
  return 1 / scale;
}

}  // namespace

void run_on_cpu(const Sort& problem) {
  const int experts = problem.expert_count;
  std::vector<int> next_rows(experts + 1);
  for_each_slot(problem.experts,
                [&](int, int token, int choice) { ++next_rows[problem.experts.below(experts, token, choice) + 1]; });
  next_rows[0] = 0;
  std::partial_sum(next_rows.begin(), next_rows.end(), next_rows.begin());
  std::ranges::copy(next_rows, problem.ptr);
  for_each_slot(problem.experts, [&](int slot, int token, int choice) {
    const int expert = problem.experts.below(experts, token, choice);
    const int row = next_rows[expert < 0 ? experts : expert]++;
    problem.positions[slot] = expert < 0 ? -1 : row;
    problem.sources.tokens[row] = expert < 0 ? Sources::kNone : token;
    set_weight(problem.sources.weights, row, 0, expert < 0 ? 0 : weight_at<double>(problem.weights, token, choice));
  });
}

void run_on_cpu(const FindSources& problem) {
  std::fill_n(problem.sources.tokens, problem.rows, Sources::kNone);
  for_each_slot(problem.positions, [&](int, int token, int choice) {
    const int row = problem.positions.below(problem.rows, token, choice);
    if (row < 0) return;
    problem.sources.tokens[row] = token;
    set_weight(problem.sources.weights, row, 0, weight_at<double>(problem.weights, token, choice));
  });
}

void run_on_cpu(const Gather& problem) {
  const int64_t cols = problem.out.cols;
  with_real_dtype(problem.out.dtype, [&]<DType kDType>() {
    for_each_row(problem.out.rows, cols, [&, cols](int64_t row) {
      const int token = problem.sources.tokens[row];
      const Row<kDType> out(problem.out, row), values(problem.values, larger(token, 0));
      if (token < 0) return void(std::memset(out.data, 0, cols * element_bytes(kDType)));
      if (!problem.sources.weights.data) return void(std::memcpy(out.data, values.data, cols * element_bytes(kDType)));
      const auto weight = weight_at<RealOf<kDType>>(problem.sources.weights, row);
      for (int64_t col = 0; col < cols; ++col) out.set(col, weight * values[col]);
    });
  });
}

void run_on_cpu(const Combine& problem) {
  constexpr int kSpan = 1024;
  const IndexView& positions = problem.positions;
  with_real_dtype(problem.out.dtype, [&]<DType kDType>() {
    for_each_row(problem.out.rows, problem.out.cols * positions.cols, [&](int64_t token) {
      for (int64_t first = 0; first < problem.out.cols; first += kSpan) {
        const int cols = at_most(problem.out.cols - first, kSpan);
        RealOf<kDType> sums[kSpan];
        std::fill_n(sums, cols, 0);
        for (int choice = 0; choice < positions.cols; ++choice) {
          const int row = positions.below(problem.rows.rows, token, choice);
          if (row < 0) continue;
          const auto weight = weight_at<RealOf<kDType>>(problem.weights, token, choice);
          const Row<kDType> values(problem.rows, row, first);
          for (int col = 0; col < cols; ++col) sums[col] += weight * values[col];
        }
        const Row<kDType> out(problem.out, token, first);
        for (int col = 0; col < cols; ++col) out.set(col, sums[col]);
      }
    });
  });
}

void run_on_cpu(const SlotDots& problem) {
  with_real_dtype(problem.grad.dtype, [&]<DType kDType>() {
    using Real = RealOf<kDType>;
    for_each_row(problem.positions.size(), problem.table.cols + problem.dots.cols, [&](int64_t slot) {
      const int token = slot / problem.positions.cols, choice = slot % problem.positions.cols;
      Real sum = 0;
      if (const int row = problem.positions.below(problem.dots.rows, token, choice); row >= 0)
        sum += sum_of<Real>(problem.dots.cols, [&](int64_t part) { return weight_at<Real>(problem.dots, row, part); });
      if (const int entry = problem.entries.below(problem.table.rows, token, choice); entry >= 0) {
        const Row<kDType> grads(problem.grad, token), values(problem.table, entry);
        sum += sum_of<Real>(problem.table.cols, [=](int64_t col) { return grads[col] * values[col]; });
      }
      set_weight(problem.out, token, choice, sum);
    });
  });
}

void run_on_cpu(const Gate& problem) {
  const int64_t cols = problem.activated.cols;
  with_gating(problem.first.dtype, problem.gating, [&]<DType kDType, int kStep>(auto unit) {
    for_each_row(problem.first.rows, cols, [&problem, cols, unit](int64_t row) {
      const Row<kDType> first(problem.first, row), out(problem.activated, row);
      const int64_t to_up = kStep == 1 ? cols : 1;
      for (int64_t col = 0; col < cols; ++col)
        out.set(col, unit.forward(first[kStep * col], first[kStep * col + to_up]));
    });
  });
}

void run_on_cpu(const GateBackward& problem) {
  const int64_t cols = problem.weighted.cols;
  with_gating(problem.first.dtype, problem.gating, [&]<DType kDType, int kStep>(auto unit) {
    using Real = RealOf<kDType>;
    for_each_row(problem.first.rows, cols, [&problem, cols, unit](int64_t row) {
      const Real weight = weight_at<Real>(problem.row_weights, row);
      const int64_t to_up = kStep == 1 ? cols : 1;
      const Row<kDType> first(problem.first, row), grad_first(problem.grad_first, row), weighted(problem.weighted, row);
      for (int64_t begin = 0; begin < cols; begin += kDotCols) {
        const int count = at_most(cols - begin, kDotCols);
        Real terms[kDotCols];
#pragma GCC ivdep
        for (int64_t col = begin; col < begin + count; ++col) {
          const Real grad = weighted[col];
          const auto gradients = unit.backward(first[kStep * col], first[kStep * col + to_up], weight * grad);
          terms[col - begin] = grad * gradients.activated;
          grad_first.set(kStep * col, gradients.gate);
          grad_first.set(kStep * col + to_up, gradients.up);
          weighted.set(col, weight * gradients.activated);
        }
        set_weight(problem.dots, row, begin / kDotCols, sum_of<Real>(count, [&](int64_t col) { return terms[col]; }));
      }
    });
  });
}

void run_on_cpu(const CastRows& problem) {
  constexpr int kSide = gemm::kScaleBlock;
  const TensorView& values = problem.rows.values;
  const RowCasts& out = problem.out;
  const int64_t col_tiles = ceil_div(values.cols, kSide);
  with_constant<DType::kBFloat16, DType::kFloat16, DType::kFloat32>(values.dtype, [&]<DType kDType>() {
    for_each_row(problem.blocks * col_tiles, kSide * kSide, [&](int64_t item) {
      const int64_t block = item / col_tiles, col_tile = item % col_tiles, first_col = col_tile * kSide;
      const auto [first_row, rows] = gemm::Fp8Columns::rows_of(problem.ptr, block);
      if (rows <= 0) return;
      const int cols = at_most(values.cols - first_col, kSide);
      float tile[kSide * kSide] = {};
      for (int row = 0; row < rows; ++row) {
        const Row<kDType> source(values, problem.source_of(first_row + row), first_col);
        for (int col = 0; col < cols; ++col) tile[row * kSide + col] = source[col];
        if (!out.codes.data) continue;
        element<float>(out.scales, first_row + row, col_tile) =
            encode_line(tile + row * kSide, 1, cols, out.codes.at(first_row + row, first_col));
      }
      for (int col = 0; out.columns.codes.data && col < cols; ++col) {
        element<float>(out.columns.scales, first_col + col, block) =
            encode_line(tile + col, kSide, kSide, out.columns.codes.at(first_col + col, block * kSide));
      }
    });
  });
}

}  // namespace tilewright::moe
