// Keeps a compiler from working so far ahead that it spills registers. All but the first are for AMD's alone.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// What follows from the result is worked out at each use, and not kept across the loops around it.
template <class Word>
TW_DEVICE Word recomputed(Word value) {
#if defined(__AMDGCN__)
  asm volatile("" : "+v"(value));
#elif defined(__CUDA_ARCH__)
  asm volatile("" : "+r"(value));
#endif
  return value;
}

template <class Word>
TW_DEVICE Word not_hoisted(Word value) {
  if constexpr (kForAmd) return recomputed(value);
  return value;
}

// No later load starts before this point.
TW_DEVICE void end_lookahead() {
#if defined(__AMDGCN__)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// A kernel's only argument, read where it is used. The compiler would load all of it first.
template <class Parameters>
TW_DEVICE const Parameters& read_on_use([[maybe_unused]] const Parameters& call) {
#if defined(__AMDGCN__)
  return *(const Parameters*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return call;
#endif
}

}  // namespace tilewright
