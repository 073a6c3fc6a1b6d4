// What the warp-specialised mainloop's policies share, by the kind of GEMM.
#pragma once

#include "gemm/mainloop/warp_specialised_sm90.cuh"

namespace tilewright::gemm {

static_assert(EvenTiles::kMaxRows == kWsRows);

// Each group's rows times its matrix.
struct WsSegmentGemm : WsDefaults {
  static constexpr int kRowStep = EvenTiles::kRowStep;
  static constexpr bool kRowsTransposed = false;
  static constexpr bool kRaggedK = false;

  TensorMap col_map;
  TensorMap row_map;
  SegmentScheduler tiles;

  // `weights` has contiguous rows, and the result is `cols` wide.
  WsSegmentGemm(const Offsets& ptr, const TensorView& inputs, const TensorView& weights, int64_t cols, const Plan& plan)
      : col_map(TensorMap::of_stack(weights, kTmaTile)),
        row_map(TensorMap::ragged(inputs, kTmaTile)),
        tiles(ptr, plan, cols, inputs.cols) {}

  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { tiles.schedule(scheduler, kRowStep); }

  TW_DEVICE TmaCorner row_corner(const Work& work, int row, int k) const {
    return ragged_corner(k, work.first_row + row, work.rows - row);
  }
};

// A weight gradient: the tile's rows are the weights' rows, and the GEMM's K is one piece of a group's rows.
struct WsWgrad : WsDefaults {
  static constexpr int kRowStep = kTmaTile;
  static constexpr bool kColsTransposed = true;
  static constexpr bool kRowsTransposed = true;
  static constexpr bool kRaggedK = true;

  TensorMap col_map;
  TensorMap row_map;
  TensorMap out_map;
  SplitKTarget target;
  int cluster_cols;

  WsWgrad(const TensorView& left, const TensorView& right, const SplitKTarget& target, const Plan& plan)
      : col_map(TensorMap::ragged(right, kTmaTile)),
        row_map(TensorMap::ragged(left, kTmaTile)),
        out_map(TensorMap::of_stack(target.out, kTmaTile)),
        target(target),
        cluster_cols(plan.cluster * kWsCols) {}

  TW_DEVICE bool begin() const { return begin_split_k(target); }

  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const {
    schedule_split_k(scheduler, target, kWsRows, cluster_cols);
  }

  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const {
    return ragged_corner(col, work.first_k + k, work.k - k);
  }

  TW_DEVICE TmaCorner row_corner(const Work& work, int row, int k) const {
    return col_corner(work, work.first_row + row, k);
  }

  // To the result, or to a partial. Both may be `transposed`.
  template <class T>
  TW_DEVICE void store(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output,
                       bool transposed) const {
    const auto unchanged = [](float sum, int) { return sum; };
    if (work.slot >= 0) {
      const TensorView partial = target.partials[work.slot];
      output.store_floats(accumulator, work.rows, transposed ? partial.transposed() : partial, work.first_row, col,
                          unchanged);
    } else if (transposed) {
      output.template store<true>(accumulator, work.rows, out_map, unchanged,
                                  [&](int row) { return TmaCorner{work.first_row + row, col, work.group}; });
    } else {
      output.store(accumulator, work.rows, out_map, unchanged,
                   [&](int row) { return TmaCorner{col, work.first_row + row, work.group}; });
    }
  }
};

}  // namespace tilewright::gemm
