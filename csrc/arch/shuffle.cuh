// Sums and maxima across threads. The bits of magnitudes order as the values do, with NaN above infinity.
#pragma once

#include "core/dtype.h"

namespace tilewright {

#if defined(__GFX9__)
inline constexpr int kWarpLanes = 64;
#else
inline constexpr int kWarpLanes = 32;
#endif

// The value of the lane whose index differs by the bits of `distance`. The whole warp calls it.
TW_DEVICE uint32_t from_other_lane(uint32_t value, int distance) {
#if defined(__HIP__)
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(~0u, value, distance);
#endif
}

TW_DEVICE float from_other_lane(float value, int distance) {
  return __uint_as_float(from_other_lane(__float_as_uint(value), distance));
}

TW_DEVICE double from_other_lane(double value, int distance) {
  const uint64_t bits = bit_cast<uint64_t>(value), high = from_other_lane(static_cast<uint32_t>(bits >> 32), distance);
  return bit_cast<double>(high << 32 | from_other_lane(static_cast<uint32_t>(bits), distance));
}

// Gives each run of kLanes lanes its sum, with the same bits in each lane.
template <int kLanes, class Real>
TW_DEVICE Real sum_over_lanes(Real value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += from_other_lane(value, distance);
  return value;
}

// The same for a power of two up to 32 that is known only at run time.
TW_DEVICE float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = from_other_lane(value, distance);
    if (distance < lanes) value += other;
  }
  return value;
}

// Gives each run of `lanes` lanes its maximum.
TW_DEVICE uint32_t max_over_lanes(uint32_t value, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) value = max(value, from_other_lane(value, distance));
  return value;
}

TW_DEVICE uint32_t warp_max(uint32_t value) {
#if defined(__HIP__)
  return max_over_lanes(value, kWarpLanes);
#else
  return __reduce_max_sync(~0u, value);
#endif
}

// The larger of each 16-bit half.
TW_DEVICE uint32_t max_halves(uint32_t a, uint32_t b) {
#if defined(__HIP__)
  using Halves = uint16_t __attribute__((vector_size(4)));
  const auto first = __builtin_bit_cast(Halves, a), second = __builtin_bit_cast(Halves, b);
  return __builtin_bit_cast(uint32_t, first > second ? first : second);
#else
  return __vmaxu2(a, b);
#endif
}

// Gives each run of `threads` threads its maximum: whole warps, or a power of two below that. The whole block
// calls it, with a barrier between one call and the next.
TW_DEVICE uint32_t max_over_threads(uint32_t value, int threads) {
  if (threads < kWarpLanes) return max_over_lanes(value, threads);
  __shared__ uint32_t warp_maxima[1024 / kWarpLanes];
  const int lane = threadIdx.x % kWarpLanes, warp = threadIdx.x / kWarpLanes, warps = threads / kWarpLanes;
  value = warp_max(value);
  if (lane == 0) warp_maxima[warp] = value;
  __syncthreads();
  return warp_max(warp_maxima[warp / warps * warps + min(lane, warps - 1)]);
}

}  // namespace tilewright
