// A weight gradient on the warp-specialised mainloop, whose copiers gather one operand. That operand is the narrow one,
// so the blocks of a cluster still share the other.
#include "gemm/loader/gathered_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <class Half>
struct GatheredPolicy : WsWgrad {
  using T = Half;
  static constexpr Copied kCopied = Copied::kCols;

  GatheredRows right;
  bool transposed;

  TW_DEVICE static bool copies() { return true; }

  // A warp takes half of a k-tile's rows. Each lane fetches one row's source, for several k-tiles at once.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int first_col, Fill&& fill) const {
    constexpr int kTilesAtOnce = 8;
    const int thread = threadIdx.x % kCopierThreads, unit = thread % 8, first_lane = thread % 32 / 8;
    const int col = first_col + 8 * unit, cols_left = static_cast<int>(right.values.cols) - col;
    const uint32_t row_bytes = right.values.row_stride;
    int sources[kTilesAtOnce];
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_of<kTmaTile>(work); ++k_tile) {
#pragma unroll
      for (int ahead = 0; ahead < kTilesAtOnce; ++ahead) {
        const int row = (k_tile + ahead) * kTmaTile + thread;
        if (k_tile % kTilesAtOnce == 0) {
          sources[ahead] = row < work.k ? right.indices[work.first_k + row] : IndexView::kNone;
        } else if (ahead > 0) {
          sources[ahead - 1] = sources[ahead];
        }
      }
      fill([&](const WsCursor& cursor) {
#pragma unroll
        for (int lane = 0; lane < 32; lane += 4) {
          const int source = __shfl_sync(~0u, sources[0], first_lane + lane);
          const char* const from = row_address(right.values.data + 2 * col, source, row_bytes);
          const uint32_t to = swizzled(thread / 32 * 32 + first_lane + lane, unit);
#pragma unroll
          for (int tma_tile = 0; tma_tile < 2; ++tma_tile)
            copy_async_if<16>(cursor.col_tma_tile(tma_tile) + to, from + 2 * tma_tile * kTmaTile,
                              source >= 0 && tma_tile * kTmaTile < cols_left);
        }
      });
    }
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    store(work, accumulator, col, output, transposed);
  }
};

}  // namespace

void launch_ws_sm90(const GatheredWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const TensorView &left = problem.left, &right = problem.right.values;
  WsWgrad wgrad(left, right, target, plan);
  if (problem.transposed) wgrad.target.out = problem.out.transposed();  // for its shape: the map does the storing
  const auto shape = WsShape::make(plan, left.cols, right.cols, split_k_counter(wgrad.target, plan, gpu));
  with_half_dtype(left.dtype, [&]<DType kDType>() {
    launch_ws(GatheredPolicy<TypeOf<kDType>>{wgrad, problem.right, problem.transposed}, shape, plan, gpu);
  });
}

}  // namespace tilewright::gemm
