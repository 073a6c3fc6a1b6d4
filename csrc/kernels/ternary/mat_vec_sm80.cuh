// What the two mat-vec kernels on tensor cores share. A block takes its share of the rows in tiles, and a tile in steps
// of eight groups that pass through a ring in shared memory. Warp w sums groups w, w + 8, ... of every row, and the
// warps' sums are added in order, so a row's bits depend on nothing but its length.
#pragma once

#include "device/dependent_launch.cuh"
#include "kernels/ternary/launchers.cuh"
#include "kernels/ternary/mma_group_sm80.cuh"

namespace tilewright::ternary {

inline constexpr int kMatVecThreads = 32 * kMatVecWarps;
// Two blocks leave registers for one of a norm.
inline constexpr int kMatVecRegisters = 96;

struct MatVecJob {
  MatVecJob(const Linear& problem, const MatVecPlan& plan)
      : problem(problem),
        plan(plan),
        groups(problem.packed.groups()),
        steps(ceil_div(groups, kMatVecWarps)),
        tokens(at_most(problem.tokens, kPassTokens)) {}

  Linear problem;
  MatVecPlan plan;
  int groups;
  int steps;   // of a tile
  int tokens;  // that a stage has room for
  int mode = tune("T_MODE", 0), steady = tune("T_STEADY", 1), trigger = tune("T_TRIGGER", 1000000), once = tune("T_ONCE", 0), first = tune("T_FIRST", 0);
};

// A step of the tile that starts at `row`.
struct Cursor {
  int row;
  int step;
};

// This block's part of the output.
class Share {
 public:
  TW_DEVICE explicit Share(const MatVecJob& job)
      : job_(job), end_row_(at_most(job.problem.packed.rows, start().row + job.plan.block_rows)) {}

  TW_DEVICE Cursor start() const { return {static_cast<int>(blockIdx.x) * job_.plan.block_rows, 0}; }
  TW_DEVICE bool holds(const Cursor& cursor) const { return cursor.row < end_row_; }
  TW_DEVICE int rows_at(int row) const { return smaller(end_row_ - row, job_.plan.tile_rows); }
  TW_DEVICE int first_token() const { return blockIdx.y * kPassTokens; }
  TW_DEVICE int tokens() const { return at_most(job_.problem.tokens - first_token(), kPassTokens); }
  TW_DEVICE int steps() const { return ceil_div(end_row_ - start().row, job_.plan.tile_rows) * job_.steps; }

  TW_DEVICE void advance(Cursor& cursor) const {
    if (++cursor.step == job_.steps) cursor = {cursor.row + job_.plan.tile_rows, 0};
  }

  // Adds up the warps' sums in `stage`, which they have just consumed. The whole block calls it.
  template <Element kElement, int kTiles>
  TW_DEVICE void finish_tile(const float (&sums)[kTiles][4], int first_row, char* stage) const {
    constexpr int kRows = kTiles * kMmaRows, kPitch = sums_pitch(kRows);
    float* const shown = reinterpret_cast<float*>(stage);
    const int lane = threadIdx.x % 32, warp_pitch = tokens() * kPitch;
    float* const own = shown + threadIdx.x / 32 * warp_pitch + lane % 4 * 2 * kPitch + lane / 4;
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kTiles * 4; ++index) {
      if (lane % 4 * 2 + index % 2 < tokens()) own[index % 2 * kPitch + index / 2 * 8] = sums[index / 4][index % 4];
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < tokens() * kRows; index += kMatVecThreads) {
      const int token = index / kRows, row = index % kRows;
      if (row >= rows_at(first_row)) continue;
      const float bias = job_.problem.bias_of<kElement>(first_row + row);
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kMatVecWarps; ++warp) total += shown[warp * warp_pitch + token * kPitch + row];
      store_element<kElement>(job_.problem.out_at(first_token() + token, first_row + row, 2),
                              math::multiply_add(total, 1 / LevelPairs<kElement>::kUnit, bias));
    }
  }

 private:
  const MatVecJob& job_;
  int end_row_;
};

// Calls body.template operator()<kElement, kGroup, kRowTile>(shape).
template <class Body>
void with_mat_vec_instance(const Linear& problem, const MatVecPlan& plan, const Gpu& gpu, Body&& body) {
  LaunchShape shape = early_launch(plan.blocks, kMatVecThreads);
  shape.blocks.y = ceil_div(problem.tokens, kPassTokens);
  shape.shared_bytes = ring_bytes(gpu.info);
  with_constant<Element::kBFloat16, Element::kFloat16>(problem.element, [&]<Element kElement>() {
    with_constant<64, 128>(problem.packed.group, [&]<int kGroup>() {
      const auto with_row_tile = [&]<int kRowTile>() { body.template operator()<kElement, kGroup, kRowTile>(shape); };
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        with_constant<kRowTiles[kIndex]...>(plan.row_tile, with_row_tile);
      }(std::make_index_sequence<kRowTiles.size()>{});
    });
  });
}

}  // namespace tilewright::ternary
