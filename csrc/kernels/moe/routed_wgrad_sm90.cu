// A weight gradient that gathers one operand as it loads. That operand is the mainloop's narrow one, so the blocks of a
// cluster still share the other.
#include "arch/cp_async_sm80.cuh"
#include "kernels/moe/routed_sm90.cuh"

namespace tilewright::moe {
namespace {

template <class Element>
struct RoutedOuterPolicy : gemm::StreamOuter {
  using T = Element;
  static constexpr gemm::Copied kCopied = gemm::Copied::kCols;

  RoutedRows routed;
  bool transposed;

  TW_DEVICE static bool copies() { return true; }

  // A warp takes half of a chunk's rows. Each lane fetches one row's token, for several chunks at once.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int first_col, Fill&& fill) const {
    constexpr int kChunksAtOnce = 8;
    const int thread = threadIdx.x % gemm::kCopierThreads, unit = thread % 8, first_lane = thread % 32 / 8;
    const int col = first_col + 8 * unit, cols_left = static_cast<int>(routed.values.cols) - col;
    const uint32_t row_bytes = 2 * routed.values.row_stride;
    int tokens[kChunksAtOnce];
#pragma unroll 1
    for (int chunk = 0; chunk < gemm::chunks_of<kBox>(work); ++chunk) {
#pragma unroll
      for (int ahead = 0; ahead < kChunksAtOnce; ++ahead) {
        const int row = (chunk + ahead) * kBox + thread;
        if (chunk % kChunksAtOnce == 0) {
          tokens[ahead] = row < work.depth ? routed.tokens[work.first_depth + row] : Sources::kNone;
        } else if (ahead > 0) {
          tokens[ahead - 1] = tokens[ahead];
        }
      }
      fill([&](const StreamRing& ring) {
#pragma unroll
        for (int lane = 0; lane < 32; lane += 4) {
          const int token = __shfl_sync(~0u, tokens[0], first_lane + lane);
          const char* const from = token_address(routed.values.data + 2 * col, token, row_bytes);
          const uint32_t to = swizzled(thread / 32 * 32 + first_lane + lane, unit);
#pragma unroll
          for (int box = 0; box < 2; ++box)
            copy_async_if<16>(ring.col_box(box) + to, from + 2 * box * kBox, token >= 0 && box * kBox < cols_left);
        }
      });
    }
  }

  TW_DEVICE void finish(const Work& work, const StreamSums& sums, int col, StreamOutput<T>& output) const {
    const auto unchanged = [](float sum, int) { return sum; };
    if (transposed) {
      output.template store<true>(sums, work.rows, out_map, unchanged,
                                  [&](int row) { return BoxCorner{work.first_row + row, col, work.group}; });
    } else {
      output.store(sums, work.rows, out_map, unchanged,
                   [&](int row) { return BoxCorner{col, work.first_row + row, work.group}; });
    }
  }
};

}  // namespace

void launch_sm90(const RoutedOuter& problem, Gpu& gpu) {
  const Matrix &sorted = problem.sorted, &values = problem.routed.values;
  const gemm::Plan plan = outer_plan(sorted, values.cols, problem.ptr.groups, gpu.info);
  gemm::StreamOuter outer(sorted, values, {problem.ptr, plan.partition, sorted.rows, problem.out, {}, nullptr}, plan);
  if (problem.transposed) outer.target.out = problem.out.transposed();  // for its shape: the map does the storing
  const auto shape = gemm::StreamShape::make(plan, sorted.cols, values.cols, sum_counter(outer.target, plan, gpu));
  with_constant<gemm::Math::kBFloat16, gemm::Math::kFloat16>(plan.math, [&]<gemm::Math kMath>() {
    using Policy = RoutedOuterPolicy<gemm::ElementOf<kMath>>;
    gemm::launch_stream(Policy{outer, problem.routed, problem.transposed}, shape, plan, gpu);
  });
}

}  // namespace tilewright::moe
