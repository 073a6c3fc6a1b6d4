// The CPU path: one ATen GEMM per group. Large groups use every thread in turn; small ones take a thread
// each.
#include "runtime/cpu.h"

#include <algorithm>
#include <atomic>

#include "gemm/problem.h"
#include "runtime/switches.h"

namespace tilewright::gemm {
namespace {

// Below this many multiply-adds, waking other threads costs more than it saves.
constexpr double kWorkWorthThreads = 1 << 17;

double multiply_adds(const Gemm& gemm) {
  return static_cast<double>(gemm.out.rows) * gemm.out.cols * std::max<int64_t>(gemm.a.cols, 1);
}

// Which GEMMs share the threads depends on the sizes alone, so the bits do not depend on timing.
template <class GemmAt>
void multiply_all(int64_t count, const GemmAt& gemm_at, void (*multiply)(const Gemm&) = run_on_cpu) {
  double total = 0;
  for (int64_t index = 0; index < count; ++index) total += multiply_adds(gemm_at(index));
  const int threads = cpu::thread_count();
  // Small enough that the last one to finish leaves the other threads idle only briefly.
  const double small = total < kWorkWorthThreads ? -1 : total / (16.0 * threads);

  for (int64_t index = 0; index < count; ++index) {
    if (const Gemm gemm = gemm_at(index); multiply_adds(gemm) > small) multiply(gemm);
  }
  if (small < 0) return;
  std::atomic<int64_t> next{0};
  cpu::parallel_for(threads, 1, [&](int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) {
      if (const Gemm gemm = gemm_at(index); multiply_adds(gemm) <= small) multiply(gemm);
    }
  });
}

int64_t group_rows(const Offsets& ptr, int group) { return ptr[group + 1] - ptr[group]; }

}  // namespace

void run_on_cpu(const Gemm& gemm) { cpu::gemm(gemm.a, gemm.b, gemm.bias, gemm.out); }

void multiply_rows_on_cpu(const Gemm& gemm) {
  batch_invariant ? run_on_cpu(BatchInvariantGemm{gemm.as_one_segment()}) : run_on_cpu(gemm);
}

void run_on_cpu(const SegmentGemm& problem) {
  const Offsets& ptr = problem.ptr;
  zero_unowned_rows(problem);
  multiply_all(
      ptr.groups(), [&](int group) { return rows_of(problem, group, ptr[group], group_rows(ptr, group)); },
      multiply_rows_on_cpu);
}

void run_on_cpu(const SegmentWgrad& problem) {
  multiply_all(problem.ptr.groups(), [&](int group) {
    return sum_of(problem.left, problem.right, problem.ptr[group], group_rows(problem.ptr, group), problem.out[group]);
  });
}

void run_on_cpu(const SegmentSum& problem) {
  for (int group = 0; group < problem.ptr.groups(); ++group) {
    cpu::sum_rows(problem.values.slice_rows(problem.ptr[group], group_rows(problem.ptr, group)),
                  problem.out.slice_rows(group, 1));
  }
}

void run_on_cpu(const GroupedGemm& problem) {
  multiply_all(problem.gemms.size(), [&](int64_t index) { return problem.gemms[index]; });
}

}  // namespace tilewright::gemm
