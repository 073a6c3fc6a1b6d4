// The features and the tile that each attention kernel is compiled for.
#pragma once

#include <algorithm>

#include "kernels/attention/schedule.h"
#include "runtime/gpu.h"

namespace tilewright::attention {

enum class Kernel { kHopper, kPortable, kDecoding, kTwoPasses };

// The features that a kernel is compiled for. Shorter heads are padded with zeros.
struct Dims {
  int keys;
  int values;

  bool operator==(const Dims&) const = default;
};

// Of DeepSeek's multi-head latent attention, for which Hopper has kernels of its own.
inline constexpr Dims kMlaDims{192, 128};

inline Dims padded_dims(const Layout& layout, Kernel kernel) {
  const int widest = larger(layout.dim, layout.value_dim);
  if (kernel == Kernel::kHopper && widest > 128 && widest <= 192)
    return layout.value_dim <= kMlaDims.values ? kMlaDims : Dims{192, 192};
  if (kernel == Kernel::kHopper && widest > 64 && widest <= 96 && !layout.has_extras()) return {96, 96};
  const int dim = widest <= 64 ? 64 : widest <= 128 ? 128 : 256;
  return {dim, dim};
}

// Beyond 128 features, two stages of keys fill the shared memory.
TW_HOST_DEVICE constexpr int hopper_forward_keys(int value_dim) {
  return value_dim == 256 ? 80 : value_dim == 192 ? 112 : 128;
}

// About how many scores a head's query blocks of that size compute, hidden ones included.
inline double padded_scores(const Layout& layout, int block) {
  const int length = layout.query_rows / (layout.packed() ? layout.sequences : 1);
  const double queries = layout.packed() ? length + block / 2 : round_up(length, block);
  if (layout.reach.right >= layout.max_queries - 1 && layout.reach.left >= layout.max_keys - 1) return queries;
  const double causal = larger(layout.max_keys - layout.max_queries / 2, 0) + block / 2;
  return queries * smaller<double>(causal, layout.reach.left + layout.reach.right + block);
}

// A warpgroup takes 64 queries. At 64 features the exponentials take as long as the GEMMs, and a third warpgroup keeps
// both units busy. That gains a twentieth, unless padding eats it. It leaves no registers for the extras.
inline Tile hopper_forward_tile(const Layout& layout, int value_dim) {
  const bool third =
      value_dim == 64 && !layout.has_extras() && padded_scores(layout, 192) < 1.05 * padded_scores(layout, 128);
  return {third ? 192 : 128, hopper_forward_keys(value_dim)};
}

// A warpgroup takes 64 keys, and as many queries as its registers hold beside dK and dV. Beyond 128 features
// both warpgroups take the same keys.
TW_HOST_DEVICE constexpr Tile hopper_backward_tile(int value_dim) {
  return {value_dim == 64 ? 128 : 64, value_dim > 128 ? 64 : 128};
}

// Two stages of keys and values take what Q and dO leave of the shared memory.
TW_HOST_DEVICE constexpr Tile grad_queries_tile(int dim) { return {128, dim == 256 ? 48 : 80}; }

// The other kernels' tiles fit what the smallest chips give a block: 99 KB on NVIDIA's, and 64 on AMD's.
// Roomy ones are for chips that give as much as the A100.
inline constexpr int kPortableSharedBytes = (kForAmd ? 64 : 99) << 10, kRoomySharedBytes = 163 << 10;

inline bool has_room(const DeviceInfo& device) { return !device.amd && device.shared_bytes > kRoomySharedBytes; }
constexpr bool has_roomy_forward(int dim, bool extras) { return dim == 256 && !extras; }
constexpr bool has_roomy_backward(int dim, bool extras) { return dim > 64 && !extras; }

// The scores of 128 keys leave no registers for the extras.
TW_HOST_DEVICE constexpr Tile portable_forward_tile(int dim, bool amd, bool extras, bool roomy) {
  if (roomy) return {128, 64};
  return amd ? Tile{dim == 256 ? 64 : 128, 4096 / dim} : Tile{128, smaller(8192 / dim, extras ? 64 : 128)};
}

TW_HOST_DEVICE constexpr Tile portable_backward_tile(int dim, bool amd, bool roomy) {
  if (amd) return {dim == 64 ? 64 : 32, dim == 256 ? 32 : 64};
  return dim == 256 ? Tile{roomy ? 64 : 32, 64} : Tile{64, 128};
}

// Its rows are the queries times the heads of an item.
TW_HOST_DEVICE constexpr Tile decoding_tile(int dim, bool amd) { return {64, (amd ? 4096 : 8192) / dim}; }

// That many fit an SM of the H100.
TW_HOST_DEVICE constexpr int decoding_blocks(int dim) { return dim == 256 ? 2 : 3; }

}  // namespace tilewright::attention
