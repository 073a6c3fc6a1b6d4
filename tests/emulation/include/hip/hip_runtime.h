// As much of HIP's kernel language as the portable kernels use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "threads.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::isinf;
using std::max;
using std::min;

inline void __syncthreads() { emulation::wait_for_block(true); }
inline bool __syncthreads_and(bool vote) { return emulation::wait_for_block(vote); }

inline uint32_t __shfl_xor(uint32_t value, int distance) {
  uint32_t other;
  emulation::meet_warp(&value, [&other, distance](const void* const* lanes) {
    other = *static_cast<const uint32_t*>(lanes[(threadIdx.x ^ distance) % emulation::kLanes]);
  });
  return other;
}

template <class T>
void atomicMax(T* address, T value) {
  *address = max(*address, value);
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }

inline int atomicCAS(int* address, int expected, int value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

#define __log2f log2f

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int byte = 0; byte < 4; ++byte) {
    result |= ((uint64_t{high} << 32 | low) >> (selector >> 4 * byte & 7) * 8 & 0xff) << 8 * byte;
  }
  return result;
}

#include "instructions.h"
