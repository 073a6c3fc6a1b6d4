// Segment products with large weights, on the stream mainloop.
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <class Element, bool kWeightsTransposed>
struct ProductPolicy : StreamProduct {
  using T = Element;
  static constexpr bool kColsTransposed = !kWeightsTransposed;

  TensorMap out_map;
  SegmentProduct problem;

  TW_DEVICE bool begin() const { return begin_product(problem.ptr, problem.out); }

  TW_DEVICE BoxCorner col_corner(const Work& work, int col, int depth) const {
    return kWeightsTransposed ? BoxCorner{depth, col, work.group} : BoxCorner{col, depth, work.group};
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
  const StreamShape shape = StreamShape::of_product(plan, problem.out.rows, problem.out.cols, problem.ptr.groups, gpu);
  with_constant<Math::kBFloat16, Math::kFloat16>(plan.math, [&]<Math kMath>() {
    with_constant<false, true>(problem.weights.first.is_transposed(), [&]<bool kTransposed>() {
      const ProductPolicy<ElementOf<kMath>, kTransposed> policy{
          {TensorMap::of_stack(kTransposed ? problem.weights.transposed() : problem.weights, problem.ptr.groups, kBox),
           TensorMap::ragged(problem.inputs, kBox),
           {problem.ptr, plan, problem.out.cols, problem.inputs.cols}},
          TensorMap::ragged(problem.out, kBox),
          problem};
      launch_stream(policy, shape, plan, gpu);
    });
  });
}

}  // namespace tilewright::gemm
