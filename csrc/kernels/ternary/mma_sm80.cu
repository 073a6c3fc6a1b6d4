// The mat-vec in which every thread helps to fill the ring. It takes rows of any alignment.
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

struct Job : MatVecJob {
  int row_bytes;
  int copy_bytes;
};

template <int kGroup, int kRowTile>
class StageCopier {
 public:
  TW_DEVICE StageCopier(const Job& job, const Share& share)
      : job_(job), share_(share), copied_(share.start()), prefetched_(share.start()) {}

  TW_DEVICE void prefetch_next() {
    if (!share_.holds(prefetched_)) return;
    for_each_piece<2 * kSectorBytes>(prefetched_, [](int, const char* address) { prefetch_to_l2(address); });
    share_.advance(prefetched_);
  }

  TW_DEVICE void copy_next(char* stage) {
    if (share_.holds(copied_)) {
      copy_x(stage);
      if (job_.copy_bytes == 16) {
        copy_weights<16>(stage);
      } else if (job_.copy_bytes == 8) {
        copy_weights<8>(stage);
      } else if (job_.copy_bytes == 4) {
        copy_weights<4>(stage);
      } else {
        copy_weights<2>(stage);
      }
      share_.advance(copied_);
    }
    commit_copies();
  }

 private:
  static constexpr int kLineBytes = weight_line_bytes(kGroup);

  // Calls body(offset in a stage, address) for this thread's pieces of a step's weights, kBytes apart.
  template <int kBytes, class Body>
  TW_DEVICE void for_each_piece(const Cursor& cursor, Body body) const {
    constexpr int kPieces = ceil_div(kLineBytes, kBytes), kRowsAtOnce = kMatVecThreads / kPieces;
    const Packed& packed = job_.problem.packed;
    const int row = threadIdx.x / kPieces, offset = threadIdx.x % kPieces * kBytes;
    const int in_row = cursor.step * kLineBytes + offset;
    const int rows_left = row < kRowsAtOnce && in_row < job_.row_bytes ? share_.rows_at(cursor.row) - row : 0;
    const int64_t stride = kRowsAtOnce * packed.row_stride;
    char* address = packed.row(cursor.row + row) + in_row;
#pragma unroll(kBytes >= 8 ? kRowTile : 1)
    for (int below = 0; below < kRowTile; below += kRowsAtOnce, address += stride) {
      address = as_base_address(address);
      if (below < rows_left) body(row * kLineBytes + offset + below * kLineBytes, address);
    }
  }

  template <int kBytes>
  TW_DEVICE void copy_weights(char* stage) const {
    for_each_piece<kBytes>(copied_, [stage](int offset, char* address) {
      if constexpr (kBytes == 2) {
        bits_at<2>(stage + offset) = bits_at<2>(address);
      } else {
        copy_async<kBytes>(shared_address(stage) + offset, address);
      }
    });
  }

  // Each warp copies the group that it will read.
  TW_DEVICE void copy_x(char* stage) const {
    constexpr int kUnits = kGroup / 8, kTokensAtOnce = 32 / kUnits;
    const Plane& x = job_.problem.x;
    const int warp = threadIdx.x / 32, token = threadIdx.x % 32 / kUnits, unit = threadIdx.x % kUnits;
    const int group = copied_.step * kMatVecWarps + warp, tokens_left = group < job_.groups ? share_.tokens() - token : 0;
    char* address = x.at(0, share_.first_token() + token, 0) + (group * kUnits + unit) * 16;
    const uint32_t target =
        shared_address(stage) + job_.plan.x_offset + (warp * job_.tokens + token) * x_line_bytes(kGroup) + unit * 16;
#pragma unroll
    for (int below = 0; below < kPassTokens; below += kTokensAtOnce, address += kTokensAtOnce * x.row_stride) {
      if (below < tokens_left) copy_async<16>(target + below * x_line_bytes(kGroup), address);
    }
  }

  const Job& job_;
  const Share& share_;
  Cursor copied_;
  Cursor prefetched_;
};

template <Element kElement, int kGroup, int kRowTile>
__global__ void __maxnreg__(kMatVecRegisters) mat_vec_kernel(const __grid_constant__ Job job) {
  extern __shared__ uint4 shared[];
  char* const ring = reinterpret_cast<char*>(shared);
  const MatVecPlan& plan = job.plan;
  const int warp = threadIdx.x / 32;
  const Share share(job);
  const GroupProduct<kElement, kGroup> product(warp, threadIdx.x % 32, job.tokens, plan.x_offset);
  StageCopier<kGroup, kRowTile> copier(job, share);
  for (int step = 0; step < plan.steps_ahead; ++step) copier.prefetch_next();
  if (job.trigger < 0) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (int stage = 0; stage < plan.stages; ++stage) copier.copy_next(ring + stage * plan.stage_bytes);
  int stage = 0, consumed = -1;
  for (Cursor tile = share.start(); share.holds(tile); tile.row += plan.tile_rows) {
    float sums[kRowTile / kMmaRows][4] = {};
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      wait_for_copies<2>(plan.stages - (consumed < 0 ? 1 : 2));
      __syncthreads();
      if (consumed >= 0) copier.copy_next(ring + consumed * plan.stage_bytes);
      if (job.steady) copier.prefetch_next();
      if (step * kMatVecWarps + warp < job.groups) product.add(sums, shared_address(ring) + stage * plan.stage_bytes);
      consumed = stage;
      if (++stage == plan.stages) stage = 0;
    }
    share.finish_tile<kElement>(sums, tile.row, ring + consumed * plan.stage_bytes);
  }
}

}  // namespace

void launch_mma_sm80(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  const Job job{{problem, plan}, static_cast<int>(problem.packed.row_bytes()), problem.packed.alignment()};
  with_mat_vec_instance(problem, plan, gpu, [&]<Element kElement, int kGroup, int kRowTile>(const LaunchShape& shape) {
    launch<mat_vec_kernel<kElement, kGroup, kRowTile>>(gpu, shape, job);
  });
}

}  // namespace tilewright::ternary
