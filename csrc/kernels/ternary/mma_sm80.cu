// Feeds the mat-vec by asynchronous copies.
#include "kernels/ternary/mat_vec_sm80.cuh"

namespace tilewright::ternary {
namespace {

template <int kGroup, int kBits>
struct CopyLoader {
  static constexpr Format kFormat{kGroup, kBits};
  static constexpr int kLineBytes = line_bytes(kFormat);

  static constexpr int kArrivals = 32;

  TW_DEVICE static void prefetch(const RowShare&) {}
  TW_DEVICE static void prepare() {}

  // Sixteen or eight lanes go down the rows side by side. That leaves a line's last unit, and one more if it is
  // shifted.
  template <class ForEachStep>
  TW_DEVICE void load_weights(const RowShare& share, ForEachStep for_each_step) const {
    const Packed& packed = job.problem.packed;
    const int64_t stride = job.plan.classes * packed.row_stride;
    const char* const start = computed_here(packed.row(share.row_class) - share.shift);
    for_each_step([&](char* stage, const Place& place, ArrivalBarrier& full) {
      const int rows = smaller(share.end - place.row, job.plan.tile_rows), lane = threadIdx.x % 32;
      const auto copy_down = [&](int first_unit, int across) {
        const int offset = (first_unit + lane % across) * 16, byte = place.step * kLineBytes + offset,
                  down = 32 / across;
        const int valid = larger(smaller(share.shift + job.row_bytes - byte, 16), 0);
        const char* source = start + (place.row + lane / across) * stride + byte;
        uint32_t target = shared_address(stage) + job.plan.stage_x_bytes + lane / across * job.plan.pitch + offset;
#pragma unroll 2
        for (int row = lane / across; row < rows; row += down, source += down * stride, target += down * job.plan.pitch)
          copy_async<16>(target, source, valid);
      };
      copy_down(0, kLineBytes / 16 - 1);
      copy_down(kLineBytes / 16 - 1, 1);
      if (share.shift) copy_down(kLineBytes / 16, 1);
      full.arrive_after_copies();
    });
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  }

  template <class ForEachStep>
  TW_DEVICE void load_x(ForEachStep for_each_step) const {
    constexpr int kUnits = kGroup / 8;
    const Linear& problem = job.problem;
    const int lane = threadIdx.x % 32, group = lane / kUnits;
    for_each_step([&](char* stage, int first_group, ArrivalBarrier& full) {
      const char* source = problem.x.at(0, job.first_token(), 0) + (first_group * kUnits + lane) * 16;
      uint32_t target = shared_address(stage) + group * job.plan.group_x_bytes + lane % kUnits * 16;
#pragma unroll 1
      for (int token = 0; token < job.plan.tokens; ++token, source += problem.x.row_stride, target += kUnits * 16) {
#pragma unroll
        for (int later = 0; later < kMatVecWarps; later += 32 / kUnits)
          copy_async_if<16>(target + later * job.plan.group_x_bytes, source + later * kUnits * 16,
                            first_group + group + later < job.groups);
      }
      full.arrive_after_copies();
    });
    commit_copies();
    wait_for_copies<0>();
  }

  MatVecJob job;
};

}  // namespace

void launch_mma_sm80(const Linear& problem, const MatVecPlan& plan, Gpu& gpu) {
  with_format(problem.packed.format,
              [&]<Format kFormat>() { launch_mat_vec(CopyLoader<kFormat.group, kFormat.bits>{{problem, plan}}, gpu); });
}

}  // namespace tilewright::ternary
