// What the CPU kernels share: codes as indices into a vector register.
#pragma once

#include "kernels/common/cpu.h"

namespace tilewright::ternary {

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
