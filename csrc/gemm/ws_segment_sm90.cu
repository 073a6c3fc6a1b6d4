// Segment GEMMs with large weights, on the warp-specialised mainloop.
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <class Half, bool kWeightsTransposed>
struct SegmentPolicy : WsSegmentGemm {
  using T = Half;
  static constexpr bool kColsTransposed = !kWeightsTransposed;

  TensorMap out_map;
  SegmentGemm problem;

  TW_DEVICE bool begin() const { return begin_gemm(problem.ptr, problem.out); }

  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const {
    return kWeightsTransposed ? TmaCorner{k, col, work.group} : TmaCorner{col, k, work.group};
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    float bias[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (problem.bias.data && col + output.col_of(half) < problem.out.cols) {
        bias[half] = static_cast<float>(element<T>(problem.bias, work.group, col + output.col_of(half)));
      }
    }
    output.store(
        accumulator, work.rows, out_map, [&](float sum, int half) { return sum + bias[half]; },
        [&](int row) { return row_corner(work, row, col); });
  }
};

}  // namespace

void launch_ws_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu, uint32_t* cleared_counter) {
  WsShape shape =
      WsShape::of_gemm(plan, problem.out.rows, problem.out.cols, problem.ptr.groups(), gpu, cleared_counter);
  shape.waits_late = !problem.ptr.data && !shape.counter;
  with_constant<Math::kBFloat16, Math::kFloat16>(plan.math, [&]<Math kMath>() {
    with_constant<false, true>(problem.weights.is_transposed(), [&]<bool kTransposed>() {
      const SegmentPolicy<ElementOf<kMath>, kTransposed> policy{
          {problem.ptr, problem.inputs, kTransposed ? problem.weights.transposed() : problem.weights, problem.out.cols,
           plan},
          TensorMap::ragged(problem.out, kTmaTile),
          problem};
      launch_ws(policy, shape, plan, gpu);
    });
  });
}

}  // namespace tilewright::gemm
