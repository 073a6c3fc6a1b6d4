// The GPU path: plans a problem, provides its workspace and launches its kernels.
#include "gemm/launchers.cuh"

namespace tilewright::gemm {
namespace {

template <class Problem>
bool has_no_output(const Problem& problem) {
  return problem.ptr.groups == 0 || problem.out.first.rows == 0 || problem.out.first.cols == 0;
}

template <class... Arguments>
void launch_square_tiles([[maybe_unused]] const Plan& plan, Arguments&... arguments) {
#if !TILEWRIGHT_HIP
  if (plan.kernel == Kernel::kMmaSm80) return launch_mma_sm80(arguments...);
#endif
  launch_tiled(arguments...);
}

// Runs a kernel whose K is each group's rows, then reduces the partials of the groups that were cut.
template <class Problem, class Launch>
void run_split_k(const Problem& problem, int64_t rows, const Plan& plan, Gpu& gpu, Launch&& launch_kernel) {
  const Matrix& out = problem.out.first;
  SplitKTarget target{problem.ptr, plan.partition, rows, problem.out, {}, nullptr};
  if (plan.workspace_bytes > 0) {
    auto* workspace =
        static_cast<char*>(gpu.scratch(plan.workspace_bytes + plan.partition.ranges * sizeof(RowRanges::CutGroup)));
    target.partials = {Matrix::dense(workspace, accumulator_dtype(out.dtype), out.rows, out.cols),
                       partial_elements(out.rows, out.cols)};
    target.cut_groups = reinterpret_cast<RowRanges::CutGroup*>(workspace + plan.workspace_bytes);
  }
  launch_kernel(target);
  if (target.cut_groups) add_partials(target, gpu);
}

}  // namespace

void run_on_gpu(const SegmentGemm& problem, Gpu& gpu) {
  if (problem.out.rows == 0 || problem.out.cols == 0) return;
  const Plan plan = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  if (plan.kernel == Kernel::kResidentSm90) return launch_resident_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kWarpSpecialisedSm90) return launch_ws_sm90(problem, plan, gpu);
  if (plan.kernel == Kernel::kConvertSm90) return launch_convert_sm90(problem, plan, gpu);
#endif
  launch_square_tiles(plan, problem, plan, gpu);
}

void run_on_gpu(const SegmentWgrad& problem, Gpu& gpu) {
  if (has_no_output(problem)) return;
  const Plan plan = plan_for(problem, gpu.info);
  run_split_k(problem, problem.left.rows, plan, gpu, [&](const SplitKTarget& target) {
#if TILEWRIGHT_HOPPER
    if (plan.kernel == Kernel::kWarpSpecialisedSm90) return launch_ws_sm90(problem, target, plan, gpu);
    if (plan.kernel == Kernel::kConvertSm90) return launch_convert_sm90(problem, target, plan, gpu);
#endif
    launch_square_tiles(plan, problem, target, plan, gpu);
  });
}

void run_on_gpu(const SegmentBackward& problem, Gpu& gpu) {
#if TILEWRIGHT_HOPPER
  if (const std::optional<Plan> plan = fused_plan(problem, gpu.info)) {
    return run_split_k(problem.weight_gradient, problem.input_gradient.out.rows, *plan, gpu,
                       [&](const SplitKTarget& target) { launch_fused_sm90(problem, target, *plan, gpu); });
  }
#endif
  run_on_gpu(problem.input_gradient, gpu);
  run_on_gpu(problem.weight_gradient, gpu);
}

void run_on_gpu(const SegmentSum& problem, Gpu& gpu) {
  if (has_no_output(problem)) return;
  const Plan plan = plan_for(problem, gpu.info);
  run_split_k(problem, problem.values.rows, plan, gpu,
              [&](const SplitKTarget& target) { launch_column_sums(problem, target, plan, gpu); });
}

void run_on_gpu(const GroupedGemm& problem, Gpu& gpu) {
  const GroupedPlan grouped = plan_for(problem, gpu.info);
  if (grouped.entries.empty()) return;
  const int64_t workspace_bytes = grouped.plan.workspace_bytes;
  const GroupedTable table{
      static_cast<GroupedEntry*>(gpu.upload(grouped.entries.data(), grouped.entries.size() * sizeof(GroupedEntry))),
      static_cast<int>(grouped.entries.size()), grouped.items,
      static_cast<char*>(workspace_bytes > 0 ? gpu.scratch(workspace_bytes) : nullptr)};
  launch_square_tiles(grouped.plan, table, grouped, gpu);
  if (table.partials) add_partials(table, grouped, gpu);
}

}  // namespace tilewright::gemm
