// The mat-vec's multipliers, for few tokens and for many.
#pragma once

#include "kernels/ternary/digit_steps_sm80.cuh"
#include "kernels/ternary/mat_vec_block_sm80.cuh"
#include "kernels/ternary/mma_group_sm80.cuh"

namespace tilewright::ternary {

// On Hopper the helpers pass registers to the multipliers. Elsewhere every warp has the multipliers'.
struct RegisterBudget {
  int at_launch;
  int multiplier;
  int helper;
};

// Adds a row's partials in order.
TW_DEVICE float total_of(const float* partials, int row_tile) {
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kMatVecWarps; ++warp) total += partials[warp * row_tile];
  return total;
}

// For up to 8 tokens. Unpacking bounds the kernel, so the multipliers do nothing else. Steps has:
//   void begin<kFollows>(stage, release)    reads a stage, and meanwhile finishes the step that it follows
//   void finish()                           completes the last step
//   void drain(store)                       calls store(token, row, sum), and starts again from zero
// nvcc cannot make a Format part of a kernel's name.
template <DType kDType, int kGroup, int kBits, int kRowTile, bool kDigits>
struct FewTokenMultipliers {
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr float kUnit = kDigits ? 1 : LevelPairs<kDType, kBits>::kUnit;
  static constexpr int kTokenTile = kDigits ? kDigitTokens : kMmaTokens;
  static constexpr RegisterBudget kRegisters{64, 80, 32};  // two blocks leave room for one of a norm

  // Each iteration finishes one step and begins the next, so that no wait for a barrier or a load leaves the warp idle.
  template <int kPitch>
  TW_DEVICE void multiply(int warp) const {
    const MatVecPlan& plan = block.job.plan;
    using Steps = std::conditional_t<kDigits, DigitSteps<kDType, kFormat, kRowTile, kPitch>,
                                     ExactSteps<kDType, kFormat, kRowTile, kPitch>>;
    Steps steps(plan, block.share.shift, warp);
    PipelineState at;
    const bool skips = block.skips_last_step(warp);
    const auto release = [&] { block.release_stage(at); };

    // Asleep, where polling a barrier would take issue slots from the kernel in front.
    pdl_wait();
    steps.template begin<false>(block.wait_for_stage(at), release);
    for (int tile = 0; tile < plan.tiles; ++tile) {
      const bool last = tile + 1 == plan.tiles;
      // A second lap begins the next tile, after the stage that this warp skips.
#pragma unroll 1
      for (int lap = 0; lap <= (skips && !last); ++lap) {
        if (lap) block.skip_stage(at);
#pragma unroll 1
        for (int left = lap ? 1 : plan.steps - (skips ? 2 : last); left > 0; --left)
          steps.template begin<true>(block.wait_for_stage(at), release);
      }
      if (last) block.barriers.done.arrive(), steps.finish();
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
      const float bias = present ? problem.bias_of<kDType>(row) : 0;
      char* out = as_base_address(problem.out_at(job.first_token(), row, 2));
      block.barriers.partials_full.wait(tile % 2);
#pragma unroll 2
      for (int token = 0; token < (present ? job.plan.tokens : 0); ++token, out += 2 * problem.packed.rows) {
        const float total = total_of(block.partials() + token * partials_pitch(kRowTile) + thread, kRowTile);
        store_element<kDType>(out, math::multiply_add(total, 1 / kUnit, bias));
      }
      block.barriers.partials_empty.arrive();
    }
  }

  const MatVecBlock& block;
};

// For up to 16 tokens, with the same bits. A step of x then outweighs one of a small tile's weights. So tiles are tall,
// and a warp copies its own group of x and holds it in registers while it goes down the rows. There are too many sums
// for the finishers.
template <DType kDType, int kGroup, int kBits>
struct ManyTokenMultipliers {
  static constexpr RegisterBudget kRegisters{168, 168, 168};
  static constexpr int kTokenTile = kWideTokens;
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr int kTokenTiles = kWideTokens / kMmaTokens, kChunks = kMostWideRows / kWideChunkRows,
                       kEights = kWideChunkRows / 8;
  using ChunkSums = float[kTokenTiles][kEights][2];
  using X = uint32_t[kGroup / 64][kTokenTiles][kHalfwordCodes];

  template <int kPitch>
  TW_DEVICE void multiply(int warp) const {
    const MatVecPlan& plan = block.job.plan;
    using Mma = GroupMma<kDType, kFormat, kPitch>;
    const Mma mma(plan, block.share.shift, warp);
    const int steps = plan.steps - block.skips_last_step(warp);
    PipelineState at;
    pdl_wait();
    copy_x(warp, 0);
#pragma unroll 1
    for (int tile = 0; tile < plan.tiles; ++tile) {
      ChunkSums sums[kChunks] = {};
      const bool last = tile + 1 == plan.tiles;
#pragma unroll 1
      for (int step = 1; step <= steps; ++step) {
        X x;
        wait_for_copies<0>();
        __syncwarp();
#pragma unroll
        for (int index = 0; index < Mma::kParts * kTokenTiles; ++index)
          mma.load_x(x[index / kTokenTiles][index % kTokenTiles], block.after_stages(), index / kTokenTiles,
                     index % kTokenTiles);
        __syncwarp();
        if (step < steps || !last) copy_x(warp, step < steps ? step : 0);
        multiply_step(sums, mma, x, block.wait_for_stage(at));
        block.release_stage(at);
      }
      if (steps < plan.steps) block.skip_stage(at);
      if (last) block.barriers.done.arrive();
      store(sums, warp, block.share.begin + tile * plan.tile_rows);
    }
  }

  // Every token's part of the warp's group, and zeros past the end of the rows.
  TW_DEVICE void copy_x(int warp, int step) const {
    constexpr int kUnits = kGroup / 8, kDown = 32 / kUnits;
    const MatVecJob& job = block.job;
    const TensorView& x = job.problem.x;
    const int lane = threadIdx.x % 32, group = step * kMatVecWarps + warp;
    const char* const source = x.at(0, job.first_token() + lane / kUnits, 0) + (group * kUnits + lane % kUnits) * 16;
    const uint32_t target = block.after_stages() + warp * job.plan.group_x_bytes + lane * 16;
#pragma unroll
    for (int below = 0; below < kWideTokens; below += kDown) {
      if (lane / kUnits + below < job.plan.tokens)
        copy_async_if<16>(target + below * kUnits * 16, source + below * x.row_stride, group < job.groups);
    }
    commit_copies();
  }

  // Each part of a chunk is loaded while the one before it is multiplied.
  template <class Mma>
  TW_DEVICE void multiply_step(ChunkSums (&sums)[kChunks], const Mma& mma, const X& x, uint32_t stage) const {
    const int chunks = block.job.plan.row_tile / kWideChunkRows;
    uint32_t codes[kEights];
    mma.load_part(codes, stage, 0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk > 0 && chunk == chunks) break;
      ChunkSums group_sums = {};
      uint16_t scales[kEights];
      mma.load_scales(scales, stage, kEights * chunk);
#pragma unroll
      for (int part = 0; part < Mma::kParts; ++part) {
        uint32_t loaded[kEights];
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) loaded[eight] = codes[eight];
        const bool same_chunk = part + 1 < Mma::kParts;
        if (same_chunk || chunk + 1 < kChunks)
          mma.load_part(codes, stage, same_chunk, kEights * (same_chunk ? chunk : smaller(chunk + 1, chunks - 1)));
        Mma::multiply(group_sums, loaded, x[part]);
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) Mma::add_scaled(sums[chunk][tile], group_sums[tile], scales);
    }
  }

  // Eight tokens at a time, a warp for each. Code that runs once waits for its instructions, so little is unrolled.
  TW_DEVICE void store(const ChunkSums (&sums)[kChunks], int warp, int first) const {
    const MatVecJob& job = block.job;
    constexpr int kRowTile = kMostWideRows, kPitch = partials_pitch(kRowTile);
    const int lane = threadIdx.x % 32, rows = smaller(job.plan.tile_rows, block.share.end - first);
    float* const own = block.partials() + lane % 4 * 2 * kPitch + warp * kRowTile + lane / 4;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int token = tile * kMmaTokens + warp;
      sync_threads(1, 32 * kMatVecWarps);
#pragma unroll
      for (int index = 0; index < kRowTile / 4; ++index)
        own[index % 2 * kPitch + index / 2 * 8] = sums[index / 2 / kEights][tile][index / 2 % kEights][index % 2];
      sync_threads(1, 32 * kMatVecWarps);
      if (token >= job.plan.tokens) continue;
      char* const out = job.problem.out_at(job.first_token() + token, 0, 2);
#pragma unroll 1
      for (int index = lane; index < rows; index += 32) {
        const int row = job.row_of(block.share, first + index);
        const float bias = job.problem.template bias_of<kDType>(row),
                    total = total_of(block.partials() + warp * kPitch + index, kRowTile);
        store_element<kDType>(out + 2 * int64_t{row},
                              math::multiply_add(total, 1 / LevelPairs<kDType, kBits>::kUnit, bias));
      }
    }
  }

  const MatVecBlock& block;
};

}  // namespace tilewright::ternary
