// The CPU path. A row is one thread's, so the bits do not depend on how many there are.
#include "kernels/common/cpu.h"

#include <numeric>

#include "kernels/moe/moe.h"
#include "kernels/moe/numbers.h"

namespace tilewright::moe {
namespace {

template <class Body>
TW_VECTORISED void run_rows(int64_t begin, int64_t end, const Body& body) {
  for (int64_t row = begin; row < end; ++row) body(row);
}

template <class Body>
void for_each_row(int64_t rows, int64_t elements_each, const Body& body) {
  cpu::parallel_for(rows, ceil_div(kElementsPerTask, larger<int64_t>(elements_each, 1)),
                    [&](int64_t begin, int64_t end) { run_rows(begin, end, body); });
}

template <class Body>
void for_each_slot(const Indices& indices, Body&& body) {
  for (int slot = 0; slot < indices.slots(); ++slot) body(slot, slot / indices.per_token, slot % indices.per_token);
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

// Calls body(Number, GatedUnit).
template <class Body>
void with_gating(DType dtype, const Gating& gating, Body&& body) {
  with_number(dtype, [&]<class N>(N number) {
    with_gated_unit<typename N::Real>(gating.activation, gating.limit, [&](auto unit) { body(number, unit); });
  });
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
  with_number(problem.out.dtype, [&]<class N>(N) {
    for_each_row(problem.out.rows, cols, [&, cols](int64_t row) {
      const int token = problem.sources.tokens[row];
      auto* const out = N::at(problem.out, row);
      if (token < 0) return void(std::fill_n(out, cols, 0));
      const auto* const values = N::at(problem.values, token);
      if (!problem.sources.weights.data) return void(std::copy_n(values, cols, out));
      const auto weight = weight_at<typename N::Real>(problem.sources.weights, row);
      for (int64_t col = 0; col < cols; ++col) out[col] = N::nearest(weight * N::value(values[col]));
    });
  });
}

void run_on_cpu(const Combine& problem) {
  constexpr int kSpan = 1024;
  const Indices& positions = problem.positions;
  with_number(problem.out.dtype, [&]<class N>(N) {
    for_each_row(problem.out.rows, problem.out.cols * positions.per_token, [&](int64_t token) {
      for (int64_t first = 0; first < problem.out.cols; first += kSpan) {
        const int cols = at_most(problem.out.cols - first, kSpan);
        typename N::Real sums[kSpan];
        std::fill_n(sums, cols, 0);
        for (int choice = 0; choice < positions.per_token; ++choice) {
          const int row = positions.below(problem.rows.rows, token, choice);
          if (row < 0) continue;
          const auto weight = weight_at<typename N::Real>(problem.weights, token, choice);
          const auto* const values = N::at(problem.rows, row) + first;
          for (int col = 0; col < cols; ++col) sums[col] += weight * N::value(values[col]);
        }
        std::transform(sums, sums + cols, N::at(problem.out, token) + first, N::nearest);
      }
    });
  });
}

void run_on_cpu(const SlotDots& problem) {
  with_number(problem.grad.dtype, [&]<class N>(N) {
    using Real = typename N::Real;
    for_each_row(problem.positions.slots(), problem.table.cols + problem.dots.cols, [&](int64_t slot) {
      const int token = slot / problem.positions.per_token, choice = slot % problem.positions.per_token;
      Real sum = 0;
      if (const int row = problem.positions.below(problem.dots.rows, token, choice); row >= 0)
        sum += sum_of<Real>(problem.dots.cols, [&](int64_t part) { return weight_at<Real>(problem.dots, row, part); });
      if (const int entry = problem.entries.below(problem.table.rows, token, choice); entry >= 0) {
        const auto *const grads = N::at(problem.grad, token), *const values = N::at(problem.table, entry);
        sum +=
            sum_of<Real>(problem.table.cols, [=](int64_t col) { return N::value(grads[col]) * N::value(values[col]); });
      }
      set_weight(problem.out, token, choice, sum);
    });
  });
}

void run_on_cpu(const Gate& problem) {
  const int64_t cols = problem.activated.cols;
  with_gating(problem.first.dtype, problem.gating, [&]<class N>(N, auto unit) {
    for_each_row(problem.first.rows, cols, [&problem, cols, unit](int64_t row) {
      const auto* const first = N::at(problem.first, row);
      auto* const out = N::at(problem.activated, row);
      for (int64_t col = 0; col < cols; ++col)
        out[col] = N::nearest(unit.forward(N::value(first[col]), N::value(first[cols + col])));
    });
  });
}

void run_on_cpu(const GateBackward& problem) {
  const int64_t cols = problem.weighted.cols;
  with_gating(problem.first.dtype, problem.gating, [&]<class N>(N, auto unit) {
    using Real = typename N::Real;
    for_each_row(problem.first.rows, cols, [&problem, cols, unit](int64_t row) {
      const Real weight = weight_at<Real>(problem.row_weights, row);
      const auto* const first = N::at(problem.first, row);
      auto *const grad_first = N::at(problem.grad_first, row), *const weighted = N::at(problem.weighted, row);
      for (int64_t begin = 0; begin < cols; begin += kDotCols) {
        const int count = at_most(cols - begin, kDotCols);
        Real terms[kDotCols];
#pragma GCC ivdep
        for (int64_t col = begin; col < begin + count; ++col) {
          const Real grad = N::value(weighted[col]);
          const auto gradients = unit.backward(N::value(first[col]), N::value(first[cols + col]), weight * grad);
          terms[col - begin] = grad * gradients.activated;
          grad_first[col] = N::nearest(gradients.gate);
          grad_first[cols + col] = N::nearest(gradients.up);
          weighted[col] = N::nearest(weight * gradients.activated);
        }
        set_weight(problem.dots, row, begin / kDotCols, sum_of<Real>(count, [&](int64_t col) { return terms[col]; }));
      }
    });
  });
}

}  // namespace tilewright::moe
