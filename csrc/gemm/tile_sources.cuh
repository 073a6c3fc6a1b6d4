// The problems as sequences of small GEMMs, each one block's tile. A tile's `out` is in the accumulator's dtype where
// it is a split-K partial.
#pragma once

#include "gemm/prologue.cuh"

namespace tilewright::gemm {

template <int kTile>
TW_DEVICE Gemm tile_of(const Gemm& whole, int64_t row, int64_t col) {
  const int rows = at_most(whole.a.rows - row, kTile), cols = at_most(whole.b.cols - col, kTile);
  return {whole.a.slice_rows(row, rows), whole.b.slice_cols(col, cols), whole.bias.slice_cols(col, cols),
          whole.out.slice_rows(row, rows).slice_cols(col, cols)};
}

template <int kTile>
TW_DEVICE Gemm tile_of(const SegmentGemm& problem, const Piece& piece, int64_t col) {
  return tile_of<kTile>(rows_of(problem, piece.group, piece.begin, piece.rows), 0, col);
}

// Each kind of scale has a column for each kScaleBlock of K.
struct Fp8Tile : Gemm {
  TensorView row_scales;
  TensorView weight_scales;  // one row, or in a weight gradient one for each column
};

template <int kTile>
TW_DEVICE Fp8Tile tile_of(const Fp8SegmentGemm& problem, const Piece& piece, int64_t col) {
  return {tile_of<kTile>(static_cast<const SegmentGemm&>(problem), piece, col),
          problem.input_scales.slice_rows(piece.begin, piece.rows),
          problem.weight_scales[piece.group].transposed().slice_rows(col / kScaleBlock, 1)};
}

template <class Problem>
struct SegmentTiles {
  Problem problem;
  Partition partition;

  template <int kTile, class Visit>
  TW_DEVICE void for_each_tile(Visit&& visit) const {
    if (!begin_gemm(problem.ptr, problem.out)) return;
    const RowRanges ranges(problem.ptr, partition);
    const int64_t col_tiles = ceil_div(problem.out.cols, kTile);
    for (int64_t item = blockIdx.x; item < partition.ranges * col_tiles; item += gridDim.x) {
      const TileIndex<int64_t> at = banded_tile(item, partition.ranges, col_tiles);
      // The partition makes a piece at most one tile long.
      ranges.for_each_piece(at.row, [&](const Piece& piece) {
        if (piece.rows > 0) visit(tile_of<kTile>(problem, piece, at.col * kTile));
      });
    }
  }
};

struct WgradTiles {
  TensorView left;
  TensorView right;
  SplitKTarget target;

  template <int kTile, class Visit>
  TW_DEVICE void for_each_tile(Visit&& visit) const {
    if (!begin_split_k(target)) return;
    const RowRanges ranges(target.ptr, target.partition);
    const int row_tiles = ceil_div(left.cols, kTile), col_tiles = ceil_div(right.cols, kTile);
    const int tiles = row_tiles * col_tiles;
    for (int64_t item = blockIdx.x; item < target.partition.ranges * tiles; item += gridDim.x) {
      const TileIndex<int> at = banded_tile<int>(item % tiles, row_tiles, col_tiles);
      ranges.for_each_piece(item / tiles, [&](const Piece& piece) {
        const Gemm sum = sum_of(left, right, piece.begin, piece.rows, destination(target, piece.group, piece.slot));
        visit(tile_of<kTile>(sum, int64_t{at.row} * kTile, int64_t{at.col} * kTile));
      });
    }
  }
};

TW_DEVICE TensorView partials_of(const GroupedTable& table, const GroupedEntry& entry) {
  return partials_at(table.partials + entry.first_partial, entry.gemm.out);
}

struct GroupedTiles {
  GroupedTable table;

  template <int kTile, class Visit>
  TW_DEVICE void for_each_tile(Visit&& visit) const {
    int index = 0;
    for (int64_t item = blockIdx.x; item < table.items; item += gridDim.x) {
      for (int high = table.count; high - index > 1;) {
        const int middle = (index + high) / 2;
        (table.entries[middle].first_item <= item ? index : high) = middle;
      }
      const GroupedEntry& entry = table.entries[index];
      const Gemm& whole = entry.gemm;
      const int64_t row_tiles = ceil_div(whole.out.rows, kTile), col_tiles = ceil_div(whole.out.cols, kTile);
      const int64_t part = (item - entry.first_item) / (row_tiles * col_tiles);
      const TileIndex<int64_t> at =
          banded_tile(item - entry.first_item - part * row_tiles * col_tiles, row_tiles, col_tiles);
      const int64_t begin = part * entry.part_k, k = smaller(entry.part_k, whole.a.cols - begin);
      const Gemm sum{whole.a.slice_cols(begin, k), whole.b.slice_rows(begin, k), part == 0 ? whole.bias : TensorView{},
                     entry.parts == 1 ? whole.out : partials_of(table, entry)[part]};
      visit(tile_of<kTile>(sum, at.row * kTile, at.col * kTile));
    }
  }
};

}  // namespace tilewright::gemm
