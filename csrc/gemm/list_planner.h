// How the GEMMs of a list are shared out: to launches of their own, to CUTLASS, with one launch for each layout, and
// the rest to the portable kernel.
#pragma once

#include <array>

#include "gemm/planner.h"

namespace tilewright::gemm {

// One GEMM of a grouped call. Its work items are tiles times parts; several parts are split-K.
struct GroupedEntry {
  Gemm gemm;
  int64_t first_item;
  int64_t parts;
  int64_t part_k;
  int64_t first_partial;  // in bytes
};

struct GroupedPlan : Plan {
  std::vector<GroupedEntry> entries;
  int64_t items = 0;
  // The layout that most of the work has. GEMMs in another take the slower, strided loads.
  bool a_transposed = false;
  bool b_transposed = false;
};

inline GroupedPlan portable_plan(const GroupedGemm& problem, const DeviceInfo& device) {
  double work = 0, wide_work = 0, a_transposed_work = 0, b_transposed_work = 0;
  for (const auto& [a, b, bias, out] : problem.gemms) {
    const double share = static_cast<double>(a.rows) * b.cols * a.cols;
    work += share;
    if (a.rows > 64 && b.cols > 64) wide_work += share;
    if (a.is_transposed()) a_transposed_work += share;
    if (b.is_transposed()) b_transposed_work += share;
  }
  const DType dtype = problem.gemms[0].a.dtype;
  // Large tiles pay once every SM gets a few steps of one.
  const bool large = wide_work > work / 2 && work > 128.0 * 128 * 256 * device.sm_count;
  GroupedPlan grouped{tiled_plan(choose_math(dtype, problem.allow_tf32), large ? 128 : 64, device), {}};
  Plan& plan = grouped;
  grouped.a_transposed = a_transposed_work > work / 2;
  grouped.b_transposed = !grouped.a_transposed && b_transposed_work > work / 2;

  // No item is longer than a block's fair share. The parts then number at most twice the blocks.
  int64_t total_k = 0, partials = 0;
  for (const auto& [a, b, bias, out] : problem.gemms) total_k += output_tiles(plan, a.rows, b.cols) * a.cols;
  const int64_t max_k = std::max<int64_t>(512, ceil_div(total_k, plan.blocks));
  for (const Gemm& gemm : problem.gemms) {
    const int64_t tiles = output_tiles(plan, gemm.a.rows, gemm.b.cols), k = std::max<int64_t>(gemm.a.cols, 1);
    if (tiles == 0) continue;
    const int64_t part_k = round_up(ceil_div(k, ceil_div(k, max_k)), 64);
    const int64_t parts = ceil_div(k, part_k);
    grouped.entries.push_back({gemm, grouped.items, parts, part_k, partials});
    grouped.items += tiles * parts;
    if (parts > 1) partials += parts * partial_bytes(gemm.a.rows, gemm.b.cols, dtype);
  }
  plan.blocks = std::min(plan.blocks, grouped.items);
  plan.workspace_bytes = partials;
  return grouped;
}

struct ListPlan {
  Plan cutlass = {};
  std::array<std::vector<Gemm>, kLayouts> panels;  // CUTLASS's, by layout
  std::optional<GroupedPlan> portable;
  std::vector<Gemm> alone = {};
};

inline ListPlan plan_for(const GroupedGemm& problem, const DeviceInfo& device) {
  const std::optional<Plan> cutlass = cutlass_kernel(choose_math(problem.gemms[0].a.dtype, problem.allow_tf32), device);
  if (!cutlass) return {{}, {}, portable_plan(problem, device)};

  double tiles = 0, total_k = 0, work = 0, elements = 0;
  for (const auto& [a, b, bias, out] : problem.gemms) {
    tiles += output_tiles(*cutlass, a.rows, b.cols);
    work += static_cast<double>(a.rows) * a.cols * b.cols;
    elements += static_cast<double>(a.rows) * (a.cols + b.cols);
    total_k += static_cast<double>(output_tiles(*cutlass, a.rows, b.cols)) * a.cols;
  }
  // CUTLASS does not split K, so a tile may be no longer than two fair shares of a block.
  const double max_k = device.overrides.cutlass == 1 ? INFINITY : std::max(2048.0, 2 * total_k / cutlass->blocks);
  // Where the GEMMs fill the GPU several times each, launches cost little, and Hopper's other kernels are the faster
  // if memory bounds them. Intensity is the multiply-adds for each element moved.
  constexpr int kMostIntensity = 256, kMostAlone = 1024;  // the counters that one kernel clears
  const bool large = cutlass->kernel == Kernel::kCutlassSm90 && cutlass->math != Math::kFloat64 &&
                     device.overrides.cutlass != 1 && tiles >= 3.0 * device.sm_count * problem.gemms.size() &&
                     work < kMostIntensity * elements && problem.gemms.size() <= kMostAlone;
  ListPlan plan{*cutlass, {}, {}};
  GroupedGemm rest{{}, problem.allow_tf32};
  for (const Gemm& gemm : problem.gemms) {
    const std::optional<Layout> layout = cutlass_layout(gemm);
    if (large && gemm.a.cols <= max_k && hopper_takes(gemm.as_one_segment(), device)) {
      plan.alone.push_back(gemm);
    } else if (layout && gemm.a.cols <= max_k && tiles < kMaxIndices &&
               cutlass_pays(*cutlass, gemm.a.rows, gemm.a.cols, gemm.b.cols, tiles, device)) {
      for (int panel = 0; panel < panels_of(gemm.b.cols); ++panel)
        plan.panels[static_cast<int>(*layout)].push_back(panel_of(gemm, panel));
    } else if (!gemm.out.empty()) {
      rest.gemms.push_back(gemm);
    }
  }
  if (!rest.gemms.empty()) plan.portable = portable_plan(rest, device);
  return plan;
}

inline void describe(const GroupedGemm& problem, const DeviceInfo& device, Report& report) {
  const ListPlan plan = plan_for(problem, device);
  if (!plan.alone.empty()) return describe(plan.alone[0].as_one_segment(), device, report);
  describe(std::ranges::all_of(plan.panels, std::ranges::empty) ? *plan.portable : plan.cutlass, report);
}

}  // namespace tilewright::gemm
