// torch's thread pool and GEMM, on plain pointers.
#pragma once

#include <functional>

#include "core/matrix.h"

namespace tilewright::cpu {

int thread_count();

// Calls body(begin, end) on disjoint parts of [0, count), each at least `grain` long, in parallel.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// out = a @ b, plus the single row `bias` if it has data; for float32 and float64, `bias` may be `out` itself.
// Uses every thread, or one inside parallel_for.
void gemm(const Matrix& a, const Matrix& b, const Matrix& bias, const Matrix& out);

// The single row out = the sum of the rows of `values`.
void sum_rows(const Matrix& values, const Matrix& out);

}  // namespace tilewright::cpu
