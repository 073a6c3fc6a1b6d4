// A weight gradient on the warp-specialised mainloop, whose copiers gather one operand. That operand is the narrow one,
// so the blocks of a cluster still share the other.
#include "arch/cp_async_sm80.cuh"
#include "kernels/moe/routed_sm90.cuh"

namespace tilewright::moe {
namespace {

template <class Element>
struct RoutedWgradPolicy : gemm::WsWgrad {
  using T = Element;
  static constexpr gemm::Copied kCopied = gemm::Copied::kCols;

  RoutedRows routed;
  bool transposed;

  TW_DEVICE static bool copies() { return true; }

  // A warp takes half of a k-tile's rows. Each lane fetches one row's token, for several k-tiles at once.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int first_col, Fill&& fill) const {
    constexpr int kTilesAtOnce = 8;
    const int thread = threadIdx.x % gemm::kCopierThreads, unit = thread % 8, first_lane = thread % 32 / 8;
    const int col = first_col + 8 * unit, cols_left = static_cast<int>(routed.values.cols) - col;
    const uint32_t row_bytes = 2 * routed.values.row_stride;
    int tokens[kTilesAtOnce];
#pragma unroll 1
    for (int k_tile = 0; k_tile < gemm::k_tiles_of<kTmaTile>(work); ++k_tile) {
#pragma unroll
      for (int ahead = 0; ahead < kTilesAtOnce; ++ahead) {
        const int row = (k_tile + ahead) * kTmaTile + thread;
        if (k_tile % kTilesAtOnce == 0) {
          tokens[ahead] = row < work.k ? routed.tokens[work.first_k + row] : Sources::kNone;
        } else if (ahead > 0) {
          tokens[ahead - 1] = tokens[ahead];
        }
      }
      fill([&](const WsCursor& cursor) {
#pragma unroll
        for (int lane = 0; lane < 32; lane += 4) {
          const int token = __shfl_sync(~0u, tokens[0], first_lane + lane);
          const char* const from = token_address(routed.values.data + 2 * col, token, row_bytes);
          const uint32_t to = swizzled(thread / 32 * 32 + first_lane + lane, unit);
#pragma unroll
          for (int tma_tile = 0; tma_tile < 2; ++tma_tile)
            copy_async_if<16>(cursor.col_tma_tile(tma_tile) + to, from + 2 * tma_tile * kTmaTile,
                              token >= 0 && tma_tile * kTmaTile < cols_left);
        }
      });
    }
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    const auto unchanged = [](float sum, int) { return sum; };
    if (transposed) {
      output.template store<true>(accumulator, work.rows, out_map, unchanged,
                                  [&](int row) { return TmaCorner{work.first_row + row, col, work.group}; });
    } else {
      output.store(accumulator, work.rows, out_map, unchanged,
                   [&](int row) { return TmaCorner{col, work.first_row + row, work.group}; });
    }
  }
};

}  // namespace

void launch_sm90(const RoutedWgrad& problem, Gpu& gpu) {
  const Matrix &sorted = problem.sorted, &values = problem.routed.values;
  const gemm::Plan plan = wgrad_plan(sorted, values.cols, problem.ptr.groups, gpu.info);
  gemm::WsWgrad wgrad(sorted, values, {problem.ptr, plan.partition, sorted.rows, problem.out, {}, nullptr}, plan);
  if (problem.transposed) wgrad.target.out = problem.out.transposed();  // for its shape: the map does the storing
  const auto shape = gemm::WsShape::make(plan, sorted.cols, values.cols, split_k_counter(wgrad.target, plan, gpu));
  with_constant<gemm::Math::kBFloat16, gemm::Math::kFloat16>(plan.math, [&]<gemm::Math kMath>() {
    using Policy = RoutedWgradPolicy<gemm::ElementOf<kMath>>;
    gemm::launch_ws(Policy{wgrad, problem.routed, problem.transposed}, shape, plan, gpu);
  });
}

}  // namespace tilewright::moe
