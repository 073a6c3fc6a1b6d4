// The mat-vec on tensor cores. A block takes its share of the rows in tiles, and a tile in steps of eight groups.
//
//   loaders (two warps)         pass the steps through a pipeline in shared memory: one the weights, and one x
//   multipliers (eight warps)   warp w sums groups w, w + 8, ... of every row
//   finishers (two warps)       send the first steps to L2 while the kernel in front still runs; then add each tile's
//                               eight partials in order, so that a row's bits depend on nothing but its length
//
// Frozen weights fill the pipeline while the kernel in front still runs. A Loader has:
//   job, int arrivals()                         the MatVecJob, and the arrivals that fill a stage
//   void prepare(share)                         follows the barriers' initialisation
//   void load_weights(share, for_each_step)     for a loader warp each: passes fill(stage, place, barrier), which pads
//   void load_x(for_each_step)                  the rows with zeros, to for_each_step
// Multipliers, which are made from a MatVecBlock, have:
//   kRegisters                                  see RegisterBudget
//   void multiply(warp), void finish(thread)
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "arch/mbarrier_sm80.cuh"
#include "arch/pdl.cuh"
#include "kernels/ternary/launchers.cuh"
#include "tile/pipeline_state.cuh"

namespace tilewright::ternary {

inline constexpr int kLoaderWarps = 2, kFinisherWarps = 2;
inline constexpr int kMatVecThreads = 32 * (kMatVecWarps + kLoaderWarps + kFinisherWarps);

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
  ArrivalBarrier empty[kMaxStages];
  ArrivalBarrier partials_full;
  ArrivalBarrier partials_empty;
};

// On Hopper the helpers pass registers to the multipliers. Elsewhere every warp has the multipliers'.
struct RegisterBudget {
  int at_launch;
  int multiplier;
  int helper;
};

TW_DEVICE void prefetch_span(const char* start, int bytes, int mode) {
#if __CUDA_ARCH__ >= 900
  if (mode == 1) {
    if (bytes >= 16)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(reinterpret_cast<uintptr_t>(start) & ~15ull),
                   "r"(bytes & ~15));
    return;
  }
#endif
  for (int byte = 0; byte < bytes; byte += mode ? 64 : 128) prefetch_to_l2(start + byte);
}

// A warp copies a step of x for kGroups groups, and zeros past the end of its rows.
template <Format kFormat, int kGroups>
TW_DEVICE void copy_x(const MatVecJob& job, uint32_t target, int first_group) {
  constexpr int kUnits = kFormat.group / 8, kAtOnce = 32 / kUnits;
  const int lane = threadIdx.x % 32, tokens = job.plan.tokens;
  const int group = kGroups > 1 ? lane / kUnits : 0, first_token = kGroups > 1 ? 0 : lane / kUnits;
  const TensorView& x = job.problem.x;
  const char* source =
      x.at(0, job.first_token() + first_token, 0) + ((first_group + group) * kUnits + lane % kUnits) * 16;
  target += ((group * tokens + first_token) * kUnits + lane % kUnits) * 16;
  constexpr int kDown = kGroups > 1 ? 1 : kAtOnce;
#pragma unroll 1
  for (int token = first_token; token < tokens;
       token += kDown, source += kDown * x.row_stride, target += kDown * kUnits * 16) {
#pragma unroll
    for (int later = 0; later < kGroups; later += kAtOnce) {
      copy_async_if<16>(target + later * tokens * kUnits * 16, source + later * kUnits * 16,
                        first_group + group + later < job.groups);
    }
  }
}

// What a block's warps have in common.
struct MatVecBlock {
  template <class Fill>
  TW_DEVICE void load(bool weights, Fill fill) const {
    PipelineState at;
    Place place{share.begin, 0};
    if (!weights || !job.problem.frozen) pdl_wait();
    int pauses = job.plan.pause ? job.plan.stages - 1 : 0;
#pragma unroll 1
    for (int left = job.plan.tiles * job.plan.steps; left > 0; --left, at.advance(job.plan.stages)) {
      barriers.empty[at.stage].wait(at.phase ^ 1);
      fill(shared + at.stage * job.plan.stage_bytes, place, barriers.full[at.stage]);
      if (weights && left <= job.plan.overlap_steps) pdl_launch_dependents();
      if (++place.step == job.plan.steps) place = {place.row + job.plan.tile_rows, 0};
      if (pauses == 0) continue;
      --pauses;
      for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < job.plan.pause;) continue;
    }
  }

  TW_DEVICE void prefetch_first_rows(int thread) const {
    const int tile_rows = job.plan.tile_rows;
    for (int left = job.plan.prefetch_bytes, first = share.begin; left > 0 && first < share.end;
         left -= job.row_bytes, first += tile_rows) {
      for (int row = first + thread; row < smaller(first + tile_rows, share.end); row += 32 * kFinisherWarps)
        prefetch_span(job.problem.packed.row(job.row_of(share, row)), smaller(left, job.row_bytes),
                      job.plan.prefetch_mode);
    }
  }

  // The start of what this block's namesake in the next layer will read. Memory then has work while small kernels run.
  TW_DEVICE void prefetch_following() const {
    const TensorView& following = job.problem.following;
    const int bytes = job.plan.following_bytes / 32;
    if (bytes == 0 || blockIdx.y + 1 < gridDim.y) return;
    const int64_t row = static_cast<uint32_t>(following.rows) / gridDim.x * blockIdx.x +
                        smaller(blockIdx.x, static_cast<uint32_t>(following.rows) % gridDim.x);
    const int64_t offset = row * following.row_stride + threadIdx.x % 32 * bytes;
    prefetch_span(following.data + offset, at_most(following.rows * following.row_stride - offset, bytes),
                  job.plan.prefetch_mode);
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

  // What follows the stages.
  TW_DEVICE uint32_t own_bytes() const { return shared_address(shared) + job.plan.stages * job.plan.stage_bytes; }
  TW_DEVICE float* partials() const { return reinterpret_cast<float*>(shared + job.plan.partials_offset); }

  const MatVecJob& job;
  RowShare share;
  char* shared;
  MatVecBarriers& barriers;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TW_REGISTERS_AT_LAUNCH at_launch
#define TW_SET_REGISTERS(how, count) asm volatile("setmaxnreg." how ".sync.aligned.u32 %0;" ::"n"(count))
#else
#define TW_REGISTERS_AT_LAUNCH multiplier
#define TW_SET_REGISTERS(how, count)
#endif

template <class Multipliers, class Loader>
__global__ void __maxnreg__(Multipliers::kRegisters.TW_REGISTERS_AT_LAUNCH)
    mat_vec_kernel(const __grid_constant__ Loader loader) {
  alignas(256) extern __shared__ char shared[];
  __shared__ MatVecBarriers barriers;
  const MatVecBlock block{loader.job, loader.job.share(), shared, barriers};
  const int warp = warp_index();
  if (threadIdx.x < kMaxStages) {
    barriers.full[threadIdx.x].initialise(loader.arrivals());
    barriers.empty[threadIdx.x].initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.partials_full.initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.partials_empty.initialise(32 * kFinisherWarps);
    loader.prepare(block.share);
  }
  __syncthreads();

  constexpr RegisterBudget kRegisters = Multipliers::kRegisters;
  if (warp < kMatVecWarps) {
    if constexpr (kRegisters.multiplier > kRegisters.at_launch) TW_SET_REGISTERS("inc", kRegisters.multiplier);
    return Multipliers{block}.multiply(warp);
  }
  if constexpr (kRegisters.helper < kRegisters.at_launch) TW_SET_REGISTERS("dec", kRegisters.helper);
  if (warp == kMatVecWarps) {
    loader.load_weights(block.share, [&](auto fill) { block.load(true, fill); });
    __syncwarp();
    block.prefetch_following();
  } else if (warp == kMatVecWarps + 1) {
    if (!block.job.plan.is_wide()) loader.load_x([&](auto fill) { block.load(false, fill); });
  } else {
    const int thread = threadIdx.x - 32 * (kMatVecWarps + kLoaderWarps);
    block.prefetch_first_rows(thread);
    Multipliers{block}.finish(thread);
  }
}

#undef TW_REGISTERS_AT_LAUNCH
#undef TW_SET_REGISTERS

// Loads x for a Loader, with 32 arrivals.
template <Format kFormat, class ForEachStep>
TW_DEVICE void copy_x_steps(const MatVecJob& job, ForEachStep for_each_step) {
  for_each_step([&](char* stage, const Place& place, ArrivalBarrier& full) {
    copy_x<kFormat, kMatVecWarps>(job, shared_address(stage), place.step * kMatVecWarps);
    full.arrive_after_copies();
  });
  commit_copies();
  wait_for_copies<0>();  // a thread must outlive its copies
}

}  // namespace tilewright::ternary
