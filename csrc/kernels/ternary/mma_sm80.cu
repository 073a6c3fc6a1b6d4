// Feeds the mat-vec by asynchronous copies, as wide as the alignment of the rows allows.
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

template <int kGroup>
struct CopyLoader {
  static constexpr int kArrivals = 32 * kLoaderWarps, kLineBytes = line_bytes(kGroup);

  TW_DEVICE static void prepare() {}
  TW_DEVICE static bool takes_part(int) { return true; }

  TW_DEVICE void load(char* stage, const Place& place, ArrivalBarrier& full) const {
    if ((place.step + 1) * kLineBytes <= job.row_bytes) {
      copy_step<true>(stage, place);
    } else {
      copy_step<false>(stage, place);
    }
    full.arrive_after_copies();
  }

  template <bool kWhole>
  TW_DEVICE void copy_step(char* stage, const Place& place) const {
    copy_x<kWhole>(shared_address(stage), place.step);
    stage += stage_x_bytes(kGroup, job.tokens);
    if (copy_bytes == 16) return copy_weights<16, kWhole>(stage, place);
    if (copy_bytes == 8) return copy_weights<8, kWhole>(stage, place);
    copy_bytes == 4 ? copy_weights<4, false>(stage, place) : copy_weights<2, false>(stage, place);
  }

  template <bool kWhole>
  TW_DEVICE void copy_x(uint32_t stage, int step) const {
    constexpr int kUnits = kGroup / 8, kGroupsAtOnce = kArrivals / kUnits;
    const Plane& x = job.problem.x;
    const int group = threadIdx.x % kArrivals / kUnits, unit = threadIdx.x % kUnits;
    const int groups_left = static_cast<int>(job.problem.packed.cols) / kGroup - step * kMatVecWarps - group;
    char* source = x.at(0, job.first_token(), 0) + ((step * kMatVecWarps + group) * kUnits + unit) * 16;
    uint32_t target = stage + (group * job.tokens * kUnits + unit) * 16;
#pragma unroll 2
    for (int left = job.tokens_here(); left > 0; --left, source += x.row_stride, target += kUnits * 16) {
#pragma unroll
      for (int later = 0; later < kMatVecWarps; later += kGroupsAtOnce) {
        copy_async<16>(target + later * job.tokens * kUnits * 16, source + later * kUnits * 16,
                       kWhole || later < groups_left ? 16 : 0);
      }
    }
  }

  // Seventeen or nine threads share a line, so each goes down the rows at the same places in it.
  template <int kBytes, bool kWhole>
  TW_DEVICE void copy_weights(char* stage, const Place& place) const {
    constexpr int kAcross = kLineBytes / 16, kDown = kArrivals / kAcross, kAtOnce = kBytes < 8 ? 1 : 4;
    const Packed& packed = job.problem.packed;
    const int first = threadIdx.x % kArrivals / kAcross, offset = threadIdx.x % kArrivals % kAcross * kBytes;
    const int bytes_left = job.row_bytes - place.step * kLineBytes - offset;
    const int64_t stride = kDown * packed.row_stride;
    int rows_left = first < kDown ? smaller(job.end_row() - place.row, job.plan.tile_rows) - first : 0;
    char* source = packed.row(place.row + first) + place.step * kLineBytes + offset;
#pragma unroll 1
    for (stage += first * kLineBytes + offset; rows_left > 0;
         rows_left -= kAtOnce * kDown, stage += kAtOnce * kDown * kLineBytes) {
#pragma unroll
      for (int below = 0; below < kAtOnce * kDown; below += kDown, source += stride) {
        source = as_base_address(source);
#pragma unroll
        for (int at = 0; at < kLineBytes; at += kAcross * kBytes) {
          if constexpr (kBytes == 2) {
            bits_at<2>(stage + at) = at < bytes_left ? bits_at<2>(source + at) : 0;
          } else if (below < rows_left) {
            copy_async<kBytes>(shared_address(stage) + below * kLineBytes + at, source + at,
                               kWhole || at < bytes_left ? kBytes : 0);
          }
        }
      }
    }
  }

  MatVecJob job;
  int copy_bytes;
};

}  // namespace

void launch_mma_sm80(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  with_constant<64, 128>(problem.packed.group, [&]<int kGroup>() {
    launch_mat_vec<kGroup>(CopyLoader<kGroup>{{problem, plan}, problem.packed.alignment()}, gpu);
  });
}

}  // namespace tilewright::ternary
