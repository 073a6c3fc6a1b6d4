// Every cast and transpose, one tile to a block. Each thread loads a patch in one burst and converts it in
// registers. The plain output leaves from there; the transposed one is turned in registers, then joined into rows in
// shared memory. nvcc compiles the instances that instances.h lists, and NVRTC any other.
#pragma once

#include "arch/pdl.cuh"
#include "kernels/fp8/tile.h"
#include "tile/fp8_encoding.cuh"
#include "tile/staged_tile.cuh"

namespace tilewright::fp8 {

template <TileSpec kSpec>
class TileWorker {
 public:
  TW_DEVICE TileWorker(const Options& options, const Operands& operands, uint32_t index)
      : options_(options),
        operands_(operands),
        tile_(locate_tile<kRows, kCols, kMode == Mode::kBlocks>(operands.x, index)) {}

  TW_DEVICE void run() const {
    if (blockIdx.x < options_.prefetching_blocks) {
      prefetch(operands_.x);
      if constexpr (kMode == Mode::kActivationSums) prefetch(options_.activation_input);
    }
    pdl_wait();
    pdl_launch_dependents();
    if (options_.noop && *options_.noop == 1) return;
    Input x = load(operands_.x);
    if constexpr (kMode == Mode::kMove) {
      store(x);
      store_transposed(x);
    } else if constexpr (kMode == Mode::kBlocks) {
      cast_blocks(x);
    } else if constexpr (kMode == Mode::kActivationSums) {
      cast(through_activation(x, load(options_.activation_input)));
    } else {
      if (options_.infinity_is_nan) x.turn_infinities_into_nan();
      cast(x);
    }
  }

 private:
  static constexpr Mode kMode = kSpec.mode;
  static constexpr DType kInput = kSpec.input;
  static constexpr int kInputBytes = element_bytes(kInput), kOutputBytes = kSpec.output_bytes();
  static constexpr int kPatchRows = kSpec.geometry.patch_rows, kPatchCols = kSpec.geometry.patch_cols;
  static constexpr int kGroups = kSpec.geometry.groups, kLanes = kSpec.geometry.lanes;
  static constexpr int kThreads = kSpec.threads(), kOwnThreads = kGroups * kLanes;
  static constexpr int kWideLanes = kLanes + kSpec.halo_lanes();
  static constexpr int kRows = kPatchRows * kGroups, kCols = kPatchCols * kLanes;
  static constexpr int kLoad = kSpec.widths.load, kStore = kSpec.widths.store, kStoreT = kSpec.widths.store_t;
  static constexpr bool kHasSums = has_column_sums(kMode);
  static_assert(kMode == Mode::kMove || kThreads % kWarpLanes == 0);

  using Input = RegTile<kInput, kPatchRows, kPatchCols>;
  using Output = RegTile<kSpec.output(), kPatchRows, kPatchCols>;

  // Each thread's share of the amax of each row and each column. The padding spreads the lanes over the banks.
  struct PartialMaxima {
    uint32_t of_rows[kLanes][kRows + 4];
    uint32_t of_cols[kGroups][kCols];
  };

  using Staged = StagedTile<kRows, kCols, kSpec.halo_lanes() * kPatchCols, kOutputBytes, kPatchRows>;
  using StagedT = StagedTile<kCols, kRows, kSpec.halo_groups() * kPatchRows, kOutputBytes, kPatchCols>;

  // These share one piece of shared memory.
  template <class T>
  TW_DEVICE static T& shared() {
    return *reinterpret_cast<T*>(shared_bytes());
  }

  TW_DEVICE static char* shared_bytes() {
    constexpr auto kStaged =
        larger(kStore == kAnyAlignment ? sizeof(Staged) : 1, kSpec.transposes() ? sizeof(StagedT) : 1);
    alignas(16) __shared__ char bytes[larger(kStaged, kMode == Mode::kBlocks ? sizeof(PartialMaxima) : 1)];
    return bytes;
  }

  // The halo below comes last. It has no corner: each output needs the halo on one side only.
  TW_DEVICE static bool in_halo_below() { return kSpec.halo.below && threadIdx.x >= kGroups * kWideLanes; }
  TW_DEVICE static bool in_halo_right() { return kSpec.halo.right && lane() >= kLanes; }
  TW_DEVICE static int lane() {
    return in_halo_below() ? (threadIdx.x - kGroups * kWideLanes) % kLanes : threadIdx.x % kWideLanes;
  }
  TW_DEVICE static int group() {
    return in_halo_below() ? kGroups + (threadIdx.x - kGroups * kWideLanes) / kLanes : threadIdx.x / kWideLanes;
  }
  TW_DEVICE static int first_row() { return group() * kPatchRows; }
  TW_DEVICE static int first_col() { return lane() * kPatchCols; }

  TW_DEVICE DType format() const {
    return kSpec.format == TileSpec::kAnyFormat ? options_.format : static_cast<DType>(kSpec.format);
  }

  // Tells the compiler the stride of a row that is known to be contiguous.
  template <bool kContiguous, int kBytes>
  TW_DEVICE static Window contiguous_if(TensorView view, const Tile& tile) {
    if (kContiguous) view.col_stride = kBytes;
    return tile.in(view);
  }

  TW_DEVICE Window own_patch(const TensorView& view) const {
    Window window = contiguous_if<kLoad != kAnyAlignment, kInputBytes>(view, tile_);
    window.rows = tile_.rows_left;
    window.cols = tile_.cols_left;
    return window.from(first_row(), first_col());
  }

  TW_DEVICE void prefetch(const TensorView& view) const { Input::prefetch(own_patch(view), first_col()); }

  TW_DEVICE Input load(const TensorView& view) const {
    Input patch;
    patch.template load<kLoad>(own_patch(view));
    return patch;
  }

  template <class Staging, int kWidth>
  TW_DEVICE static void store_staged(const TensorView& view, const Tile& tile) {
    __syncthreads();
    if (threadIdx.x >= kOwnThreads) return;
    Window window = contiguous_if<kWidth != kAnyAlignment, kOutputBytes>(view, tile);
    window.cols = tile.cols_left;
    shared<Staging>().template store<kWidth, kOwnThreads>(window, tile.col == 0);
  }

  TW_DEVICE void store(const Output& patch) const {
    if (!operands_.out.data) return;
    if constexpr (kStore == kAnyAlignment) {
      if (!in_halo_below()) shared<Staged>().put(patch, first_row(), first_col());
      store_staged<Staged, kStore>(operands_.out, tile_);
      __syncthreads();
    } else {
      const Window window = contiguous_if<true, kOutputBytes>(operands_.out, tile_);
      patch.template store<kStore>(window.from(first_row(), first_col()));
    }
  }

  TW_DEVICE void store_transposed(const Output& patch) const {
    if constexpr (kSpec.transposes()) {
      if (!operands_.out_t.data) return;
      if (!in_halo_right()) shared<StagedT>().put(patch.transposed(), first_col(), first_row());
      store_staged<StagedT, kStoreT>(operands_.out_t, tile_.transposed());
    }
  }

  TW_DEVICE RegTile<DType::kFloat32, kPatchRows, kPatchCols> through_activation(const Input& grad,
                                                                                const Input& x) const {
    RegTile<DType::kFloat32, kPatchRows, kPatchCols> result;
    with_activation(options_.activation, [&]<Activation kActivation>() {
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
        for (int col = 0; col < kPatchCols; ++col) {
          result.words[row][col] = to_bits(activation_gradient<kActivation>(grad.value(row, col), x.value(row, col)));
        }
      }
    });
    return result;
  }

  template <class Values>
  TW_DEVICE void cast(const Values& values) const {
    const float scale = operands_.scale ? *operands_.scale : 1;
    float amax = 0, sums[kPatchCols] = {};
    const Output codes = encode_tile(values, format(), [&](int row, int col) {
      const float value = values.value(row, col);
      amax = fmaxf(amax, fabsf(value));
      sums[col] += value;
      return scale;
    });
    if constexpr (kHasSums) {
      alignas(16) __shared__ float group_sums[kGroups][kCols];
      if (!in_halo_below() && !in_halo_right()) {
#pragma unroll
        for (int col = 0; col < kPatchCols; ++col) group_sums[group()][first_col() + col] = sums[col];
      }
      store(codes);
      store_transposed(codes);
      __syncthreads();
      for (int col = threadIdx.x; col < tile_.cols; col += kThreads) {
        float sum = 0;
#pragma unroll
        for (int part = 0; part < kGroups; ++part) sum += group_sums[part][col];
        options_.partial_sums[tile_.row / kRows * operands_.x.cols + tile_.col + col] = sum;
      }
    } else {
      store(codes);
      store_transposed(codes);
    }
    if (operands_.amax) {
      const int bits = max_over_threads(to_bits(amax), kThreads);
      if (threadIdx.x == 0) atomicMax(reinterpret_cast<int*>(operands_.amax), bits);
    }
  }

  // The scale of one line's block, from the threads' shares of its amax.
  template <int kParts, int kPitch>
  TW_DEVICE float line_scale(const uint32_t (&parts)[kParts][kPitch], uint32_t whole_tile, int line, const Tile& tile,
                             int64_t lines, const BlockScales& scales) const {
    if (line >= tile.rows) return 0;
    const Block block = options_.block;
    uint32_t* line_maximum = scales.maxima + tile.layer * lines + tile.row + line;
    uint32_t bits = whole_tile;
#pragma unroll
    for (int part = 0; part < kParts; ++part) bits = max(bits, parts[part][line]);
    bits = block == Block::kLine ? *line_maximum : to_bits(widen<kInput>(bits));
    if (block == Block::kLineSearch) {
      atomicMax(line_maximum, bits);
      return 0;
    }
    const float scale = options_.rule.of_block(bits);
    store_block_scale(scales, block, tile, line, scale);
    return scale;
  }

  TW_DEVICE void cast_blocks(const Input& x) const {
    alignas(16) __shared__ float row_scales[kRows];
    alignas(16) __shared__ float col_scales[kCols];
    PartialMaxima& partial = shared<PartialMaxima>();
    const bool plain = operands_.out.data, transposed = operands_.out_t.data;
    uint32_t whole_tile = 0;
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
      whole_tile = max(whole_tile, partial.of_rows[lane()][first_row() + row] = x.row_magnitude(row));
    }
    if (transposed) {
#pragma unroll
      for (int col = 0; col < kPatchCols; ++col) partial.of_cols[group()][first_col() + col] = x.column_magnitude(col);
    }
    whole_tile = options_.block == Block::kSquare ? max_over_threads(whole_tile, kThreads) : 0;
    __syncthreads();

    for (int line = threadIdx.x; line < kRows + kCols; line += kThreads) {
      if (line < kRows && plain) {
        row_scales[line] = line_scale(partial.of_rows, whole_tile, line, tile_, operands_.x.rows, options_.scales);
      } else if (line >= kRows && transposed) {
        col_scales[line - kRows] = line_scale(partial.of_cols, whole_tile, line - kRows, tile_.transposed(),
                                              operands_.x.cols, options_.scales_t);
      }
    }
    if (options_.block == Block::kLineSearch) return;
    __syncthreads();

    if (plain) store(encode_tile(x, format(), [&](int row, int) { return row_scales[first_row() + row]; }));
    if (transposed) {
      store_transposed(encode_tile(x, format(), [&](int, int col) { return col_scales[first_col() + col]; }));
    }
  }

  const Options& options_;
  const Operands& operands_;
  const Tile tile_;
};

template <TileSpec kSpec>
TW_DEVICE void run_tile(const TileJob& job) {
  TileWorker<kSpec>(job.options, job.operands, blockIdx.x).run();
}

template <TileSpec kSpec>
TW_DEVICE void run_tile(const BatchJob& job) {
  int tensor = 0;
#pragma unroll
  for (int step = 128; step > 0; step /= 2) {
    if (tensor + step < job.count && job.first_tile[tensor + step] <= blockIdx.x) tensor += step;
  }
  static_assert(BatchJob::kCapacity <= 256);
  TileWorker<kSpec>(job.options, job.entries[tensor].operands(), blockIdx.x - job.first_tile[tensor]).run();
}

}  // namespace tilewright::fp8
