// The mat-vec on tensor cores. A block takes its share of the rows in tiles, and a tile in steps of eight groups.
//
//   loaders (two warps)         pass the steps through a pipeline in shared memory: one the weights, and one x
//   multipliers (eight warps)   warp w sums groups w, w + 8, ... of every row
//   finishers (two warps)       send the first steps to L2 while the kernel in front still runs; then add each tile's
//                               eight partials in order, so that a row's bits depend on nothing but its length
//
// A Loader has:
//   job, kFormat, kArrivals                    the last are those of a loader warp for each stage
//   void prefetch(share), void prepare()       for one thread, and for each that has initialised barriers
//   void load_weights(share, for_each_step)    passes fill(stage, place, barrier) to for_each_step
//   void load_x(for_each_step)                 the same with fill(stage, first_group, barrier); both pad with zeros
#pragma once

#include "kernels/ternary/multipliers_sm80.cuh"

namespace tilewright::ternary {

inline constexpr int kMatVecThreads = 32 * (kMatVecWarps + kLoaderWarps + kFinisherWarps);

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TW_REGISTERS_AT_LAUNCH at_launch
#define TW_SET_REGISTERS(how, count) asm volatile("setmaxnreg." how ".sync.aligned.u32 %0;" ::"n"(count))
#else
#define TW_REGISTERS_AT_LAUNCH multiplier
#define TW_SET_REGISTERS(how, count) (void)0
#endif

template <class Multipliers, class Loader>
__global__ void __maxnreg__(Multipliers::kRegisters.TW_REGISTERS_AT_LAUNCH)
    mat_vec_kernel(const __grid_constant__ Loader loader) {
  alignas(256) extern __shared__ char shared[];
  __shared__ MatVecBarriers barriers;
  const MatVecBlock block{loader.job, loader.job.share(), shared, barriers};
  const int warp = warp_index();
  // A warp's lanes would initialise their barriers one after another, for 60 cycles each.
  static_assert(32 * kMaxStages == kMatVecThreads);
  if (threadIdx.x % 32 == 0) {
    constexpr int kTokens = Multipliers::kTokenTile;
    constexpr int kArrivalsOfX = kTokens == kDigitTokens ? 32 : kTokens == kWideTokens ? 0 : Loader::kArrivals;
    if (warp == 0) loader.prefetch(block.share);
    barriers.full[warp].initialise(Loader::kArrivals + kArrivalsOfX);
    barriers.early[warp].initialise(Loader::kArrivals);
    barriers.empty[warp].initialise(32 * kMatVecWarps);
    if (warp == 1) barriers.done.initialise(32 * kMatVecWarps);
    if (warp == 2) barriers.partials_full.initialise(32 * kMatVecWarps);
    if (warp == 3) barriers.partials_empty.initialise(32 * kFinisherWarps);
    loader.prepare();
  }
  __syncthreads();

  constexpr RegisterBudget kRegisters = Multipliers::kRegisters;
  if (warp < kMatVecWarps) {
    if constexpr (kRegisters.multiplier > kRegisters.at_launch) TW_SET_REGISTERS("inc", kRegisters.multiplier);
    constexpr int kLineBytes = line_bytes(Loader::kFormat);
    if (block.job.plan.pitch == kLineBytes) return Multipliers{block}.template multiply<kLineBytes>(warp);
    return Multipliers{block}.template multiply<kLineBytes + kShiftPadding>(warp);
  }
  if constexpr (kRegisters.helper < kRegisters.at_launch) TW_SET_REGISTERS("dec", kRegisters.helper);
  if (warp == kMatVecWarps) {
    loader.load_weights(block.share, [&](auto fill) { block.load_weights(fill); });
    block.prefetch_following();
  } else if constexpr (Multipliers::kTokenTile != kWideTokens) {
    if (const int thread = threadIdx.x - 32 * (kMatVecWarps + kLoaderWarps); warp >= kMatVecWarps + kLoaderWarps) {
      block.prefetch_first_rows(thread);
      if (block.job.loads_ahead_of_x() && thread < Loader::kArrivals) block.pass_on_early_arrivals();
      Multipliers{block}.finish(thread);
    } else if constexpr (Multipliers::kTokenTile == kDigitTokens) {
      copy_digits<Loader::kFormat.group>(block.job, [&](auto fill) { block.load_x(fill); });
    } else {
      loader.load_x([&](auto fill) { block.load_x(fill); });
    }
  }
}

#undef TW_REGISTERS_AT_LAUNCH
#undef TW_SET_REGISTERS

template <int kGroup, int kBits, template <int, int> class Loader>
void launch_mat_vec(const Loader<kGroup, kBits>& loader, Gpu& gpu) {
  const MatVecPlan& plan = loader.job.plan;
  LaunchShape shape = pdl_launch(plan.blocks, kMatVecThreads);
  shape.blocks.y = plan.passes;
  shape.shared_bytes = plan.shared_bytes;
  shape.most_shared_bytes = most_shared_bytes(gpu.info);
  const auto launch_with = [&]<class Multipliers>() {
    launch<mat_vec_kernel<Multipliers, Loader<kGroup, kBits>>>(gpu, shape, loader);
  };
  with_half_dtype(loader.job.problem.x.dtype, [&]<DType kDType>() {
    if (plan.token_tile == kDigitTokens) {
      with_element_of<kDigitRowTiles>(plan.row_tile, [&]<int kRows>() {
        launch_with.template operator()<FewTokenMultipliers<kDType, kGroup, kBits, kRows, true>>();
      });
    } else if (plan.token_tile == kMmaTokens) {
      with_element_of<kRowTiles>(plan.row_tile, [&]<int kRows>() {
        launch_with.template operator()<FewTokenMultipliers<kDType, kGroup, kBits, kRows, false>>();
      });
    } else {
      launch_with.template operator()<ManyTokenMultipliers<kDType, kGroup, kBits>>();
    }
  });
}

}  // namespace tilewright::ternary
