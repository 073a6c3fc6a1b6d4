// What the warps of a mat-vec's block share: its rows, its pipeline, and the loops that feed it.
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "arch/mbarrier_sm80.cuh"
#include "arch/pdl.cuh"
#include "kernels/ternary/launchers.cuh"
#include "tile/pipeline_state.cuh"

namespace tilewright::ternary {

inline constexpr int kLoaderWarps = 2, kFinisherWarps = 2;

// A block's rows, counted within their class.
struct RowShare {
  int row_class;
  int begin;
  int end;
  int shift;  // of each row from a multiple of 16 bytes
};

struct MatVecJob {
  MatVecJob(const Linear& problem, const MatVecPlan& plan)
      : problem(problem), plan(plan), row_bytes(problem.packed.row_bytes()), groups(problem.packed.groups()) {
    for (int row_class = 0; row_class < smaller(plan.classes, plan.blocks); ++row_class) {
      const int blocks = ceil_div(plan.blocks - row_class, plan.classes), rows = rows_of(row_class);
      classes[row_class] = {rows / blocks, rows % blocks,
                            static_cast<int>(reinterpret_cast<uintptr_t>(problem.packed.row(row_class)) % 16)};
    }
  }

  int rows_of(int row_class) const { return ceil_div(problem.packed.rows - row_class, plan.classes); }

  TW_DEVICE RowShare share() const {
    const int row_class = blockIdx.x & (plan.classes - 1), block = blockIdx.x >> (__ffs(plan.classes) - 1);
    const auto [rows, longer, shift] = classes[row_class];
    const int begin = block * rows + smaller(block, longer);
    return {row_class, begin, begin + rows + (block < longer), shift};
  }
  TW_DEVICE int row_of(const RowShare& share, int index) const { return index * plan.classes + share.row_class; }
  // The last pass may repeat some tokens of the one before, and stores the same bits for them.
  TW_DEVICE int first_token() const { return at_most(problem.tokens() - plan.tokens, blockIdx.y * plan.tokens); }
  // Whether the first lap's weights arrive long before the x that shares their stages.
  TW_DEVICE bool loads_ahead_of_x() const { return problem.frozen && !plan.is_wide(); }

  struct RowClass {
    int block_rows;
    int longer_blocks;  // which have one row more
    int shift;
  };

  Linear problem;
  MatVecPlan plan;
  int row_bytes;
  int groups;
  RowClass classes[kMaxRowClasses] = {};
};

// A step of the tile that starts at `row` of its class.
struct Place {
  int row;
  int step;
};

// Every thread arrives for itself, since racecheck cannot follow one that arrives for its warp.
struct MatVecBarriers {
  ArrivalBarrier full[kMaxStages];
  ArrivalBarrier early[kMaxStages];  // in the place of `full`, for weights that load ahead of x
  ArrivalBarrier empty[kMaxStages];
  ArrivalBarrier partials_full;
  ArrivalBarrier partials_empty;
  ArrivalBarrier done;  // the multipliers have read their last stage
};

struct MatVecBlock {
  // A lone warp takes some hundred cycles for a step of these loops, so those after the first lap do no more than they
  // must.
  template <class Fill>
  TW_DEVICE void load_weights(Fill fill) const {
    const MatVecPlan& plan = job.plan;
    ArrivalBarrier* const first_lap = job.loads_ahead_of_x() ? barriers.early : barriers.full;
    Place place{share.begin, 0};
    int left = plan.tiles * plan.steps;
    const auto load = [&](int stage, ArrivalBarrier& full) {
      fill(shared + stage * plan.stage_bytes, place, full);
      if (left-- <= plan.overlap_steps) pdl_launch_dependents();
      if (++place.step == plan.steps) place = {place.row + plan.tile_rows, 0};
    };
    if (!job.problem.frozen) pdl_wait();
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage) {
      if (stage >= plan.window) first_lap[stage - plan.window].wait(0);
      load(stage, first_lap[stage]);
      if (plan.pause_cycles) pause(plan.pause_cycles);
    }
#pragma unroll 1
    for (PipelineState at; left > 0; at.advance(plan.stages)) {
      barriers.empty[at.stage].wait(at.phase);
      load(at.stage, barriers.full[at.stage]);
    }
  }

  template <class Fill>
  TW_DEVICE void load_x(Fill fill) const {
    const MatVecPlan& plan = job.plan;
    int step = 0;
    const auto load = [&](int stage) {
      fill(shared + stage * plan.stage_bytes, step * kMatVecWarps, barriers.full[stage]);
      if (++step == plan.steps) step = 0;
    };
    pdl_wait();
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage) load(stage);
    PipelineState at;
#pragma unroll 1
    for (int left = plan.tiles * plan.steps - plan.stages; left > 0; --left, at.advance(plan.stages)) {
      barriers.empty[at.stage].wait(at.phase);
      load(at.stage);
    }
  }

  // In the place of one of the weights' arrivals.
  TW_DEVICE void pass_on_early_arrivals() const {
#pragma unroll 1
    for (int stage = 0; stage < job.plan.stages; ++stage) {
      barriers.early[stage].wait(0);
      barriers.full[stage].arrive();
    }
  }

  TW_DEVICE void prefetch_first_rows(int thread) const {
    const int tile_rows = job.plan.tile_rows;
    for (int left = job.plan.prefetch_bytes, first = share.begin; left > 0 && first < share.end;
         left -= job.row_bytes, first += tile_rows) {
      if (thread >= tile_rows || first + thread >= share.end) return;
      const char* const row = job.problem.packed.row(job.row_of(share, first + thread));
      for (int byte = 0; byte < smaller(left, job.row_bytes); byte += 128) prefetch_to_l2(row + byte);
    }
  }

  // From the arrival of its last weights to its end, a block sends L2 those that the next layer's block of its index
  // will read first, at about the pace of memory.
  TW_DEVICE void prefetch_following() const {
    constexpr int kLaneBytes = 256, kPauseCycles = 400;
    const TensorView& following = job.problem.following;
    if (job.plan.following_bytes == 0 || blockIdx.y + 1 < gridDim.y) return;
    const int last = job.plan.tiles * job.plan.steps - 1, lap = last / job.plan.stages;
    (lap == 0 && job.loads_ahead_of_x() ? barriers.early : barriers.full)[last - lap * job.plan.stages].wait(lap % 2);
    const uint32_t rows = following.rows, row = rows / gridDim.x * blockIdx.x + smaller(blockIdx.x, rows % gridDim.x);
    const char* const start = following.data + row * following.row_stride;
    const int bytes = at_most((following.rows - row) * following.row_stride, job.plan.following_bytes);
#pragma unroll 1
    for (int byte = threadIdx.x % 32 * kLaneBytes; byte < bytes && !barriers.done.has_passed(0);
         byte += 32 * kLaneBytes) {
      prefetch_to_l2(start + byte);
      if (byte + 128 < bytes) prefetch_to_l2(start + byte + 128);
      pause(kPauseCycles);
    }
  }

  // A warp has no group in the last step of a tile if the rows end before it.
  TW_DEVICE bool skips_last_step(int warp) const {
    return job.plan.steps > 1 && (job.plan.steps - 1) * kMatVecWarps + warp >= job.groups;
  }

  TW_DEVICE uint32_t wait_for_stage(const PipelineState& at) const {
    barriers.full[at.stage].wait(at.phase);
    return shared_address(shared) + at.stage * job.plan.stage_bytes;
  }

  TW_DEVICE void release_stage(PipelineState& at) const {
    barriers.empty[at.stage].arrive();
    at.advance(job.plan.stages);
  }

  TW_DEVICE void skip_stage(PipelineState& at) const {
    wait_for_stage(at);
    release_stage(at);
  }

  TW_DEVICE uint32_t after_stages() const { return shared_address(shared) + job.plan.stages * job.plan.stage_bytes; }
  TW_DEVICE float* partials() const { return reinterpret_cast<float*>(shared + job.plan.partials_offset); }

  TW_DEVICE static void pause(uint32_t cycles) {
    for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < cycles;) continue;
  }

  const MatVecJob& job;
  RowShare share;
  char* shared;
  MatVecBarriers& barriers;
};

// A Loader's load_x for digits, with an arrival for each lane. TMA's loads would queue behind those of the weights.
template <int kGroup, class ForEachStep>
TW_DEVICE void copy_digits(const MatVecJob& job, ForEachStep for_each_step) {
  constexpr int kSlotBytes = Digits::slot_bytes(kGroup), kStepBytes = kMatVecWarps * kSlotBytes;
  const int first = threadIdx.x % 32 * 16;
  for_each_step([&](char* stage, int first_group, ArrivalBarrier& full) {
    const char* const source = job.problem.digits + first_group * kSlotBytes + first;
    const int bytes = (job.groups - first_group) * kSlotBytes - first;
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += 32 * 16) {
      if (byte + 32 * 16 <= kStepBytes || byte + first < kStepBytes)
        copy_async_if<16>(shared_address(stage) + first + byte, source + byte, byte < bytes);
    }
    full.arrive_after_copies();
  });
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

}  // namespace tilewright::ternary
