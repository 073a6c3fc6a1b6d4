// What the Hopper kernels' schedulers hand to the other warps.
#pragma once

#include "gemm/launchers.cuh"
#include "tile/work_queue_sm90.cuh"

namespace tilewright::gemm {

// A part of the output, and the part of the summed dimension that goes into it. No rows means no more work.
struct alignas(16) Work {
  int group;
  int first_row;
  int rows;
  int first_col;
  int first_depth;
  int depth;
  int slot;  // as in Piece
  int unused;
};

// Receives into `work`, and returns whether there is any.
template <bool kWholeWarp>
TW_DEVICE bool receive(WorkQueue<Work>& queue, RingPosition& position, Work& work) {
  work = queue.receive<kWholeWarp>(position);
  if constexpr (kWholeWarp) {
    // Tells the compiler that branches on these are uniform, which wgmma needs to stay asynchronous.
    work.rows = __shfl_sync(0xffffffffu, work.rows, 0);
    work.depth = __shfl_sync(0xffffffffu, work.depth, 0);
  }
  return work.rows > 0;
}

// The work's rows of an output, from its first column on.
TW_DEVICE Matrix part_of(const Matrix& out, const Work& work) {
  return out.slice_rows(work.first_row, work.rows).slice_cols(work.first_col, out.cols - work.first_col);
}

// An empty sum takes one chunk, which reads as zeros.
template <int kChunkDepth>
TW_DEVICE int chunks_of(const Work& work) {
  return max(1, ceil_div(work.depth, kChunkDepth));
}

// A product's items are its EvenTiles.
struct ProductTiles {
  Offsets ptr;
  int col_tiles;
  int tile_cols;
  int depth;

  ProductTiles(const Offsets& ptr, const Plan& plan, int64_t cols, int64_t depth)
      : ptr(ptr),
        col_tiles(output_tiles(plan, 1, cols)),
        tile_cols(plan.cluster * plan.tile_cols),
        depth(static_cast<int>(depth)) {}

  TW_DEVICE void schedule(WorkSender<Work>& sender, int row_step) const {
    EvenTiles tiles(ptr, col_tiles, row_step);
    for (EvenTiles::Tile tile; (tile = tiles.find(sender.claim())).group >= 0;) {
      sender.send({.group = tile.group,
                   .first_row = tile.begin,
                   .rows = tile.rows,
                   .first_col = tile.col * tile_cols,
                   .depth = depth});
    }
  }
};

// A weight gradient's items are the output's tiles, range after range; each sends one Work per piece.
TW_DEVICE void schedule_sums(WorkSender<Work>& sender, const SumTarget& target, int tile_rows, int tile_cols) {
  const int rows = static_cast<int>(target.out.first.rows);
  const uint32_t row_tiles = ceil_div(rows, tile_rows);
  const uint32_t col_tiles = ceil_div(static_cast<int>(target.out.first.cols), tile_cols);
  const uint32_t tiles = row_tiles * col_tiles;
  const RowRanges ranges(target.ptr, target.partition);
  for (uint32_t item; (item = sender.claim()) / tiles < target.partition.ranges;) {
    const TileIndex<uint32_t> at = banded_tile(item % tiles, row_tiles, col_tiles);
    const int first_row = at.row * tile_rows;
    ranges.for_each_piece(item / tiles, [&](const Piece& piece) {
      sender.send({.group = piece.group,
                   .first_row = first_row,
                   .rows = min(rows - first_row, tile_rows),
                   .first_col = static_cast<int>(at.col) * tile_cols,
                   .first_depth = static_cast<int>(piece.begin),
                   .depth = static_cast<int>(piece.rows),
                   .slot = piece.slot});
    });
  }
}

inline uint32_t* sum_counter(const SumTarget& target, const Plan& plan, Gpu& gpu) {
  const Matrix& out = target.out.first;
  return claim_counter(plan.partition.ranges * output_tiles(plan, out.rows, out.cols), plan.blocks / plan.cluster, gpu);
}

}  // namespace tilewright::gemm
