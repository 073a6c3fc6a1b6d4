// The mat-vec whose ring the copy engine fills, which leaves the warps' issue slots to the unpacking. They take turns
// to ask for the next stage, since a warp for that alone would take the registers that the next kernel needs.
#include "device/tma_sm90.cuh"
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

struct Job : MatVecJob {
  TensorMap weights;
  TensorMap x;  // a layer for each group
  int load_bytes;
};

template <Element kElement, int kGroup, int kRowTile>
__global__ void __maxnreg__(kMatVecRegisters) mat_vec_kernel(const __grid_constant__ Job job) {
  alignas(kBoxAlignment) extern __shared__ char stages[];
  __shared__ uint64_t barriers[2 * kMaxStages];
  auto& ring = reinterpret_cast<RingBarriers<kMaxStages>&>(barriers);
  const MatVecPlan& plan = job.plan;
  const int warp = warp_index();
  const Share share(job);
  const GroupProduct<kElement, kGroup> product(warp, threadIdx.x % 32, job.tokens, plan.x_offset);

  Cursor loaded = share.start(), prefetched = share.start();
  const auto corner = [](const Cursor& cursor) -> BoxCorner {
    return {cursor.step * (weight_line_bytes(kGroup) / 4), cursor.row, 0};
  };
  const auto load = [&](int stage) {
    char* const boxes = stages + stage * plan.stage_bytes;
    ring.full[stage].arrive_and_expect_tx(job.load_bytes);
    job.x.load(boxes + plan.x_offset, {0, share.first_token(), loaded.step * kMatVecWarps}, ring.full[stage]);
    job.weights.load_once(boxes, corner(loaded), ring.full[stage], job.once);
  };

  const bool leads = warp == 0 && cute::elect_one_sync();
  if (leads) {
    job.x.prefetch();
    job.weights.prefetch();
    ring.initialise(kMatVecWarps);
  }
  if (job.trigger < 0) let_next_kernel_start();
  for (int step = 0; step < plan.steps_ahead && share.holds(prefetched); ++step, share.advance(prefetched)) {
    if (job.mode == 2) {
      const int bytes = share.rows_at(prefetched.row) * job.problem.packed.row_stride, part = ceil_div(bytes, job.steps * 128) * 128;
      if (leads && bytes > part * prefetched.step) prefetch_to_l2(job.problem.packed.row(prefetched.row) + part * prefetched.step, min(part, bytes - part * prefetched.step));
    } else if (leads) job.weights.prefetch_to_l2(corner(prefetched));
  }
  __syncthreads();
  wait_for_previous_kernel();

  for (int stage = 0; stage < plan.stages && share.holds(loaded); ++stage, share.advance(loaded)) {
    if (leads) load(stage);
  }
  for (int step = 0; step < job.first && share.holds(prefetched); ++step, share.advance(prefetched)) {
    if (leads) job.weights.prefetch_to_l2(corner(prefetched));
  }
  RingPosition at, consumed{-1};
  int left = share.steps();
  for (Cursor tile = share.start(); share.holds(tile); tile.row += plan.tile_rows) {
    float sums[kRowTile / kMmaRows][4] = {};
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      if (left-- <= job.trigger) let_next_kernel_start();
      if (consumed.stage >= 0 && share.holds(loaded)) {
        if (left % kMatVecWarps == warp) {
          ring.empty[consumed.stage].wait(consumed.phase);
          if (cute::elect_one_sync()) {
            load(consumed.stage);
            if (job.steady && share.holds(prefetched)) job.weights.prefetch_to_l2(corner(prefetched));
          }
        }
        share.advance(loaded);
        share.advance(prefetched);
      }
      ring.wait_full(at);
      if (step * kMatVecWarps + warp < job.groups) product.add(sums, shared_address(stages) + at.stage * plan.stage_bytes);
      __syncwarp();
      if (step + 1 < job.steps) ring.arrive_empty(at);
      consumed = at;
      at.advance(plan.stages);
    }
    share.finish_tile<kElement>(sums, tile.row, stages + consumed.stage * plan.stage_bytes);
    if (share.holds(loaded)) {
      fence_for_async_readers();
      __syncwarp();
      ring.arrive_empty(consumed);
    }
  }
}

}  // namespace

void launch_mma_sm90(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  const Packed& packed = problem.packed;
  const MatVecJob common(problem, plan);
  const uint32_t weight_line = weight_line_bytes(packed.group), x_line = x_line_bytes(packed.group);
  const uint32_t rows = plan.tile_rows, tokens = common.tokens;
  const uint64_t group_words = packed.group / 2;
  const Job job{common,
                TensorMap::of_words({packed.data, packed.row_stride, 4, 0},
                                    {uint64_t(packed.row_bytes() / 4), uint64_t(packed.rows), 1}, {weight_line / 4, rows, 1}),
                TensorMap::of_words({problem.x.data, problem.x.row_stride, 4, 2 * packed.group},
                                    {group_words, uint64_t(problem.tokens), uint64_t(common.groups)},
                                    {x_line / 4, tokens, kMatVecWarps}),
                static_cast<int>(rows * weight_line + kMatVecWarps * tokens * x_line)};
  with_mat_vec_instance(problem, plan, gpu, [&]<Element kElement, int kGroup, int kRowTile>(const LaunchShape& shape) {
    launch<mat_vec_kernel<kElement, kGroup, kRowTile>>(gpu, shape, job);
  });
}

}  // namespace tilewright::ternary
