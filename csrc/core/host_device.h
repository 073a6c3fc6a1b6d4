// Qualifiers and integer helpers for code that runs on both the host and the GPU.
#pragma once

#if defined(__CUDACC_RTC__)  // NVRTC has no standard library
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
#else
#include <cmath>
#include <cstdint>
#include <cstring>
#endif

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define TW_HOST_DEVICE __host__ __device__ __forceinline__
#define TW_DEVICE __device__ __forceinline__
#else
#define TW_HOST_DEVICE inline
#endif

// `blocks` caps the registers of a thread, so that so many blocks fit an SM. AMD's have twice the
// registers, and HIP gives the second number another meaning.
#if defined(__HIP__)
#define TW_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#define __grid_constant__
#else
#define TW_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#endif

namespace tilewright {

#if defined(__HIP__)
inline constexpr bool kForAmd = true;
#else
inline constexpr bool kForAmd = false;
#endif

template <class T, class U>
TW_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
TW_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// `value`, or `limit` if that is smaller: how much of a 64-bit remainder fits a tile.
TW_HOST_DEVICE constexpr int at_most(int64_t value, int limit) {
  return value < limit ? static_cast<int>(value) : limit;
}

template <class T>
TW_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TW_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// A word with its lowest `count` bits set, from 0 to 32.
TW_HOST_DEVICE uint32_t low_bits(int count) {
#if defined(__CUDA_ARCH__)
  return __funnelshift_lc(~0u, 0, count);
#else
  return (uint64_t{1} << count) - 1;
#endif
}

}  // namespace tilewright
