// Runs a cast as config.h plans it.
#include "kernels/fp8/launchers.cuh"

namespace tilewright::fp8 {
namespace {

struct TileKernel {
  const void* function;
  TileSpec spec;

  template <class Job>
  void launch(Job& job, int64_t tiles, Gpu& gpu) const {
    const int tile_bytes = spec.patch_bytes() * spec.geometry.groups * spec.geometry.lanes;
    // A call that may be skipped fetches nothing.
    job.options.prefetching_blocks = job.options.noop ? 0 : prefetching_blocks(gpu, tile_bytes, spec.resident_blocks());
    const auto kernel = reinterpret_cast<void (*)(Job)>(const_cast<void*>(function));
    launch_typed(gpu, pdl_launch(tiles, spec.threads()), kernel, job);
  }
};

TileKernel choose_kernel(const Work& work, int pinned_candidate, Gpu& gpu) {
  const NvrtcUse use = nvrtc_use(gpu.info);
  Plan plan = plan_for(work, gpu.info, use, pinned_candidate);
#if !TILEWRIGHT_HIP
  if (plan.built_in == Plan::kNvrtc) {
    if (const void* function = nvrtc_kernel(gpu, source_of(plan.spec), use == NvrtcUse::kAlways)) {
      return {function, plan.spec};
    }
    plan = plan_for(work, gpu.info, NvrtcUse::kNever);
  }
#endif
  TileKernel kernel{nullptr, plan.spec};
  with_any_element(plan.spec.input,
                   [&]<Element kInput>() { kernel.function = built_in_kernel<kInput>(plan.built_in); });
  return kernel;
}

}  // namespace

void run_on_gpu(const Cast& problem, Gpu& gpu) {
  TileJob job{problem.options, problem.operands};
  auto& [options, operands] = job;
  if (operands.layers == 0 || operands.rows == 0 || operands.cols == 0) {
    if (problem.column_sums) add_partial_sums(nullptr, 0, operands.cols, options.input, problem.column_sums, gpu);
    return;
  }
  simplify(options, operands);
  const Work work(options, {&operands, 1}, false);
  if (const std::optional<RowPlan> plan = row_plan(work)) return launch_rows(job, *plan, gpu);

  const TileKernel kernel = choose_kernel(work, problem.pinned_candidate, gpu);
  const int64_t tiles = work.tiles(kernel.spec.geometry), bytes = workspace_bytes(work);
  if (has_column_sums(options.mode)) {
    options.partial_sums = static_cast<float*>(gpu.scratch(bytes));
    kernel.launch(job, tiles, gpu);
    const int64_t parts = ceil_div(operands.rows, kernel.spec.geometry.rows());
    return add_partial_sums(options.partial_sums, parts, operands.cols, options.input, problem.column_sums, gpu);
  }
  if (bytes > 0) {
    options.scales.maxima = static_cast<uint32_t*>(gpu.scratch(bytes));
    options.scales_t.maxima = options.scales.maxima + operands.layers * operands.rows;
    clear(gpu, options.scales.maxima, bytes);
    TileJob search = job;
    search.options.block = Block::kLineSearch;
    kernel.launch(search, tiles, gpu);
  }
  kernel.launch(job, tiles, gpu);
}

void run_on_gpu(const CastBatch& problem, Gpu& gpu) {
  BatchJob job{};
  job.options = problem.options;
  for (auto next = problem.operands.begin(); next != problem.operands.end();) {
    for (job.count = 0; job.count < BatchJob::kCapacity && next != problem.operands.end(); ++next) {
      if (next->rows > 0 && next->cols > 0) simplify(job.options, job.operands[job.count++] = *next);
    }
    if (job.count == 0) return;
    const TileKernel kernel =
        choose_kernel(Work(job.options, std::span(job.operands, job.count), true), problem.pinned_candidate, gpu);
    int64_t tiles = 0;
    for (int tensor = 0; tensor < job.count; ++tensor) {
      job.first_tile[tensor] = tiles;
      tiles += tile_count(job.operands[tensor], kernel.spec.geometry.rows(), kernel.spec.geometry.cols());
    }
    kernel.launch(job, tiles, gpu);
  }
}

}  // namespace tilewright::fp8
