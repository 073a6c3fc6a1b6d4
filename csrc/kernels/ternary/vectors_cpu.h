// What the CPU kernels share: threads that take rows, and codes as indices into a vector register.
#pragma once

#include "kernels/common/cpu.h"

namespace tilewright::ternary {

template <class Body>
void for_each_row(int64_t rows, int64_t work_per_row, Body&& body) {
  if (work_per_row == 0) return;
  cpu::parallel_for(rows, ceil_div(kElementsPerTask, work_per_row), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

// Replaces `values` with the entries of `table` that the two lowest bits of each lane of `codes` name. The table
// repeats its first four.
template <class Values, class Words>
void look_up(Values& values, const Values& table, const Words& codes) {
#if defined(__clang__)
  for (size_t lane = 0; lane < sizeof(Words) / 4; ++lane) values[lane] = table[codes[lane] & 3];
#else
  values = __builtin_shuffle(table, codes);
#endif
}

}  // namespace tilewright::ternary
