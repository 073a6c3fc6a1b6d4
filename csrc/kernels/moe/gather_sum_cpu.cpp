// The CPU path. A segment is one thread's, so the bits do not depend on how many there are.
#include "kernels/common/cpu.h"
#include "kernels/moe/gather_sum.h"
#include "kernels/moe/numbers.h"

namespace tilewright::moe {
namespace {

template <class N>
TW_VECTORISED void sum_segments(const GatherSum& problem, int begin, int end) {
  using Real = typename N::Real;
  constexpr int kSpan = 1024;
  for (int segment = begin; segment < end; ++segment) {
    for (int64_t first = 0; first < problem.out.cols; first += kSpan) {
      const int cols = at_most(problem.out.cols - first, kSpan);
      Real sums[kSpan];
      std::fill_n(sums, cols, 0);
      for (int64_t entry = problem.ptr[segment]; entry < problem.ptr[segment + 1]; ++entry) {
        const Real weight = weight_at<Real>(problem.weights, 0, entry);
        const auto* const values = N::at(problem.values, problem.index.below(problem.values.rows, entry, 0)) + first;
        for (int col = 0; col < cols; ++col) sums[col] += weight * N::value(values[col]);
      }
      auto* const out = N::at(problem.out, segment) + first;
      for (int col = 0; col < cols; ++col) out[col] = N::nearest(sums[col]);
    }
  }
}

}  // namespace

void run_on_cpu(const GatherSum& problem) {
  const Matrix& out = problem.out;
  if (out.rows == 0 || out.cols == 0) return;
  const int64_t elements_each = (1 + problem.index.tokens / out.rows) * out.cols;
  with_number(out.dtype, [&]<class N>(N) {
    cpu::parallel_for(out.rows, ceil_div(kElementsPerTask, elements_each),
                      [&](int64_t begin, int64_t end) { sum_segments<N>(problem, begin, end); });
  });
}

}  // namespace tilewright::moe
