// What the Hopper kernels' schedulers hand to the other warps.
#pragma once

#include "gemm/launchers.cuh"
#include "tile/tile_scheduler_sm90.cuh"

namespace tilewright::gemm {

// A part of the output, and the part of K that goes into it. No rows means no more work.
struct alignas(16) Work {
  int group;
  int first_row;
  int rows;
  int first_col;
  int first_k;
  int k;
  int slot;  // as in Piece
  int unused;
};

// A kernel with a queue runs in clusters, if only of one block, and overlaps the clearing of its counter.
template <class Storage>
LaunchShape queue_launch_shape(int64_t blocks, int threads, int cluster, const uint32_t* counter) {
  return {dim3(blocks), threads, kAlignedSharedBytes<Storage>, cluster, counter != nullptr};
}

// Receives into `work`, and returns whether there is any.
template <bool kWholeWarp>
TW_DEVICE bool receive(WorkQueue<Work>& queue, PipelineState& position, Work& work) {
  work = queue.receive<kWholeWarp>(position);
  if constexpr (kWholeWarp) {
    // Tells the compiler that branches on these are uniform, which wgmma needs to stay asynchronous.
    work.rows = __shfl_sync(0xffffffffu, work.rows, 0);
    work.k = __shfl_sync(0xffffffffu, work.k, 0);
  }
  return work.rows > 0;
}

// The work's rows of an output, from its first column on.
TW_DEVICE TensorView part_of(const TensorView& out, const Work& work) {
  return out.slice_rows(work.first_row, work.rows).slice_cols(work.first_col, out.cols - work.first_col);
}

// An empty sum takes one k-tile, which reads as zeros.
template <int kTileK>
TW_DEVICE int k_tiles_of(const Work& work) {
  return max(1, ceil_div(work.k, kTileK));
}

// A GEMM's items are its EvenTiles.
struct SegmentScheduler {
  Offsets ptr;
  int col_tiles;
  int tile_rows;
  int tile_cols;
  int k;

  SegmentScheduler(const Offsets& ptr, const Plan& plan, int64_t cols, int64_t k)
      : ptr(ptr),
        col_tiles(output_tiles(plan, 1, cols)),
        tile_rows(plan.tile_rows),
        tile_cols(plan.cluster * plan.tile_cols),
        k(static_cast<int>(k)) {}

  TW_DEVICE void schedule(TileScheduler<Work>& scheduler, int row_step) const {
    EvenTiles tiles(ptr, col_tiles, row_step, tile_rows);
    for (EvenTiles::Tile tile; (tile = tiles.find(scheduler.claim())).group >= 0;) {
      scheduler.send(
          {.group = tile.group, .first_row = tile.begin, .rows = tile.rows, .first_col = tile.col * tile_cols, .k = k});
    }
  }
};

// Or the ranges of its rows, by tiles of `tile_cols`.
TW_DEVICE void schedule_ranges(TileScheduler<Work>& scheduler, const SegmentGemm& problem, const Partition& partition,
                               int tile_cols) {
  const RowRanges ranges(problem.ptr, partition);
  const auto row_tiles = static_cast<uint32_t>(partition.ranges),
             col_tiles = static_cast<uint32_t>(ceil_div(problem.out.cols, tile_cols));
  for (uint32_t item; (item = scheduler.claim()) < row_tiles * col_tiles;) {
    const TileIndex<uint32_t> at = banded_tile(item, row_tiles, col_tiles);
    ranges.for_each_piece(at.row, [&](const Piece& piece) {
      if (piece.rows == 0) return;
      scheduler.send({.group = piece.group,
                      .first_row = static_cast<int>(piece.begin),
                      .rows = static_cast<int>(piece.rows),
                      .first_col = static_cast<int>(at.col) * tile_cols,
                      .k = static_cast<int>(problem.inputs.cols)});
    });
  }
}

// A weight gradient's items are the output's tiles, range after range; each sends one Work per piece.
TW_DEVICE void schedule_split_k(TileScheduler<Work>& scheduler, const SplitKTarget& target, int tile_rows,
                                int tile_cols) {
  const int rows = static_cast<int>(target.out.rows);
  const uint32_t row_tiles = ceil_div(rows, tile_rows);
  const uint32_t col_tiles = ceil_div(static_cast<int>(target.out.cols), tile_cols);
  const uint32_t tiles = row_tiles * col_tiles;
  const RowRanges ranges(target.ptr, target.partition);
  for (uint32_t item; (item = scheduler.claim()) / tiles < target.partition.ranges;) {
    const TileIndex<uint32_t> at = banded_tile(item % tiles, row_tiles, col_tiles);
    const int first_row = at.row * tile_rows;
    ranges.for_each_piece(item / tiles, [&](const Piece& piece) {
      scheduler.send({.group = piece.group,
                      .first_row = first_row,
                      .rows = min(rows - first_row, tile_rows),
                      .first_col = static_cast<int>(at.col) * tile_cols,
                      .first_k = static_cast<int>(piece.begin),
                      .k = static_cast<int>(piece.rows),
                      .slot = piece.slot});
    });
  }
}

inline uint32_t* split_k_counter(const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const TensorView& out = target.out;
  return claim_counter(plan.partition.ranges * output_tiles(plan, out.rows, out.cols), plan.blocks / plan.cluster, gpu);
}

}  // namespace tilewright::gemm
