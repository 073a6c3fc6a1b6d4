// From the values that a block's threads hold to a tile's codes and scales in memory. Plain data leaves from registers;
// transposed data and the scales are first joined in shared memory.
#pragma once

#include "kernels/mxfp8/launchers.cuh"
#include "tile/fp8_encoding.cuh"
#include "tile/staged_tile.cuh"

namespace tilewright::mxfp8 {

// Where a thread's patch lies in the tile. A warp holds a band of 32 rows, as wide as its lanes reach, so they agree on
// the scales of rows and of columns by shuffles alone.
template <Geometry kGeometry>
struct PatchPlace {
  static constexpr int kPatchRows = kGeometry.patch_rows;
  static constexpr int kLanesDown = kBlockSize / kPatchRows, kLanesAcross = kWarpLanes / kLanesDown;
  static constexpr int kWarpsAcross = kGeometry.cols / (kLanesAcross * kPatchCols);
  static_assert(kWarpsAcross > 0);

  TW_DEVICE static unsigned lane_down() { return threadIdx.x / kLanesAcross % kLanesDown; }
  TW_DEVICE static unsigned band() { return threadIdx.x / (kWarpLanes * kWarpsAcross); }
  TW_DEVICE static unsigned first_row() { return band() * kBlockSize + lane_down() * kPatchRows; }
  TW_DEVICE static unsigned first_col() {
    return (threadIdx.x / kWarpLanes % kWarpsAcross * kLanesAcross + threadIdx.x % kLanesAcross) * kPatchCols;
  }
};

template <Geometry kGeometry, bool kAligned>
class TileQuantizer : PatchPlace<kGeometry> {
 public:
  // `padded` includes the padding that only scales have.
  TW_DEVICE TileQuantizer(const Job& job, const Tile& padded, int64_t shift = 0)
      : job_(job), padded_(padded), shift_(shift) {}

  // For the tile that lies `cols` to the right, and has the same size.
  TW_DEVICE TileQuantizer shifted(int64_t cols) const { return {job_, padded_, cols}; }

  TW_DEVICE Tile tile() const {
    Tile tile = padded();
    tile.rows = at_most(job_.problem.extents.rows - padded_.row, padded_.rows);
    tile.cols = at_most(job_.problem.extents.cols - padded_.col, padded_.cols);
    return tile;
  }

  // L2 takes a part of a sector much faster if it holds the rest. Several tiles write each sector of the scales, and
  // two write those where unaligned rows of data meet.
  TW_DEVICE void prefetch_shared_sectors() const {
    const Quantize& problem = job_.problem;
    prefetch_scales<kRows>(problem.along_rows, tile());
    prefetch_scales<kCols>(problem.along_cols, tile().transposed());
    if (job_.transposed.data && problem.extents.rows % kSectorBytes) {
      prefetch_last_sectors<kCols>(contiguous(job_.transposed, tile().transposed()));
    }
    if (kAligned && job_.plain.data && problem.extents.cols % kSectorBytes) {
      prefetch_last_sectors<kRows>(contiguous(job_.plain, tile()));
    }
  }

  // The whole block calls it, with a barrier between one call and the next.
  template <class Values>
  TW_DEVICE void quantize(Values& values) const {
    const Output &along_rows = job_.problem.along_rows, &along_cols = job_.problem.along_cols;

    // The transposed output waits in registers, since the other may need the shared tile first.
    Codes to_transpose{};
    const auto store = [&](const Codes& codes, const Output& output) {
      if (output.transposed) {
        to_transpose = codes;
      } else {
        store_plain(codes);
      }
    };
    if (along_rows.data.data) {
      float inverses[kPatchRows];
      values.forget_widened();
      uint8_t* record = &shared().row_scales[first_col() / kBlockSize][first_row()];
      agree_on_scales<1, kLanesPerRun>(values.row_magnitudes(), record, inverses);
      store(encode_tile(values, ocp_only(job_.problem.format), [&](int row, int) { return inverses[row]; }),
            along_rows);
    }
    if (along_cols.data.data) {
      float inverses[kPatchCols];
      values.forget_widened();
      uint8_t* record = &shared().col_scales[band()][first_col()];
      agree_on_scales<kLanesAcross, kWarpLanes>(values.column_magnitudes(), record, inverses);
      store(encode_tile(values, ocp_only(job_.problem.format), [&](int, int col) { return inverses[col]; }),
            along_cols);
    }

    const TensorView& transposed = job_.transposed;
    if (transposed.data) shared().transposed.put(to_transpose.transposed(), first_col(), first_row());
    __syncthreads();
    if (transposed.data) {
      const Window window = contiguous(transposed, tile().transposed());
      if (kAligned && job_.problem.extents.rows % 16 == 0) {
        shared().transposed.template store<16, kThreads>(window, true);
      } else {
        shared().transposed.template store<kAnyAlignment, kThreads>(window, true);
      }
    }
    if (along_rows.data.data) store_scales(shared().row_scales, along_rows.scales, padded());
    if (along_cols.data.data) store_scales(shared().col_scales, along_cols.scales, padded().transposed());
  }

 private:
  using Place = PatchPlace<kGeometry>;
  using Place::band, Place::first_col, Place::first_row, Place::kLanesAcross, Place::kPatchRows;
  static constexpr int kRows = kGeometry.rows, kCols = kGeometry.cols, kThreads = kGeometry.threads();
  static constexpr int kLanesPerRun = kBlockSize / kPatchCols;

  using Codes = RegTile<DType::kByte, kPatchRows, kPatchCols>;

  struct Shared {
    union {
      StagedTile<kRows, kCols, 0, 1, kPatchRows> plain;
      StagedTile<kCols, kRows, 0, 1, kPatchCols> transposed;
    };
    alignas(16) uint8_t row_scales[kCols / kBlockSize][kRows];
    alignas(16) uint8_t col_scales[kRows / kBlockSize][kCols];
  };

  TW_DEVICE Tile padded() const {
    Tile tile = padded_;
    tile.col += shift_;
    return tile;
  }

  TW_DEVICE static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // Of each row of `window`, the sector that starts in it and that the next tile finishes, if there is one.
  template <int kLines>
  TW_DEVICE static void prefetch_last_sectors(const Window& window) {
#pragma unroll
    for (int first = 0; first < kLines; first += kThreads) {
      const int line = first + threadIdx.x;
      const char* end = window.at(line, 0) + window.cols;
      const int in_sector = reinterpret_cast<uintptr_t>(end) % kSectorBytes;
      if (line < window.rows && in_sector > 0 && in_sector <= window.cols) prefetch_to_l2(end - 1);
    }
  }

  template <int kLines>
  TW_DEVICE static void prefetch_scales(const Output& output, const Tile& tile) {
    const TensorView& view = output.scales.view;
    const int blocks = ceil_div(tile.cols, kBlockSize);
    if (!output.data.data || output.scales.swizzled || view.col_stride != 1 || view.row_stride == blocks) return;
    prefetch_last_sectors<kLines>(
        {view.at(tile.layer, tile.row, tile.col / kBlockSize), view.row_stride, 1, tile.rows, blocks});
  }

  // From each lane's share of its blocks' magnitudes to the inverses of their scales. The lanes that share a block are
  // kFirst, 2 * kFirst, ... apart, below kEnd.
  template <int kFirst, int kEnd, DType kDType, int kLines>
  TW_DEVICE void agree_on_scales(RegTile<kDType, 1, kLines> magnitudes, uint8_t* record,
                                 float (&inverses)[kLines]) const {
#pragma unroll
    for (int distance = kFirst; distance < kEnd; distance *= 2) magnitudes.raise_to_other_lane(distance);
    uint32_t scales[kLines / 4] = {};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const uint32_t scale = job_.problem.choose_scale(to_bits(magnitudes.value(0, line)));
      inverses[line] = inverse_of(scale);
      scales[line / 4] |= scale << line % 4 * 8;
    }
    if (threadIdx.x % kEnd < kFirst) store_words<kLines>(reinterpret_cast<char*>(record), scales);
  }

  TW_DEVICE static Window contiguous(TensorView view, const Tile& tile) {
    view.col_stride = 1;
    return tile.in(view);
  }

  // Returns with the shared tile free.
  TW_DEVICE void store_plain(const Codes& codes) const {
    if constexpr (kAligned) {
      codes.template store<kPatchCols>(contiguous(job_.plain, tile()).from(first_row(), first_col()));
    } else {
      shared().plain.put(codes, first_row(), first_col());
      __syncthreads();
      shared().plain.template store<kAnyAlignment, kThreads>(contiguous(job_.plain, tile()), true);
      __syncthreads();
    }
  }

  // Consecutive threads write scales that are neighbours in memory.
  template <int kBlocks, int kLines>
  TW_DEVICE static void store_scales(const uint8_t (&recorded)[kBlocks][kLines], const Scales& scales,
                                     const Tile& tile) {
    constexpr unsigned kBands = kLines / kBlockSize;
    static_assert(kLines <= Scales::kPanelLines);
#pragma unroll
    for (unsigned first = 0; first < kBlocks * kLines; first += kThreads) {
      const unsigned index = first + threadIdx.x;
      unsigned line = index / kBlocks, block = index % kBlocks;
      if (scales.swizzled) {
        line = line % kBands * kBlockSize + line / kBands;
      } else if (scales.view.col_stride != 1) {
        line = index % kLines, block = index / kLines;
      }
      if (static_cast<int>(line) < tile.rows && static_cast<int>(block * kBlockSize) < tile.cols) {
        *scales.at(tile.layer, tile.row + line, tile.col / kBlockSize + block) = recorded[block][line];
      }
    }
  }

  const Job& job_;
  const Tile padded_;
  const int64_t shift_;
};

}  // namespace tilewright::mxfp8
