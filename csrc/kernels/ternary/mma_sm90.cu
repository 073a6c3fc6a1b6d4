// Feeds the mat-vec of mat_vec_sm80.cuh by TMA: one thread loads a tile of the weights and one of x for each stage.
#include "arch/tma_sm90.cuh"
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

// Between the loads that first fill the pipeline. All at once, they would delay the other blocks' first stage.
constexpr int kPauseCycles = 400;

struct TmaLoader {
  static constexpr int kArrivals = 1;

  TW_DEVICE void prepare() const {
    cutlass::arch::fence_barrier_init();
    x.prefetch();
    weights.prefetch();
  }

  template <class ForEachStep>
  TW_DEVICE void run(int warp, ForEachStep for_each_step) const {
    if (warp > 0 || !cute::elect_one_sync()) return;
    int pauses = job.plan.stages - 1;
    for_each_step([&](char* stage, const Place& place, ArrivalBarrier& arrivals) {
      Barrier& full = reinterpret_cast<Barrier&>(arrivals);
      weights.load(stage + x_bytes, {place.step * line_words, place.row, 0}, full, /*once=*/true);
      x.load(stage, {0, job.first_token(), place.step * kMatVecWarps}, full);
      full.arrive_and_expect_tx(x_bytes + weight_bytes);
      if (pauses == 0) return;
      --pauses;
      for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < kPauseCycles;) continue;
    });
  }

  MatVecJob job;
  int line_words;
  int x_bytes;
  int weight_bytes;
  TensorMap weights;
  TensorMap x;  // a layer for each group
};

}  // namespace

void launch_mma_sm90(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  const Packed& packed = problem.packed;
  const MatVecJob job(problem, plan);
  const int line_words = line_bytes(packed.format) / 4, group_words = packed.format.group / 2;
  constexpr DType kWord = dtype_of_size(4);
  const TmaLoader loader{
      job,
      line_words,
      stage_x_bytes(packed.format, job.tokens),
      plan.tile_rows * line_bytes(packed.format),
      TensorMap::unswizzled({packed.data, kWord, packed.rows, ceil_div(job.row_bytes, 4), packed.row_stride, 4},
                            line_words, plan.tile_rows, 1),
      TensorMap::unswizzled({problem.x.data, kWord, problem.tokens(), group_words, problem.x.row_stride, 4,
                             packed.groups(), 4 * group_words},
                            group_words, job.tokens, kMatVecWarps)};
  with_format(packed.format, [&]<Format kFormat>() { launch_mat_vec<kFormat>(loader, gpu); });
}

}  // namespace tilewright::ternary
