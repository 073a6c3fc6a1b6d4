// Chooses the kernel of a cast: the candidate with the lowest estimated time.
#pragma once

#include <optional>

#include "kernels/fp8/cost.h"
#include "runtime/report.h"
#include "runtime/switches.h"

namespace tilewright::fp8 {

struct Plan {
  static constexpr int kNvrtc = -1;

  TileSpec spec;
  int built_in;  // its index in kBuiltIns, or kNvrtc
  float microseconds;
};

// Calls visit(plan) for each kernel that can do the work: the built-in ones, then NVRTC's.
template <class Visit>
void for_each_candidate(const Work& work, const DeviceInfo& device, NvrtcUse use, Visit&& visit) {
  const auto offer = [&](const TileSpec& spec, int built_in) {
    if (can_run(spec, work)) visit(Plan{spec, built_in, estimate_microseconds(spec, work, device)});
  };
  if (use != NvrtcUse::kAlways) {
    for (int index = 0; index < kBuiltIns.count; ++index) offer(kBuiltIns.specs[index], index);
  }
  constexpr int kFewestWorthACompile = 1 << 16;  // of elements: below that, weighing its kernels takes what they save
  const bool asked = use == NvrtcUse::kAlways || device.overrides.fp8_candidate >= 0;
  if (use == NvrtcUse::kNever || (!asked && work.elements < kFewestWorthACompile)) return;
  const Options& options = work.options;
  const Halo useful{work.alignment.store < kSectorBytes, work.alignment.store_t < kSectorBytes};
  for (const Geometry& geometry : kGeometries) {
    for (const Halo halo : {Halo{}, useful}) {
      const TileSpec spec = make_spec(options.mode, options.input, work.batched, geometry, work.alignment, halo,
                                      static_cast<int>(options.format));
      if (is_possible(spec)) offer(spec, Plan::kNvrtc);
      if (useful == Halo{}) break;
    }
  }
}

inline Plan plan_for(const Work& work, const DeviceInfo& device, NvrtcUse use) {
  const int pinned = device.overrides.fp8_candidate;
  constexpr float kNvrtcGain = 1.02;  // what a compile must promise
  const auto cost = [](const Plan& plan) {
    return plan.microseconds * (plan.built_in == Plan::kNvrtc ? kNvrtcGain : 1);
  };
  std::optional<Plan> chosen;
  int count = 0;
  for_each_candidate(work, device, use, [&](const Plan& plan) {
    if (pinned < 0 ? !chosen || cost(plan) < cost(*chosen) : count == pinned) chosen = plan;
    ++count;
  });
  if (chosen) return *chosen;
  throw std::runtime_error("tilewright: the pinned candidate must be below " + std::to_string(count) + ", got " +
                           std::to_string(pinned));
}

// What runs in place of a kernel that NVRTC has not built.
inline Plan built_in_plan(const Work& work, DeviceInfo device) {
  device.overrides = {};
  return plan_for(work, device, NvrtcUse::kNever);
}

// Whole rows that fit a block's registers are scaled in one pass, by a kernel of their own.
struct RowPlan {
  static constexpr int kRunsPerThread = 4, kRun = 8, kMaxThreads = 1024;

  int threads_per_row;
  int threads;
  int64_t blocks;
};

inline std::optional<RowPlan> row_plan(const Work& work) {
  const Operands& operands = work.operands[0];
  if (work.options.mode != Mode::kBlocks || work.options.block != Block::kLine || work.transposes) return {};
  if (operands.x.layers > 1 || work.alignment.load < 16 || work.alignment.store < RowPlan::kRun) return {};
  const int64_t needed = ceil_div(operands.x.cols, RowPlan::kRunsPerThread * RowPlan::kRun);
  if (needed > RowPlan::kMaxThreads) return {};
  int per_row = 4;  // whose stores fill a sector
  while (per_row < needed) per_row *= 2;
  const int threads = larger(per_row, 256);
  return RowPlan{per_row, threads, ceil_div(operands.x.rows, threads / per_row)};
}

// The partial column sums, or the amax of each line when whole lines take two passes.
inline int64_t workspace_bytes(const Work& work) {
  const TensorView& x = work.operands[0].x;
  const Options& options = work.options;
  if (has_column_sums(options.mode)) return 4 * x.cols * ceil_div(x.rows, kSumming.rows());
  const bool two_passes = options.mode == Mode::kBlocks && options.block == Block::kLine && !row_plan(work);
  return two_passes ? 4 * x.layers * (x.rows + x.cols) : 0;
}

inline void describe(const Work& work, const DeviceInfo& device, Report& report) {
  const auto start = [&](const char* name) {
    report.kernel(name);
    if (work.options.mode != Mode::kMove && (work.stores || work.transposes))
      report.cast(work.options.input, work.options.format);
  };
  if (const std::optional<RowPlan> rows = row_plan(work)) {
    start("built-in rows");
    report.grid(rows->threads / rows->threads_per_row, work.operands[0].x.cols, rows->blocks);
    return;
  }
  const auto add = [&](const Plan& plan) {
    const auto& [mode, input, batched, geometry, widths, halo, format] = plan.spec;
    start(plan.built_in == Plan::kNvrtc ? "nvrtc" : "built-in");
    report.grid(geometry.rows(), geometry.cols(), work.tiles(geometry), workspace_bytes(work));
    report.set("access_bytes", widths.load, ",", widths.store, ",", widths.store_t).set("threads", plan.spec.threads());
    report.set("halo", halo == Halo{} ? "False" : "True").set("estimated_us", plan.microseconds);
    report.set("source", source_of(plan.spec));
  };
  const Plan plan = plan_for(work, device, nvrtc_use(device));
  add(plan);
  report.step = "without NVRTC";
  if (plan.built_in == Plan::kNvrtc) add(built_in_plan(work, device));
}

inline void describe(Cast problem, const DeviceInfo& device, Report& report) {
  if (problem.operands.x.empty()) return void(report.kernel("none"));
  simplify(problem.options, problem.operands);
  describe(Work(problem.options, {&problem.operands, 1}, false), device, report);
}

// Of its first launch.
inline void describe(const CastBatch& problem, const DeviceInfo& device, Report& report) {
  describe(Work(problem.options, batch_from(problem, 0), true), device, report);
}

}  // namespace tilewright::fp8
