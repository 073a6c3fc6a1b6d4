// The mat-vec on tensor cores. A block takes its share of the rows in tiles, and a tile in steps of eight groups.
//
//   loaders (up to two warps)   pass the steps through a pipeline in shared memory
//   multipliers (eight warps)   warp w sums groups w, w + 8, ... of every row
//   finishers (two warps)       send the first steps to L2 while the kernel in front still runs; then add each tile's
//                               eight partials in order, so that a row's bits depend on nothing but its length
//
// Unpacking bounds the kernel, so the multipliers do nothing else. A Loader has:
//   job, kArrivals                        the MatVecJob, and the arrivals that fill a stage
//   void prepare()                        follows the barriers' initialisation
//   void run(warp, for_each_step)         for each loader warp: passes fill(stage, place, barrier), which pads the rows
//                                         with zeros, to for_each_step
#pragma once

#include "arch/mbarrier_sm80.cuh"
#include "arch/pdl.cuh"
#include "kernels/ternary/launchers.cuh"
#include "kernels/ternary/mma_group_sm80.cuh"
#include "tile/pipeline_state.cuh"

namespace tilewright::ternary {

inline constexpr int kLoaderWarps = 2, kFinisherWarps = 2;
inline constexpr int kMatVecThreads = 32 * (kMatVecWarps + kLoaderWarps + kFinisherWarps);

struct MatVecJob {
  MatVecJob(const Linear& problem, const MatVecPlan& plan)
      : problem(problem),
        plan(plan),
        block_rows(problem.packed.rows / plan.blocks),
        longer_blocks(problem.packed.rows % plan.blocks),
        row_bytes(problem.packed.row_bytes()),
        tokens(tokens_of_pass(problem)) {}

  TW_DEVICE int first_row_of(int block) const { return block * block_rows + smaller(block, longer_blocks); }
  TW_DEVICE int first_row() const { return first_row_of(blockIdx.x); }
  TW_DEVICE int end_row() const { return first_row_of(blockIdx.x + 1); }
  // The last pass may repeat some tokens of the one before, and stores the same bits for them.
  TW_DEVICE int first_token() const { return at_most(problem.tokens() - tokens, blockIdx.y * tokens); }

  Linear problem;
  MatVecPlan plan;
  int block_rows;
  int longer_blocks;  // which have one row more
  int row_bytes;
  int tokens;  // of a pass
};

// A step of the tile that starts at `row`.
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

template <DType kDType, Format kFormat, int kRowTile>
class MatVecBlock {
 public:
  TW_DEVICE MatVecBlock(const MatVecJob& job, char* shared, MatVecBarriers& barriers)
      : job_(job), plan_(job.plan), shared_(shared), barriers_(barriers) {}

  template <class Fill>
  TW_DEVICE void load(Fill fill) const {
    PipelineState at;
    Place place{job_.first_row(), 0};
    pdl_wait();
#pragma unroll 1
    for (int left = plan_.tiles * plan_.steps; left > 0; --left, at.advance(plan_.stages)) {
      barriers_.empty[at.stage].wait(at.phase ^ 1);
      fill(shared_ + at.stage * plan_.stage_bytes, place, barriers_.full[at.stage]);
      if (left <= plan_.overlap_steps) pdl_launch_dependents();
      if (++place.step == plan_.steps) place = {place.row + plan_.tile_rows, 0};
    }
  }

  // Each iteration finishes one step and begins the next, so that no wait for a barrier or a load leaves the warp idle.
  TW_DEVICE void multiply(int warp) const {
    const WarpMma mma(warp, threadIdx.x % 32, job_.tokens);
    typename WarpMma::Accumulator accumulator = {}, group_accumulator = {};
    typename WarpMma::Scales scales;
    typename WarpMma::Part second;
    PipelineState at;
    uint32_t shown_tiles = 0;

    const auto finish_step = [&] {
      if constexpr (WarpMma::kParts == 2) WarpMma::multiply(group_accumulator, second);
      WarpMma::add_scaled(accumulator, group_accumulator, scales);
    };
    const auto begin_step = [&](auto meanwhile) {
      const uint32_t stage = shared_address(shared_) + at.stage * plan_.stage_bytes;
      barriers_.full[at.stage].wait(at.phase);
      const typename WarpMma::Part first = mma.template load<0>(stage);
      meanwhile();
      if constexpr (WarpMma::kParts == 2) second = mma.template load<1>(stage);
      mma.load_scales(scales, stage);
      barriers_.empty[at.stage].arrive();
      WarpMma::multiply(group_accumulator, first);
      at.advance(plan_.stages);
    };

    // Asleep, where polling a barrier would take issue slots from the kernel in front.
    pdl_wait();
    begin_step([] {});
    for (int tiles_left = plan_.tiles; tiles_left > 0; --tiles_left) {
#pragma unroll 1
      for (int left = plan_.steps - (tiles_left == 1); left > 0; --left) begin_step(finish_step);
      if (tiles_left == 1) finish_step();
      show(accumulator, warp, shown_tiles++);
    }
  }

  // A thread for each row.
  TW_DEVICE void finish(int thread) const {
    static_assert(kRowTile <= 32 * kFinisherWarps);
    const Linear& problem = job_.problem;
    const int tokens = job_.tokens;
    int row = job_.first_row() + thread;
    if (thread < plan_.tile_rows && row < job_.end_row()) {
      for (int byte = 0; byte < plan_.prefetch_bytes; byte += 128) prefetch_to_l2(problem.packed.row(row) + byte);
    }
    pdl_wait();
    for (int tile = 0; tile < plan_.tiles; ++tile, row += plan_.tile_rows) {
      const bool present = thread < plan_.tile_rows && row < job_.end_row();
      const float bias = present ? problem.bias_of<kDType>(row) : 0;
      char* out = as_base_address(problem.out_at(job_.first_token(), row, 2));
      barriers_.partials_full.wait(tile % 2);
#pragma unroll 2
      for (int token = 0; token < (present ? tokens : 0); ++token, out += 2 * problem.packed.rows) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < kMatVecWarps; ++warp) total += shown(warp, token)[thread];
        store_element<kDType>(out, math::multiply_add(total, 1 / WarpMma::Levels::kUnit, bias));
      }
      barriers_.partials_empty.arrive();
    }
  }

 private:
  using WarpMma = GroupMma<kDType, kFormat, kRowTile>;

  TW_DEVICE float* shown(int warp, int token) const {
    return reinterpret_cast<float*>(shared_ + plan_.stages * plan_.stage_bytes) + token * partials_pitch(kRowTile) +
           warp * kRowTile;
  }

  // Passes a tile's accumulator to the finishers, and leaves it zero.
  TW_DEVICE void show(typename WarpMma::Accumulator& accumulator, int warp, uint32_t tile) const {
    const int lane = threadIdx.x % 32;
    barriers_.partials_empty.wait(~tile % 2);
#pragma unroll
    for (int index = 0; index < 2 * WarpMma::kEights; ++index) {
      const int token = lane % 4 * 2 + index % 2;
      if (token < job_.tokens) shown(warp, token)[index / 2 * 8 + lane / 4] = accumulator[index / 2][index % 2];
      accumulator[index / 2][index % 2] = 0;
    }
    barriers_.partials_full.arrive();
  }

  const MatVecJob& job_;
  const MatVecPlan& plan_;
  char* shared_;
  MatVecBarriers& barriers_;
};

// On Hopper the helpers pass registers to the multipliers. Two blocks then leave room for one of a norm.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TW_REGISTERS_AT_LAUNCH 64
#define TW_SET_REGISTERS(how) asm volatile("setmaxnreg." how ";")
#else
#define TW_REGISTERS_AT_LAUNCH 80
#define TW_SET_REGISTERS(how)
#endif

// nvcc cannot make a Format the argument of a kernel template.
template <DType kDType, int kGroup, int kBits, int kRowTile, class Loader>
__global__ void __maxnreg__(TW_REGISTERS_AT_LAUNCH) mat_vec_kernel(const __grid_constant__ Loader loader) {
  alignas(256) extern __shared__ char shared[];
  __shared__ MatVecBarriers barriers;
  const int warp = warp_index();
  if (threadIdx.x < kMaxStages) {
    barriers.full[threadIdx.x].initialise(Loader::kArrivals);
    barriers.empty[threadIdx.x].initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.partials_full.initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.partials_empty.initialise(32 * kFinisherWarps);
    loader.prepare();
  }
  __syncthreads();

  const MatVecBlock<kDType, Format{kGroup, kBits}, kRowTile> block(loader.job, shared, barriers);
  if (warp < kMatVecWarps) {
    TW_SET_REGISTERS("inc.sync.aligned.u32 80");
    block.multiply(warp);
  } else {
    TW_SET_REGISTERS("dec.sync.aligned.u32 32");
    if (const int thread = threadIdx.x - 32 * (kMatVecWarps + kLoaderWarps); warp >= kMatVecWarps + kLoaderWarps) {
      block.finish(thread);
    } else {
      loader.run(warp - kMatVecWarps, [&](auto fill) { block.load(fill); });
    }
  }
}

#undef TW_REGISTERS_AT_LAUNCH
#undef TW_SET_REGISTERS

template <Format kFormat, class Loader>
void launch_mat_vec(const Loader& loader, Gpu& gpu) {
  const MatVecJob& job = loader.job;
  LaunchShape shape = pdl_launch(job.plan.blocks, kMatVecThreads);
  shape.blocks.y = ceil_div(job.problem.tokens(), kPassTokens);
  shape.shared_bytes = mat_vec_shared_bytes(gpu.info);
  with_half_dtype(job.problem.x.dtype, [&]<DType kDType>() {
    const auto launch_for = [&]<int kRowTile>() {
      launch<mat_vec_kernel<kDType, kFormat.group, kFormat.bits, kRowTile, Loader>>(gpu, shape, loader);
    };
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      with_constant<kRowTiles[kIndex]...>(job.plan.row_tile, launch_for);
    }(std::make_index_sequence<kRowTiles.size()>{});
  });
}

}  // namespace tilewright::ternary
