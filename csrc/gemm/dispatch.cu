// The GPU path: plans a problem, provides its workspace and launches its kernels.
#include "gemm/launchers.cuh"

namespace tilewright::gemm {
namespace {

template <class... Arguments>
void launch_square_tiles([[maybe_unused]] const Plan& plan, Arguments&... arguments) {
#if !TILEWRIGHT_HIP
  if (plan.kernel == Kernel::kMmaSm80) return launch_mma_sm80(arguments...);
#endif
  launch_tiled(arguments...);
}

// Runs a kernel whose K is each group's rows, then reduces the partials of the groups that were cut.
template <class Launch>
void run_split_k(const Offsets& ptr, int64_t rows, const TensorView& out, const Plan& plan, Gpu& gpu,
                 Launch&& launch_kernel) {
  SplitKTarget target{ptr, plan.partition, rows, out, {}, nullptr};
  if (plan.workspace_bytes > 0) {
    auto* workspace =
        static_cast<char*>(gpu.scratch(plan.workspace_bytes + plan.partition.ranges * sizeof(RowRanges::CutGroup)));
    target.partials = partials_at(workspace, out);
    target.cut_groups = reinterpret_cast<RowRanges::CutGroup*>(workspace + plan.workspace_bytes);
  }
  launch_kernel(target);
  if (target.cut_groups) add_partials(target, gpu);
}

template <class Problem>
void run_fp8(const Problem& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  if (plan.kernel == Kernel::kWarpSpecialisedSm90) return launch_ws_sm90(problem, plan, gpu);
#endif
  launch_tiled(problem, plan, gpu);
}

}  // namespace

void run_on_gpu(const SegmentGemm& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  if (plan.kernel == Kernel::kResidentSm90) return launch_resident_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kWarpSpecialisedSm90) return launch_ws_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kConvertSm90) return launch_convert_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kFewRowsSm90) return launch_few_rows_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kUnalignedSm90) return launch_unaligned_sm90(problem, plan, gpu);
#endif
#if TILEWRIGHT_CUDA
  if (is_cutlass(plan.kernel)) return launch_cutlass(problem, plan, gpu);
#endif
  launch_square_tiles(plan, problem, plan, gpu);
}

void run_on_gpu(const SegmentWgrad& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  run_split_k(problem.ptr, problem.left.rows, problem.out, plan, gpu, [&](const SplitKTarget& target) {
#if TILEWRIGHT_HOPPER
    if (plan.kernel == Kernel::kWarpSpecialisedSm90) return launch_ws_sm90(problem, target, plan, gpu);
    if (plan.kernel == Kernel::kConvertSm90) return launch_convert_sm90(problem, target, plan, gpu);
    if (plan.kernel == Kernel::kUnalignedSm90) return launch_unaligned_sm90(problem, target, plan, gpu);
#endif
#if TILEWRIGHT_CUDA
    if (is_cutlass(plan.kernel)) return launch_cutlass(problem, target, plan, gpu);
#endif
    launch_square_tiles(plan, problem, target, plan, gpu);
  });
}

void run_on_gpu(const Gemm& problem, Gpu& gpu) { run_on_gpu(problem.as_one_segment(), gpu); }

void run_on_gpu(const Fp8SegmentGemm& problem, Gpu& gpu) { run_fp8(problem, gpu); }
void run_on_gpu(const Fp8SegmentWgrad& problem, Gpu& gpu) { run_fp8(problem, gpu); }

#if TILEWRIGHT_HOPPER
void run_on_gpu(const GatheredWgrad& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  run_split_k(problem.ptr, problem.left.rows, problem.out, plan, gpu,
              [&](const SplitKTarget& target) { launch_ws_sm90(problem, target, plan, gpu); });
}

void run_on_gpu(const SegmentBackward& problem, Gpu& gpu) {
  const Plan plan = *fused_plan(problem, gpu.info);
  const SegmentWgrad& wgrad = problem.weight_gradient;
  run_split_k(wgrad.ptr, wgrad.left.rows, wgrad.out, plan, gpu,
              [&](const SplitKTarget& target) { launch_fused_sm90(problem, target, plan, gpu); });
}
#endif

void run_on_gpu(const SegmentSum& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  const TensorView& out = problem.out;
  run_split_k(problem.ptr, problem.values.rows, out.slice_rows(0, 1).stacked(out.rows, out.row_stride), plan, gpu,
              [&](const SplitKTarget& target) { launch_column_sums(problem, target, plan, gpu); });
}

void run_on_gpu(const GroupedGemm& problem, Gpu& gpu) {
  const ListPlan plan = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  uint32_t* counter = plan.alone.empty() ? nullptr : zeroed_counters(gpu, plan.alone.size());
  for (const Gemm& gemm : plan.alone) {
    const SegmentGemm one = gemm.as_one_segment();
    const Plan own = plan_for(one, gpu.info);
    own.kernel == Kernel::kWarpSpecialisedSm90 ? launch_ws_sm90(one, own, gpu, counter++) : run_on_gpu(one, gpu);
  }
#endif
#if TILEWRIGHT_CUDA
  for (int layout = 0; layout < kLayouts; ++layout) {
    if (!plan.panels[layout].empty()) launch_cutlass(plan.panels[layout], Layout{layout}, plan.cutlass, gpu);
  }
#endif
  if (!plan.portable) return;
  const GroupedPlan& grouped = *plan.portable;
  const int64_t workspace_bytes = grouped.workspace_bytes;
  const GroupedTable table{
      static_cast<GroupedEntry*>(gpu.upload(grouped.entries.data(), grouped.entries.size() * sizeof(GroupedEntry))),
      static_cast<int>(grouped.entries.size()), grouped.items,
      static_cast<char*>(workspace_bytes > 0 ? gpu.scratch(workspace_bytes) : nullptr)};
  launch_square_tiles(grouped, table, grouped, gpu);
  if (table.partials) add_partials(table, grouped, gpu);
}

}  // namespace tilewright::gemm
