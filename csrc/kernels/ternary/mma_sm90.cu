// Feeds the mat-vec of mat_vec_sm80.cuh by TMA: one thread loads a tile of the weights for each stage, and one of x.
#include "arch/tma_sm90.cuh"
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

template <int kGroup, int kBits>
struct TmaLoader {
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr int kArrivals = 1;

  TmaLoader(const Linear& problem, const MatVecPlan& plan) : job(problem, plan) {
    const Packed& packed = problem.packed;
    for (int row_class = 0; row_class < smaller(plan.classes, plan.blocks); ++row_class) {
      const int shift = job.classes[row_class].shift;
      weights[row_class] =
          TensorMap::unswizzled({packed.row(row_class) - shift, dtype_of_size(2), job.rows_of(row_class),
                                 (shift + job.row_bytes) / 2, round_up(plan.classes * packed.row_stride, 16), 2},
                                plan.pitch / 2, plan.tile_rows, 1);
    }
    if (plan.token_tile != kMmaTokens) return;
    x = TensorMap::unswizzled({problem.x.data, dtype_of_size(4), problem.tokens(), kGroup / 2, problem.x.row_stride, 4,
                               packed.groups(), 2 * kGroup},
                              kGroup / 2, plan.tokens, kMatVecWarps);
  }

  TW_DEVICE void prefetch(const RowShare& share) const {
    weights[share.row_class].prefetch();
    if (job.plan.token_tile == kMmaTokens) x.prefetch();
  }

  TW_DEVICE static void prepare() { cutlass::arch::fence_barrier_init(); }

  // The whole warp runs these loops, so that their values stay in the uniform registers that TMA reads.
  template <class ForEachStep>
  TW_DEVICE void load_weights(const RowShare& share, ForEachStep for_each_step) const {
    for_each_step([&](char* stage, const Place& place, ArrivalBarrier& arrivals) {
      if (!cute::elect_one_sync()) return;
      Barrier& full = reinterpret_cast<Barrier&>(arrivals);
      weights[share.row_class].load(stage + job.plan.stage_x_bytes,
                                    {place.step * (line_bytes(kFormat) / 2), place.row, 0}, full, /*once=*/true);
      full.arrive_and_expect_tx(job.plan.tile_rows * job.plan.pitch);
    });
  }

  template <class ForEachStep>
  TW_DEVICE void load_x(ForEachStep for_each_step) const {
    const int first_token = job.first_token();
    for_each_step([&](char* stage, int first_group, ArrivalBarrier& arrivals) {
      if (!cute::elect_one_sync()) return;
      Barrier& full = reinterpret_cast<Barrier&>(arrivals);
      x.load(stage, {0, first_token, first_group}, full);
      full.arrive_and_expect_tx(job.plan.stage_x_bytes);
    });
  }

  MatVecJob job;
  TensorMap x;  // a layer for each group
  TensorMap weights[kMaxRowClasses];
};

}  // namespace

void launch_mma_sm90(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  with_format(problem.packed.format,
              [&]<Format kFormat>() { launch_mat_vec(TmaLoader<kFormat.group, kFormat.bits>(problem, plan), gpu); });
}

}  // namespace tilewright::ternary
