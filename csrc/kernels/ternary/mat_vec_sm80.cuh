// The mat-vec on tensor cores. A block takes its share of the rows in tiles, and a tile in steps of eight groups.
//
//   loaders (up to two warps)   pass the steps through a ring in shared memory
//   multipliers (eight warps)   warp w sums groups w, w + 8, ... of every row
//   finishers (two warps)       send the first steps to L2 while the kernel in front still runs; then add each tile's
//                               eight sums in order, so that a row's bits depend on nothing but its length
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
        tokens(at_most(problem.tokens, kPassTokens)) {}

  TW_DEVICE int first_row_of(int block) const { return block * block_rows + smaller(block, longer_blocks); }
  TW_DEVICE int first_row() const { return first_row_of(blockIdx.x); }
  TW_DEVICE int end_row() const { return first_row_of(blockIdx.x + 1); }
  TW_DEVICE int first_token() const { return blockIdx.y * kPassTokens; }
  TW_DEVICE int tokens_here() const { return at_most(problem.tokens - first_token(), kPassTokens); }

  Linear problem;
  MatVecPlan plan;
  int block_rows;
  int longer_blocks;  // which have one row more
  int row_bytes;
  int tokens;  // that a stage has room for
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
  ArrivalBarrier sums_full;
  ArrivalBarrier sums_empty;
};

template <Element kElement, int kGroup, int kRowTile>
class MatVecBlock {
 public:
  TW_DEVICE MatVecBlock(const MatVecJob& job, char* shared, MatVecBarriers& barriers)
      : job_(job), plan_(job.plan), shared_(shared), barriers_(barriers) {}

  template <class Fill>
  TW_DEVICE void load(Fill fill) const {
    RingPosition at;
    Place place{job_.first_row(), 0};
    wait_for_previous_kernel();
#pragma unroll 1
    for (int left = plan_.tiles * plan_.steps; left > 0; --left, at.advance(plan_.stages)) {
      barriers_.empty[at.stage].wait(at.phase ^ 1);
      fill(shared_ + at.stage * plan_.stage_bytes, place, barriers_.full[at.stage]);
      if (left <= plan_.overlap_steps) let_next_kernel_start();
      if (++place.step == plan_.steps) place = {place.row + plan_.tile_rows, 0};
    }
  }

  // Each lap finishes one step and begins the next, so that no wait for a barrier or a load leaves the warp idle.
  TW_DEVICE void multiply(int warp) const {
    const Product product(warp, threadIdx.x % 32, job_.tokens);
    typename Product::Sums sums = {}, group_sums = {};
    typename Product::Scales scales;
    typename Product::Part second;
    RingPosition at;
    uint32_t shown_tiles = 0;

    const auto finish_step = [&] {
      if constexpr (Product::kParts == 2) Product::multiply(group_sums, second);
      Product::add_scaled(sums, group_sums, scales);
    };
    const auto begin_step = [&](auto meanwhile) {
      const uint32_t stage = shared_address(shared_) + at.stage * plan_.stage_bytes;
      barriers_.full[at.stage].wait(at.phase);
      const typename Product::Part first = product.template load<0>(stage);
      meanwhile();
      if constexpr (Product::kParts == 2) second = product.template load<1>(stage);
      product.load_scales(scales, stage);
      barriers_.empty[at.stage].arrive();
      Product::multiply(group_sums, first);
      at.advance(plan_.stages);
    };

    // Asleep, where polling a barrier would take issue slots from the kernel in front.
    wait_for_previous_kernel();
    begin_step([] {});
    for (int tiles_left = plan_.tiles; tiles_left > 0; --tiles_left) {
#pragma unroll 1
      for (int left = plan_.steps - (tiles_left == 1); left > 0; --left) begin_step(finish_step);
      if (tiles_left == 1) finish_step();
      show(sums, warp, shown_tiles++);
    }
  }

  // A thread for each row.
  TW_DEVICE void finish(int thread) const {
    static_assert(kRowTile <= 32 * kFinisherWarps);
    const Linear& problem = job_.problem;
    const int tokens = job_.tokens_here();
    int row = job_.first_row() + thread;
    if (thread < plan_.tile_rows && row < job_.end_row()) {
      for (int byte = 0; byte < plan_.prefetch_bytes; byte += 128) prefetch_to_l2(problem.packed.row(row) + byte);
    }
    wait_for_previous_kernel();
    for (int tile = 0; tile < plan_.tiles; ++tile, row += plan_.tile_rows) {
      const bool present = thread < plan_.tile_rows && row < job_.end_row();
      const float bias = present ? problem.bias_of<kElement>(row) : 0;
      char* out = as_base_address(problem.out_at(job_.first_token(), row, 2));
      barriers_.sums_full.wait(tile % 2);
#pragma unroll 2
      for (int token = 0; token < (present ? tokens : 0); ++token, out += 2 * problem.packed.rows) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < kMatVecWarps; ++warp) total += shown(warp, token)[thread];
        store_element<kElement>(out, math::multiply_add(total, 1 / LevelPairs<kElement>::kUnit, bias));
      }
      barriers_.sums_empty.arrive();
    }
  }

 private:
  using Product = GroupProduct<kElement, kGroup, kRowTile>;

  TW_DEVICE float* shown(int warp, int token) const {
    return reinterpret_cast<float*>(shared_ + plan_.stages * plan_.stage_bytes) + token * sums_pitch(kRowTile) +
           warp * kRowTile;
  }

  // Hands the sums of a tile to the finishers, and leaves them zero.
  TW_DEVICE void show(typename Product::Sums& sums, int warp, uint32_t tile) const {
    const int lane = threadIdx.x % 32;
    barriers_.sums_empty.wait(~tile % 2);
#pragma unroll
    for (int index = 0; index < 2 * Product::kEights; ++index) {
      const int token = lane % 4 * 2 + index % 2;
      if (token < job_.tokens) shown(warp, token)[index / 2 * 8 + lane / 4] = sums[index / 2][index % 2];
      sums[index / 2][index % 2] = 0;
    }
    barriers_.sums_full.arrive();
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

template <Element kElement, int kGroup, int kRowTile, class Loader>
__global__ void __maxnreg__(TW_REGISTERS_AT_LAUNCH) mat_vec_kernel(const __grid_constant__ Loader loader) {
  alignas(256) extern __shared__ char shared[];
  __shared__ MatVecBarriers barriers;
  const int warp = warp_index();
  if (threadIdx.x < kMaxStages) {
    barriers.full[threadIdx.x].initialise(Loader::kArrivals);
    barriers.empty[threadIdx.x].initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.sums_full.initialise(32 * kMatVecWarps);
    if (threadIdx.x == 0) barriers.sums_empty.initialise(32 * kFinisherWarps);
    loader.prepare();
  }
  __syncthreads();

  const MatVecBlock<kElement, kGroup, kRowTile> block(loader.job, shared, barriers);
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

template <int kGroup, class Loader>
void launch_mat_vec(const Loader& loader, Gpu& gpu) {
  const MatVecJob& job = loader.job;
  LaunchShape shape = early_launch(job.plan.blocks, kMatVecThreads);
  shape.blocks.y = ceil_div(job.problem.tokens, kPassTokens);
  shape.shared_bytes = mat_vec_shared_bytes(gpu.info);
  with_constant<Element::kBFloat16, Element::kFloat16>(job.problem.element, [&]<Element kElement>() {
    const auto launch_for = [&]<int kRowTile>() {
      launch<mat_vec_kernel<kElement, kGroup, kRowTile, Loader>>(gpu, shape, loader);
    };
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      with_constant<kRowTiles[kIndex]...>(job.plan.row_tile, launch_for);
    }(std::make_index_sequence<kRowTiles.size()>{});
  });
}

}  // namespace tilewright::ternary
