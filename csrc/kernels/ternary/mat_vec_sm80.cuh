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
    if (const char* text = std::getenv("K_TRACE")) {  // TRACE
      static int slot = 0;
      if (knob("RESET", 0)) {
        slot = 0;
        unsetenv("K_RESET");
      }  // TRACE
      trace = reinterpret_cast<uint64_t*>(std::atoll(text)) + slot++ % 1024 * 132 * 48;
    }  // TRACE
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

  uint64_t* trace = nullptr;  // TRACE
  TW_DEVICE void mark(int index, bool own) const {
    if (trace && own && index < 48) {
      uint64_t t;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
      if (index == 7) {
        uint32_t s;
        asm volatile("mov.u32 %0, %%smid;" : "=r"(s));
        t = s;
      }
      trace[blockIdx.x * 48 + index] = t;
    }
  }  // TRACE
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
  ArrivalBarrier early[kMaxStages];  // takes the place of `full` for frozen weights in the first lap, when x must wait
  ArrivalBarrier empty[kMaxStages];
  ArrivalBarrier partials_full;
  ArrivalBarrier partials_empty;
  ArrivalBarrier done;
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

// A warp copies every token's part of a group of x, and zeros past the end of the rows.
template <int kGroup>
TW_DEVICE void copy_group_of_x(const MatVecJob& job, uint32_t target, int group) {
  constexpr int kUnits = kGroup / 8, kDown = 32 / kUnits;
  const int lane = threadIdx.x % 32;
  const TensorView& x = job.problem.x;
  const char* const source = x.at(0, job.first_token() + lane / kUnits, 0) + (group * kUnits + lane % kUnits) * 16;
#pragma unroll
  for (int below = 0; below < kWideTokens; below += kDown) {
    if (lane / kUnits + below < job.plan.tokens)
      copy_async_if<16>(target + (below * kUnits + lane) * 16, source + below * x.row_stride, group < job.groups);
  }
}

// A warp copies a step of digits, and zeros past their end.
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

TW_DEVICE bool has_passed(ArrivalBarrier& barrier) {
  uint32_t passed;
  asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], 0; selp.u32 %0, 1, 0, done; }"
               : "=r"(passed)
               : "r"(shared_address(&barrier))
               : "memory");
  return passed;
}

// What a block's warps have in common.
struct MatVecBlock {
  // A lone warp takes some hundred cycles for these few steps, so the loop after the first lap does nothing else. In
  // the first, only a window of stages is in flight. More would gain no bandwidth, and the end of any kernel waits for
  // them.
  template <class Fill>
  TW_DEVICE void load_weights(Fill fill) const {
    const MatVecPlan& plan = job.plan;
    ArrivalBarrier* const first_lap = plan.forwards ? barriers.early : barriers.full;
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
      if (plan.pause) pause(plan.pause);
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

  TW_DEVICE void forward_first_lap() const {
#pragma unroll 1
    for (int stage = 0; stage < job.plan.stages; ++stage) {
      barriers.early[stage].wait(0);
      barriers.full[stage].arrive();
    }
  }

  TW_DEVICE static void pause(uint32_t cycles) {
    for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < cycles;) continue;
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
    if (job.plan.following_bytes == 0 || blockIdx.y + 1 < gridDim.y) return;
    const int last = job.plan.tiles * job.plan.steps - 1, lap = last / job.plan.stages;
    (lap == 0 && job.plan.forwards ? barriers.early : barriers.full)[last - lap * job.plan.stages].wait(lap % 2);
    const int64_t row = static_cast<uint32_t>(following.rows) / gridDim.x * blockIdx.x +
                        smaller(blockIdx.x, static_cast<uint32_t>(following.rows) % gridDim.x);
    const char* const start = following.data + row * following.row_stride;
    const int bytes = at_most((following.rows - row) * following.row_stride, job.plan.following_bytes);
#pragma unroll 1
    for (int byte = threadIdx.x % 32 * 256; byte < bytes && !has_passed(barriers.done); byte += 32 * 256) {
      prefetch_span(start + byte, smaller(bytes - byte, 256), job.plan.prefetch_mode);
      pause(job.plan.following_pause);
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
  loader.job.mark(0, threadIdx.x == 32);  // TRACE
  const MatVecBlock block{loader.job, loader.job.share(), shared, barriers};
  const int warp = warp_index();
  loader.job.mark(7, threadIdx.x == 32);  // TRACE
  // A warp's lanes would initialise their barriers one after another.
  static_assert(32 * kMaxStages == kMatVecThreads);
  if (threadIdx.x % 32 == 0) {
    if (warp == 0) loader.prefetch(block.share);
    barriers.full[warp].initialise(Loader::kArrivals + (Multipliers::kCopiesX      ? 0
                                                        : loader.job.plan.copies_x ? 32
                                                                                   : Loader::kArrivals));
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
    __syncwarp();
    block.job.mark(6, threadIdx.x % 32 == 0);  // TRACE
    block.prefetch_following();
  } else if (warp == kMatVecWarps + 1) {
    if constexpr (!Multipliers::kCopiesX) loader.load_x([&](auto fill) { block.load_x(fill); });
  } else {
    const int thread = threadIdx.x - 32 * (kMatVecWarps + kLoaderWarps);
    block.prefetch_first_rows(thread);
    block.job.mark(1, thread == 0);  // TRACE
    if (block.job.plan.forwards && thread < Loader::kArrivals) block.forward_first_lap();
    Multipliers{block}.finish(thread);
    block.job.mark(5, thread == 0);  // TRACE
  }
}

#undef TW_REGISTERS_AT_LAUNCH
#undef TW_SET_REGISTERS

}  // namespace tilewright::ternary
