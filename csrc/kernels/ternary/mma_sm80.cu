// Feeds the mat-vec by asynchronous copies, as wide as the alignment of the rows allows.
#include "arch/cp_async_sm80.cuh"
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

template <int kGroup, int kBits>
struct CopyLoader {
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr int kArrivals = 32 * kLoaderWarps, kLineBytes = line_bytes(kFormat);

  TW_DEVICE static void prepare() {}

  template <class ForEachStep>
  TW_DEVICE void run(int, ForEachStep for_each_step) const {
    if (copy_bytes == 16) return copy_steps<16>(for_each_step);
    if (copy_bytes == 8) return copy_steps<8>(for_each_step);
    copy_bytes == 4 ? copy_steps<4>(for_each_step) : copy_steps<2>(for_each_step);
  }

  // Seventeen or nine threads share a line, so each goes down the rows at the same places in it.
  template <int kBytes, class ForEachStep>
  TW_DEVICE void copy_steps(ForEachStep for_each_step) const {
    constexpr int kAcross = kLineBytes / 16, kDown = kArrivals / kAcross, kAtOnce = kBytes < 8 ? 1 : 4;
    constexpr int kUnits = kFormat.group / 8, kGroupsAtOnce = kArrivals / kUnits;
    const Linear& problem = job.problem;
    const int thread = threadIdx.x % kArrivals, line = thread / kAcross, offset = thread % kAcross * kBytes;
    const int end_row = line < kDown ? job.end_row() : 0, tokens = job.tokens;
    const int x_target = (thread / kUnits * job.tokens * kUnits + thread % kUnits) * 16;
    const int weights_target = stage_x_bytes(kFormat, job.tokens) + line * kLineBytes + offset;
    char* const x = computed_here(problem.x.at(0, job.first_token(), 0) + thread * 16);
    char* const weights = computed_here(problem.packed.row(line) + offset);
    const int64_t stride = kDown * problem.packed.row_stride;

    for_each_step([&](char* stage, const Place& place, ArrivalBarrier& full) {
      const int bytes_left = job.row_bytes - place.step * kLineBytes;
      char* source = weights + place.row * problem.packed.row_stride + place.step * kLineBytes;
      int target = weights_target;
#pragma unroll 1
      for (int left = smaller(end_row - place.row, job.plan.tile_rows) - line; left > 0; left -= kAtOnce * kDown) {
#pragma unroll
        for (int below = 0; below < kAtOnce * kDown; below += kDown, source += stride, target += kDown * kLineBytes) {
          source = as_base_address(source);
#pragma unroll
          for (int at = 0; at < kLineBytes; at += kAcross * kBytes) {
            const bool present = offset + at < bytes_left;
            if constexpr (kBytes == 2) {
              bits_at<2>(stage + target + at) = present ? bits_at<2>(source + at) : 0;
            } else if (below < left) {
              copy_async_if<kBytes>(shared_address(stage) + target + at, source + at, present);
            }
          }
        }
      }

      source = x + place.step * (kMatVecWarps * kFormat.group * 2);
#pragma unroll 1
      for (int token = 0; token < tokens; ++token, source += problem.x.row_stride) {
#pragma unroll
        for (int later = 0; later < kMatVecWarps; later += kGroupsAtOnce) {
          copy_async_if<16>(shared_address(stage) + x_target + (later * job.tokens + token) * kUnits * 16,
                            source + later * kUnits * 16,
                            (thread / kUnits + later) * kFormat.group_bytes() < bytes_left);
        }
      }
      if constexpr (kBytes == 2) {
        commit_copies();
        wait_for_copies<0>();
        full.arrive();
      } else {
        full.arrive_after_copies();
      }
    });
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  }

  MatVecJob job;
  int copy_bytes;
};

}  // namespace

void launch_mma_sm80(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  with_format(problem.packed.format, [&]<Format kFormat>() {
    launch_mat_vec<kFormat>(CopyLoader<kFormat.group, kFormat.bits>{{problem, plan}, problem.packed.alignment()}, gpu);
  });
}

}  // namespace tilewright::ternary
