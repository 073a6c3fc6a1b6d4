// The mat-vec's multipliers, for few tokens and for many, and the launch that picks them.
#pragma once

#include "kernels/ternary/digit_steps_sm80.cuh"
#include "kernels/ternary/mat_vec_sm80.cuh"
#include "kernels/ternary/mma_group_sm80.cuh"

namespace tilewright::ternary {

// Adds a row's partials in order.
TW_DEVICE float total_of(const float* partials, int row_tile) {
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kMatVecWarps; ++warp) total += partials[warp * row_tile];
  return total;
}

// For up to 8 tokens. Unpacking bounds the kernel, so the multipliers do nothing else. Steps has:
//   kDType, kRowTile, kUnit                 the last is what the sums count in
//   void begin(stage, meanwhile, release)   reads a stage, calling meanwhile() before it overwrites the last step's
//   void finish()                           completes that step
//   void drain(store)                       calls store(token, row, sum), and starts again from zero
template <class Steps>
struct FewTokenMultipliers {
  // Two blocks leave room for one of a norm.
  static constexpr RegisterBudget kRegisters{64, 80, 32};
  static constexpr int kRowTile = Steps::kRowTile;

  // Each iteration finishes one step and begins the next, so that no wait for a barrier or a load leaves the warp idle.
  TW_DEVICE void multiply(int warp) const {
    const MatVecPlan& plan = block.job.plan;
    Steps steps(plan, block.share.shift, warp, block.own_bytes());
    PipelineState at;
    const bool skips = block.skips_last_step(warp);
    const auto begin_step = [&](auto meanwhile) {
      steps.begin(block.wait_for_stage(at), meanwhile, [&] { block.release_stage(at); });
    };

    // Asleep, where polling a barrier would take issue slots from the kernel in front.
    pdl_wait();
    begin_step([] {});
    for (int tile = 0; tile < plan.tiles; ++tile) {
      const bool last = tile + 1 == plan.tiles;
      // A second lap begins the next tile, after the stage that this warp skips.
#pragma unroll 1
      for (int lap = 0; lap <= (skips && !last); ++lap) {
        if (lap) block.skip_stage(at);
#pragma unroll 1
        for (int left = lap ? 1 : plan.steps - (skips ? 2 : last); left > 0; --left)
          begin_step([&] { steps.finish(); });
      }
      if (last) steps.finish();
      block.barriers.partials_empty.wait(~tile % 2u);
      steps.drain([&](int token, int row, float sum) {
        if (token < plan.tokens) block.partials()[token * partials_pitch(kRowTile) + warp * kRowTile + row] = sum;
      });
      block.barriers.partials_full.arrive();
    }
  }

  // A thread for each row.
  TW_DEVICE void finish(int thread) const {
    static_assert(kRowTile <= 32 * kFinisherWarps);
    const MatVecJob& job = block.job;
    const Linear& problem = job.problem;
    pdl_wait();
    for (int tile = 0, index = block.share.begin + thread; tile < job.plan.tiles; ++tile, index += job.plan.tile_rows) {
      const bool present = thread < job.plan.tile_rows && index < block.share.end;
      const int row = job.row_of(block.share, index);
      const float bias = present ? problem.bias_of<Steps::kDType>(row) : 0;
      char* out = as_base_address(problem.out_at(job.first_token(), row, 2));
      block.barriers.partials_full.wait(tile % 2);
#pragma unroll 2
      for (int token = 0; token < (present ? job.plan.tokens : 0); ++token, out += 2 * problem.packed.rows) {
        const float total = total_of(block.partials() + token * partials_pitch(kRowTile) + thread, kRowTile);
        store_element<Steps::kDType>(out, math::multiply_add(total, 1 / Steps::kUnit, bias));
      }
      block.barriers.partials_empty.arrive();
    }
  }

  const MatVecBlock& block;
};

// For 16 or 32 tokens, with the same bits. A step of x then outweighs one of a small tile's weights. So tiles are tall,
// and a warp copies its own group of x and holds it in registers while it goes down the rows. There are too many sums
// for the finishers.
template <DType kDType, int kGroup, int kBits, int kTokenTile>
struct ManyTokenMultipliers {
  static constexpr RegisterBudget kRegisters =
      kTokenTile > 16 ? RegisterBudget{168, 232, 40} : RegisterBudget{168, 168, 168};
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr int kTokenTiles = kTokenTile / kMmaTokens, kStrips = most_wide_rows(kTokenTile) / kMmaRows;
  using Mma = GroupMma<kDType, kFormat>;
  using StripSums = typename Mma::template Accumulator<2>[kTokenTiles];
  using X = typename Mma::XPart[Mma::kParts][kTokenTiles];

  TW_DEVICE void multiply(int warp) const {
    const MatVecPlan& plan = block.job.plan;
    const Mma mma(plan, block.share.shift, warp);
    const int steps = plan.steps - block.skips_last_step(warp);
    const auto copy_step = [&](int step) {
      copy_x<kFormat, 1>(block.job, block.own_bytes() + warp * plan.tokens * kGroup * 2, step * kMatVecWarps + warp);
      commit_copies();
    };
    PipelineState at;
    pdl_wait();
    copy_step(0);
#pragma unroll 1
    for (int tile = 0; tile < plan.tiles; ++tile) {
      StripSums sums[kStrips] = {};
      const bool last = tile + 1 == plan.tiles;
#pragma unroll 1
      for (int step = 1; step <= steps; ++step) {
        X x;
        wait_for_copies<0>();
        __syncwarp();
#pragma unroll
        for (int index = 0; index < Mma::kParts * kTokenTiles; ++index)
          mma.load_x(x[index / kTokenTiles][index % kTokenTiles], block.own_bytes(), index / kTokenTiles,
                     index % kTokenTiles);
        __syncwarp();
        if (step < steps || !last) copy_step(step < steps ? step : 0);
        multiply_step(sums, mma, x, block.wait_for_stage(at));
        block.release_stage(at);
      }
      if (steps < plan.steps) block.skip_stage(at);
      store(sums, warp, block.share.begin + tile * plan.tile_rows);
    }
  }

  TW_DEVICE void finish(int) const {}

  // Each strip of 16 rows is loaded while the one before it is multiplied.
  TW_DEVICE void multiply_step(StripSums (&sums)[kStrips], const Mma& mma, const X& x, uint32_t stage) const {
    const int strips = block.job.plan.row_tile / kMmaRows;
    uint32_t codes[2];
    mma.load_part(codes, stage, 0);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip > 0 && strip == strips) break;
      StripSums group_sums = {};
      uint16_t scales[2];
      mma.load_scales(scales, stage, 2 * strip);
#pragma unroll
      for (int part = 0; part < Mma::kParts; ++part) {
        const uint32_t loaded[] = {codes[0], codes[1]};
        const bool same_strip = part + 1 < Mma::kParts;
        if (same_strip || strip + 1 < kStrips)
          mma.load_part(codes, stage, same_strip, 2 * (same_strip ? strip : smaller(strip + 1, strips - 1)));
        Mma::multiply(group_sums, loaded, x[part]);
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) Mma::add_scaled(sums[strip][tile], group_sums[tile], scales);
    }
  }

  // Eight tokens at a time, a warp for each.
  TW_DEVICE void store(const StripSums (&sums)[kStrips], int warp, int first) const {
    const MatVecJob& job = block.job;
    const int lane = threadIdx.x % 32, row_tile = job.plan.row_tile, pitch = partials_pitch(row_tile);
    const int rows = smaller(job.plan.tile_rows, block.share.end - first);
    float* const own = block.partials() + lane % 4 * 2 * pitch + warp * row_tile + lane / 4;
    const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(32 * kMatVecWarps) : "memory"); };
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile * kMmaTokens >= job.plan.tokens) break;
      meet();
#pragma unroll
      for (int index = 0; index < 4 * kStrips; ++index) {
        if (index / 4 * kMmaRows < row_tile)
          own[index % 2 * pitch + index / 2 * 8] = sums[index / 4][tile][index / 2 % 2][index % 2];
      }
      meet();
      const int token = tile * kMmaTokens + warp;
#pragma unroll
      for (int index = lane; index < lane + round_up(kStrips * kMmaRows, 32); index += 32) {
        if (index >= rows || token >= job.plan.tokens) continue;
        const int row = job.row_of(block.share, first + index);
        const float total = total_of(block.partials() + warp * pitch + index, row_tile);
        store_element<kDType>(
            job.problem.out_at(job.first_token() + token, row, 2),
            math::multiply_add(total, 1 / Mma::Levels::kUnit, job.problem.template bias_of<kDType>(row)));
      }
    }
  }

  const MatVecBlock& block;
};

// 32 tokens need more registers than a GPU before Hopper can give a warp.
template <int kMostTokens, int kGroup, int kBits, template <int, int> class Loader>
void launch_mat_vec(const Loader<kGroup, kBits>& loader, Gpu& gpu) {
  const MatVecPlan& plan = loader.job.plan;
  LaunchShape shape = pdl_launch(plan.blocks, kMatVecThreads);
  shape.blocks.y = plan.passes;
  shape.shared_bytes = plan.shared_bytes;
  shape.most_shared_bytes = smaller(226 << 10, gpu.info.shared_bytes - 2048);
  const auto launch_with = [&]<class Multipliers>() {
    launch<mat_vec_kernel<Multipliers, Loader<kGroup, kBits>>>(gpu, shape, loader);
  };
  with_half_dtype(loader.job.problem.x.dtype, [&]<DType kDType>() {
    if (plan.token_tile == kDigitTokens) {
      with_element_of<kDigitRowTiles>(plan.row_tile, [&]<int kRows>() {
        launch_with.template operator()<FewTokenMultipliers<DigitSteps<kDType, kGroup, kBits, kRows>>>();
      });
    } else if (plan.token_tile == kMmaTokens) {
      with_element_of<kRowTiles>(plan.row_tile, [&]<int kRows>() {
        launch_with.template operator()<FewTokenMultipliers<ExactSteps<kDType, kGroup, kBits, kRows>>>();
      });
    } else {
      with_constant<16, kMostTokens>(plan.token_tile, [&]<int kTokens>() {
        launch_with.template operator()<ManyTokenMultipliers<kDType, kGroup, kBits, kTokens>>();
      });
    }
  });
}

}  // namespace tilewright::ternary
