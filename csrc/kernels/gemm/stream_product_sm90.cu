// Segment products with large weights, on the stream mainloop: the rows are a group's rows and the depth is
// K.
#include "kernels/gemm/stream_sm90.cuh"

namespace tilewright::gemm {
namespace {

static_assert(EvenTiles::kMaxRows == kStreamRows);

template <class Element, bool kWeightsTransposed>
struct ProductPolicy {
  using T = Element;
  static constexpr int kRowStep = EvenTiles::kRowStep;
  static constexpr bool kColsTransposed = !kWeightsTransposed;
  static constexpr bool kRowsTransposed = false;
  static constexpr bool kRaggedDepth = false;

  TensorMap col_map;
  TensorMap row_map;
  TensorMap out_map;
  SegmentProduct problem;
  int cluster_cols;

  TW_DEVICE bool begin() const { return begin_product(problem.ptr, problem.out); }

  TW_DEVICE void schedule(WorkSender<Work>& sender) const {
    EvenTiles tiles(problem.ptr, ceil_div(static_cast<int>(problem.out.cols), cluster_cols));
    for (EvenTiles::Tile tile; (tile = tiles.find(sender.claim())).group >= 0;) {
      sender.send({.group = tile.group,
                   .first_row = tile.begin,
                   .rows = tile.rows,
                   .first_col = tile.col * cluster_cols,
                   .depth = static_cast<int>(problem.inputs.cols)});
    }
  }

  TW_DEVICE BoxCorner col_corner(const Work& work, int col, int depth) const {
    return kWeightsTransposed ? BoxCorner{depth, col, work.group} : BoxCorner{col, depth, work.group};
  }

  TW_DEVICE BoxCorner row_corner(const Work& work, int row, int depth) const {
    return ragged_corner(depth, work.first_row + row, work.rows - row);
  }

  TW_DEVICE void finish(const Work& work, const StreamSums& sums, int col, StreamOutput<T>& output) const {
    float bias[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (problem.bias.data && col + output.col_of(half) < problem.out.cols) {
        bias[half] = static_cast<float>(element<T>(problem.bias, work.group, col + output.col_of(half)));
      }
    }
    output.store(
        sums, work.rows, out_map, [&](float sum, int half) { return sum + bias[half]; },
        [&](int row) { return row_corner(work, row, col); });
  }
};

}  // namespace

void launch_stream_sm90(const SegmentProduct& problem, const Plan& plan, Gpu& gpu) {
  const StreamShape shape =
      StreamShape::make(plan, problem.out.rows, problem.out.cols,
                        claim_counter(most_even_tiles(problem, plan), plan.blocks / plan.cluster, gpu));
  with_constant<Math::kBFloat16, Math::kFloat16>(plan.math, [&]<Math kMath>() {
    with_constant<false, true>(problem.weights.first.is_transposed(), [&]<bool kTransposed>() {
      const ProductPolicy<ElementOf<kMath>, kTransposed> policy{
          TensorMap::of_stack(kTransposed ? problem.weights.transposed() : problem.weights, problem.ptr.groups, kBox),
          TensorMap::ragged(problem.inputs, kBox), TensorMap::ragged(problem.out, kBox), problem,
          plan.cluster * kStreamCols};
      launch_stream(policy, shape, plan, gpu);
    });
  });
}

}  // namespace tilewright::gemm
