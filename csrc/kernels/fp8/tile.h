// The tile kernel's compile-time parameters and run-time arguments. The host, nvcc and NVRTC all read this file.
#pragma once

#include "core/activation.h"
#include "core/fp8.h"
#include "core/tiling.h"

namespace tilewright::fp8 {

// What happens to a tile between its load and its stores.
enum class Mode {
  kMove,            // nothing: a plain transpose
  kScale,           // one scale for the tensor
  kSums,            // kScale, and the sums of the columns
  kActivationSums,  // kSums, of x times the derivative of an activation
  kBlocks,          // a scale for each block
};

TW_HOST_DEVICE constexpr bool has_column_sums(Mode mode) {
  return mode == Mode::kSums || mode == Mode::kActivationSums;
}

inline constexpr int kBlockSize = 128;

// A line is a row for `out`, and a column for `out_t`.
enum class Block {
  kRun,         // kBlockSize elements of a line
  kSquare,      // kBlockSize lines of kBlockSize
  kLine,        // a whole line, whose amax an earlier pass has found
  kLineSearch,  // that pass, which writes nothing else
};

// One tensor's share of a launch. Each output is optional. Only Mode::kBlocks has more than one layer.
// The rows of `out_t` may have padding, which a cast may fill with the code of 0.
struct Operands {
  TensorView x;
  TensorView out;    // [rows, cols]
  TensorView out_t;  // [cols, rows]
  const float* scale;
  float* amax;
};

// The scales of one output, indexed by (layer, line, block along the line).
struct BlockScales {
  TensorView inverse;  // it keeps its layers where those of the operands were joined
  uint32_t* maxima;    // Block::kLine: the bits of each line's amax, [layers, lines]
};

struct Options {
  Mode mode;
  DType input;
  DType format;
  bool infinity_is_nan;  // for Mode::kScale and kSums, where it would otherwise saturate and count as the amax
  const float* noop;

  Activation activation;
  TensorView activation_input;
  float* partial_sums;  // [tiles down, cols]

  Block block;
  ScaleRule rule;
  BlockScales scales;
  BlockScales scales_t;

  uint32_t prefetching_blocks;  // how many of the first blocks fetch their input while the kernel before still runs
};

struct TileJob {
  Options options;
  Operands operands;
};

// As many tensors as fit in a kernel's arguments: 32 KB, or 4 KB on AMD.
struct BatchJob {
  static constexpr int kCapacity = TILEWRIGHT_HIP ? 24 : 224;

  Options options;
  int count;
  uint32_t first_tile[kCapacity];

  // Operands, without what the outputs share with x.
  struct Entry {
    TensorView x;
    char *out, *out_t;
    int64_t strides[4];
    const float* scale;
    float* amax;

    TW_HOST_DEVICE Operands operands() const {
      return {x,
              {out, DType::kByte, x.rows, x.cols, strides[0], strides[1]},
              {out_t, DType::kByte, x.cols, x.rows, strides[2], strides[3]},
              scale,
              amax};
    }
  } entries[kCapacity];
};

// A block is `groups` by `lanes` threads, each with a patch of the tile.
struct Geometry {
  int patch_rows;
  int patch_cols;
  int groups;
  int lanes;

  TW_HOST_DEVICE constexpr int rows() const { return patch_rows * groups; }
  TW_HOST_DEVICE constexpr int cols() const { return patch_cols * lanes; }
  constexpr bool operator==(const Geometry&) const = default;
};

// Bytes per access of x, out and out_t: 4, 8, 16, or 1 for any alignment.
struct Widths {
  int load;
  int store;
  int store_t;

  constexpr bool operator==(const Widths&) const = default;
};

// Where an output's rows do not start on sectors, neighbouring tiles would each write a part of one. With a halo, a
// tile also converts the first sector's worth of its neighbour, and so writes every sector that starts in it whole.
struct Halo {
  bool right;  // for out
  bool below;  // for out_t

  constexpr bool operator==(const Halo&) const = default;
};

struct TileSpec {
  static constexpr int kAnyFormat = -1;

  Mode mode;
  DType input;
  bool batched;
  Geometry geometry;
  Widths widths;
  Halo halo = {};
  int format = kAnyFormat;  // a DType, if it is fixed

  // For each element.
  TW_HOST_DEVICE constexpr int input_bytes() const {
    return element_bytes(input) * (mode == Mode::kActivationSums ? 2 : 1);
  }
  TW_HOST_DEVICE constexpr DType output() const { return mode == Mode::kMove ? input : DType::kByte; }
  TW_HOST_DEVICE constexpr int output_bytes() const { return element_bytes(output()); }

  TW_HOST_DEVICE constexpr int halo_lanes() const {
    return halo.right ? ceil_div(kSectorBytes / output_bytes(), geometry.patch_cols) : 0;
  }
  TW_HOST_DEVICE constexpr int halo_groups() const {
    return halo.below ? ceil_div(kSectorBytes / output_bytes(), geometry.patch_rows) : 0;
  }
  TW_HOST_DEVICE constexpr int threads() const {
    return geometry.groups * (geometry.lanes + halo_lanes()) + halo_groups() * geometry.lanes;
  }

  // A patch's column must fill a word, and a tile's column a sector.
  TW_HOST_DEVICE constexpr bool transposes() const {
    return geometry.patch_rows * output_bytes() >= 4 && geometry.rows() * output_bytes() >= kSectorBytes;
  }

  // What a thread has in flight.
  TW_HOST_DEVICE constexpr int patch_bytes() const { return geometry.patch_rows * geometry.patch_cols * input_bytes(); }

  // The blocks that an SM's 64K registers must hold, which caps the compiler's use of them. A halo makes
  // blocks large, and then one more of them is worth more than spare registers.
  TW_HOST_DEVICE constexpr int resident_blocks() const {
    const int registers = patch_bytes() / 4 + (halo.right || halo.below ? 24 : widths.load == 1 ? 40 : 32);
    return larger(65536 / (registers * threads()), 1);
  }

  constexpr bool operator==(const TileSpec&) const = default;
};

// Records the scale of the block that holds `line` of `tile`, which is transposed for the transposed output.
TW_HOST_DEVICE void store_block_scale(const BlockScales& scales, Block block, const Tile& tile, int line, float scale) {
  if ((block == Block::kSquare && line > 0) || (block == Block::kLine && tile.col > 0)) return;
  int64_t layer = tile.layer, index = tile.row + line;
  if (block != Block::kSquare && index >= scales.inverse.rows) {
    layer = index / scales.inverse.rows;
    index %= scales.inverse.rows;
  }
  const float inverse = from_bits(narrow<DType::kFloat32>(1 / scale));
  element<float>(scales.inverse, layer, block == Block::kSquare ? index / kBlockSize : index, tile.col / kBlockSize) =
      inverse;
}

}  // namespace tilewright::fp8
