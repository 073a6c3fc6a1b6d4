// Maxima across threads. The bits of magnitudes order as the values do, with NaN above infinity.
#pragma once

#include "device/host_device.h"

namespace tilewright {

inline constexpr int kWarpLanes = 32;

TW_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

// The larger of each 16-bit half.
TW_DEVICE uint32_t max_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

// Gives each run of `threads` threads its maximum: whole warps, or a power of two below that. The whole block
// calls it, with a barrier between one call and the next.
TW_DEVICE uint32_t max_over_threads(uint32_t value, int threads) {
  if (threads < kWarpLanes) {
    for (int distance = 1; distance < threads; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }
  __shared__ uint32_t warp_maxima[1024 / kWarpLanes];
  const int lane = threadIdx.x % kWarpLanes, warp = threadIdx.x / kWarpLanes, warps = threads / kWarpLanes;
  value = warp_max(value);
  if (lane == 0) warp_maxima[warp] = value;
  __syncthreads();
  return warp_max(warp_maxima[warp / warps * warps + min(lane, warps - 1)]);
}

}  // namespace tilewright
