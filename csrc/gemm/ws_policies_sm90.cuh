// What the stream mainloop's policies share, by the kind of product.
#pragma once

#include "gemm/mainloop/warp_specialised_sm90.cuh"

namespace tilewright::gemm {

static_assert(EvenTiles::kMaxRows == kStreamRows);

// Each group's rows times its matrix: the depth is K.
struct StreamProduct : StreamDefaults {
  static constexpr int kRowStep = EvenTiles::kRowStep;
  static constexpr bool kRowsTransposed = false;
  static constexpr bool kRaggedDepth = false;

  TensorMap col_map;
  TensorMap row_map;
  ProductTiles tiles;

  StreamProduct(const TensorMap& weights, const TensorMap& inputs, const ProductTiles& tiles)
      : col_map(weights), row_map(inputs), tiles(tiles) {}

  TW_DEVICE void schedule(WorkSender<Work>& sender) const { tiles.schedule(sender, kRowStep); }

  TW_DEVICE BoxCorner row_corner(const Work& work, int row, int depth) const {
    return ragged_corner(depth, work.first_row + row, work.rows - row);
  }
};

// A weight gradient: the rows are K, and the depth is one piece of a group's rows.
struct StreamOuter : StreamDefaults {
  static constexpr int kRowStep = kBox;
  static constexpr bool kColsTransposed = true;
  static constexpr bool kRowsTransposed = true;
  static constexpr bool kRaggedDepth = true;

  TensorMap col_map;
  TensorMap row_map;
  TensorMap out_map;
  SumTarget target;
  int cluster_cols;

  StreamOuter(const Matrix& left, const Matrix& right, const SumTarget& target, const Plan& plan)
      : col_map(TensorMap::ragged(right, kBox)),
        row_map(TensorMap::ragged(left, kBox)),
        out_map(TensorMap::of_stack(target.out, target.ptr.groups, kBox)),
        target(target),
        cluster_cols(plan.cluster * kStreamCols) {}

  TW_DEVICE bool begin() const { return begin_sum(target); }

  TW_DEVICE void schedule(WorkSender<Work>& sender) const { schedule_sums(sender, target, kStreamRows, cluster_cols); }

  TW_DEVICE BoxCorner col_corner(const Work& work, int col, int depth) const {
    return ragged_corner(col, work.first_depth + depth, work.depth - depth);
  }

  TW_DEVICE BoxCorner row_corner(const Work& work, int row, int depth) const {
    return col_corner(work, work.first_row + row, depth);
  }
};

}  // namespace tilewright::gemm
