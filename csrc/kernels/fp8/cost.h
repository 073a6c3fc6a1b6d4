// The cost model: how long a tile kernel takes. The constants are fitted to timings of every candidate on an H100, and
// scale to other GPUs by their SMs. Only the order of the estimates matters.
#pragma once

#include <cmath>

#include "kernels/fp8/work.h"

namespace tilewright::fp8 {

// What a tile's shape adds to the bytes that must move.
inline float wasted_bytes(const TileSpec& spec, const Work& work) {
  constexpr float kPerSplitRow = 123, kPerShortLoad = 18, kPerShortStore = 1, kPerHaloByte = 0.33;
  constexpr int kCacheLine = 128;
  const Geometry& geometry = spec.geometry;

  // A row that does not start on a sector writes part of one at each end, and memory must read those first.
  const auto split_rows = [](int rows, int alignment) { return rows * (1 - float(alignment) / kSectorBytes); };
  const float split = (spec.halo.right ? 0 : split_rows(geometry.rows(), work.alignment.store)) +
                      (spec.halo.below ? 0 : split_rows(geometry.cols(), work.alignment.store_t));

  // A row of less than a cache line uses memory less well.
  const auto short_rows = [](int rows, int bytes) { return bytes < kCacheLine ? rows : 0; };
  const int short_loads = short_rows(geometry.rows(), geometry.cols() * spec.input_bytes());
  const int short_stores = work.stores * short_rows(geometry.rows(), geometry.cols() * spec.output_bytes()) +
                           work.transposes * short_rows(geometry.cols(), geometry.rows() * spec.output_bytes());
  const int halo_bytes = (spec.threads() - geometry.groups * geometry.lanes) * spec.patch_bytes();
  return split * kPerSplitRow + short_loads * kPerShortLoad + short_stores * kPerShortStore + halo_bytes * kPerHaloByte;
}

// One thread's work, counted in aligned accesses to memory.
inline float thread_steps(const TileSpec& spec, const Work& work) {
  constexpr float kPerConversion = 0.61, kPerUnalignedLoad = 0.75, kPerUnalignedStore = 0.24, kPerHalo = 25;
  const auto steps_for = [](int bytes, int width, float per_unaligned_byte) {
    return width == 1 ? bytes * per_unaligned_byte : float(bytes) / width;
  };
  const int elements = spec.geometry.patch_rows * spec.geometry.patch_cols, output = elements * spec.output_bytes();
  float steps = steps_for(spec.patch_bytes(), spec.widths.load, kPerUnalignedLoad);
  if (spec.mode != Mode::kMove) steps += elements * kPerConversion;
  if (work.stores) steps += steps_for(output, spec.widths.store, kPerUnalignedStore);
  if (work.transposes) steps += steps_for(output, spec.widths.store_t, kPerUnalignedStore);
  return steps + (spec.halo.right + spec.halo.below) * kPerHalo;
}

// The launch, one tile's instructions, which nothing hides, and then the longer of two waits, blended: for memory's
// bandwidth, and for its latency once in each wave of tiles.
inline float estimate_microseconds(const TileSpec& spec, const Work& work, const DeviceInfo& device) {
  constexpr float kBytesPerMicrosecond = 22200, kStepsPerMicrosecond = 33500;  // of one SM
  constexpr float kLaunch = 0.59, kStepLatency = 0.0074, kWaveLatency = 0.66;
  const int64_t tiles = work.tiles(spec.geometry);
  const int element_bytes = spec.input_bytes() + (work.stores + work.transposes) * spec.output_bytes();
  const float bytes = float(work.elements) * element_bytes + tiles * wasted_bytes(spec, work);

  const float one_tile = thread_steps(spec, work) * (kStepLatency + spec.threads() / kStepsPerMicrosecond);
  const float bandwidth = bytes / (device.sm_count * kBytesPerMicrosecond);
  const float latency = ceil_div(tiles, device.sm_count * spec.resident_blocks()) * kWaveLatency;
  return kLaunch + one_tile + std::hypot(bandwidth, latency);
}

}  // namespace tilewright::fp8
