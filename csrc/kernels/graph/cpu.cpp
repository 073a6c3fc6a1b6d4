// The CPU path. A segment is one thread's, so the bits do not depend on how many there are.
#include "kernels/common/cpu.h"

#include "kernels/graph/graph.h"

namespace tilewright::graph {

void run_on_cpu(const GatherSum& problem) {
  constexpr int kSpan = 1024;
  const TensorView& out = problem.out;
  with_real_dtype(out.dtype, [&]<DType kDType>() {
    using Real = RealOf<kDType>;
    cpu::for_each_row(out.rows, (1 + problem.index.rows / out.rows) * out.cols, [&](int64_t segment) {
      for (int64_t first = 0; first < out.cols; first += kSpan) {
        const int cols = at_most(out.cols - first, kSpan);
        Real sums[kSpan];
        std::fill_n(sums, cols, 0);
        for (int64_t entry = problem.ptr[segment]; entry < problem.ptr[segment + 1]; ++entry) {
          const Real weight = weight_at<Real>(problem.weights, 0, entry);
          const Row<kDType> values(problem.values, problem.index[entry], first);
          for (int col = 0; col < cols; ++col) sums[col] += weight * values[col];
        }
        const Row<kDType> result(out, segment, first);
        for (int col = 0; col < cols; ++col) result.set(col, sums[col]);
      }
    });
  });
}

}  // namespace tilewright::graph
