// Runs each pass as config.h plans it.
#include "kernels/attention/launchers.cuh"

namespace tilewright::attention {
namespace {

Workspace make_workspace(Backward& problem, const BackwardPlan& plan, Gpu& gpu) {
  const Layout& layout = problem.layout;
  float* const accumulator = static_cast<float*>(gpu.scratch(plan.workspace_bytes()));
  const auto accumulator_at = [&](float* data, int heads, int rows) {
    const int64_t slab_rows = int64_t{layout.batch} * heads * rows;
    return GlobalAccumulator{data, heads, rows, slab_rows, round_up(slab_rows, kSlabRowMultiple) * kSlabCols};
  };
  Workspace workspace{};
  workspace.dkv_accumulator = accumulator_at(accumulator, layout.key_heads, layout.key_rows);
  workspace.dq_accumulator = accumulator_at(accumulator + plan.dkv_accumulator, layout.query_heads, layout.query_rows);
  workspace.claimed = reinterpret_cast<uint32_t*>(workspace.dq_accumulator.data + plan.dq_accumulator);
  workspace.dq_semaphores = plan.dq_semaphores ? workspace.claimed + 2 : nullptr;
  workspace.dkv_semaphores = workspace.claimed + 2 + plan.dq_semaphores;
  workspace.log2_totals = reinterpret_cast<float*>(workspace.dkv_semaphores + plan.dkv_semaphores);
  workspace.deltas = workspace.log2_totals + plan.statistics;

  // The first in order stores where the others add, so only an accumulator without semaphores needs clearing.
  float* const zeros = workspace.dq_accumulator.data + (plan.dq_semaphores ? plan.dq_accumulator : 0);
  clear(gpu, zeros, (workspace.log2_totals - zeros) * sizeof(float));
  workspace.bounds_valid = check_bounds(problem, plan, gpu);
  return workspace;
}

Partials make_partials(const Layout& layout, const Plan& plan, Gpu& gpu) {
  if (plan.splits == 1) return {1, nullptr, nullptr};
  float* const out = static_cast<float*>(gpu.scratch(forward_workspace_bytes(layout, plan)));
  return {plan.splits, out, out + layout.statistics() * plan.splits * layout.value_dim};
}

void launch_items(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
#if TILEWRIGHT_HOPPER
  if (plan.adds_by_tma()) return launch_backward_sm90(problem, plan, workspace, gpu);
  if (plan.two_passes()) {
    launch_grad_keys_sm90(problem, plan, workspace, gpu);
    return launch_grad_queries_sm90(problem, grad_queries_plan(problem.layout, plan.dims, gpu.info), workspace, gpu);
  }
#endif
  launch_backward(problem, plan, workspace, gpu);
}

}  // namespace

void run_on_gpu(Forward problem, Gpu& gpu) {
  require_half_precision(problem.layout);
  const Plan plan = forward_plan(problem.layout, gpu.info, problem.in_step);
  const uint32_t* const bounds_valid = problem.in_step ? nullptr : check_bounds(problem, gpu);
#if TILEWRIGHT_HOPPER
  if (plan.kernel == Kernel::kHopper) return launch_forward_sm90(problem, plan, bounds_valid, gpu);
#endif
#if !TILEWRIGHT_HIP
  if (plan.kernel == Kernel::kTwoPasses) return launch_two_passes(problem, plan, bounds_valid, gpu);
#endif
  const Partials partials = make_partials(problem.layout, plan, gpu);
  launch_forward(problem, plan, partials, bounds_valid, gpu);
  if (plan.splits > 1) merge_splits(problem, partials, bounds_valid, gpu);
}

void run_on_gpu(Backward problem, Gpu& gpu) {
  require_half_precision(problem.layout);
  const BackwardPlan plan = backward_plan(problem.layout, problem.deterministic, problem.softcap > 0, gpu.info);
  const Workspace workspace = make_workspace(problem, plan, gpu);
  prepare_statistics(problem, workspace, gpu);
  launch_items(problem, plan, workspace, gpu);
  convert_accumulators(problem, plan, workspace, gpu);
}

}  // namespace tilewright::attention
