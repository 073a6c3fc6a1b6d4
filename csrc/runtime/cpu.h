// torch's thread pool and GEMM, on plain pointers.
#pragma once

#include <functional>

#include "core/tensor_view.h"

#if defined(__x86_64__)
#define TW_VECTORISED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define TW_VECTORISED
#endif

namespace tilewright::cpu {

int thread_count();

// Calls body(begin, end) on disjoint parts of [0, count), each at least `grain` long, in parallel.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

inline constexpr int64_t kElementsPerTask = 1 << 16;

template <class Body>
TW_VECTORISED void run_rows(int64_t begin, int64_t end, const Body& body) {
  for (int64_t row = begin; row < end; ++row) body(row);
}

// Calls body(row), vectorised, in parallel. A row is one thread's, so the bits do not depend on how many there are.
template <class Body>
void for_each_row(int64_t rows, int64_t elements_each, const Body& body) {
  parallel_for(rows, ceil_div(kElementsPerTask, larger<int64_t>(elements_each, 1)),
               [&](int64_t begin, int64_t end) { run_rows(begin, end, body); });
}

// The value of each of an FP8 format's 256 codes.
const float* decoding_table(DType format);

void convert(const TensorView& from, const TensorView& to);

// out = a @ b, plus the single row `bias` if it has data; for float32 and float64, `bias` may be `out` itself.
// Uses every thread, or one inside parallel_for.
void gemm(const TensorView& a, const TensorView& b, const TensorView& bias, const TensorView& out);

// The single row out = the sum of the rows of `values`.
void sum_rows(const TensorView& values, const TensorView& out);

}  // namespace tilewright::cpu
