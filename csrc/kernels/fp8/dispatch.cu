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

TileKernel choose_kernel(const Work& work, Gpu& gpu) {
  const NvrtcUse use = nvrtc_use(gpu.info);
  Plan plan = plan_for(work, gpu.info, use);
#if !TILEWRIGHT_HIP
  if (plan.built_in == Plan::kNvrtc) {
    if (const void* function = nvrtc_kernel(gpu, source_of(plan.spec), use)) {
      return {function, plan.spec};
    }
    plan = built_in_plan(work, gpu.info);
  }
#endif
  TileKernel kernel{nullptr, plan.spec};
  with_tile_dtype(plan.spec.input, [&]<DType kInput>() { kernel.function = built_in_kernel<kInput>(plan.built_in); });
  return kernel;
}

}  // namespace

void run_on_gpu(const Cast& problem, Gpu& gpu) {
  TileJob job{problem.options, problem.operands};
  auto& [options, operands] = job;
  if (operands.x.empty()) return add_partial_sums(nullptr, 0, problem.column_sums, gpu);
  simplify(options, operands);
  const Work work(options, {&operands, 1}, false);
  if (const std::optional<RowPlan> plan = row_plan(work)) return launch_rows(job, *plan, gpu);

  const TileKernel kernel = choose_kernel(work, gpu);
  const int64_t tiles = work.tiles(kernel.spec.geometry), bytes = workspace_bytes(work);
  if (has_column_sums(options.mode)) {
    options.partial_sums = static_cast<float*>(gpu.scratch(bytes));
    kernel.launch(job, tiles, gpu);
    const int64_t parts = ceil_div(operands.x.rows, kernel.spec.geometry.rows());
    return add_partial_sums(options.partial_sums, parts, problem.column_sums, gpu);
  }
  if (bytes > 0) {
    options.scales.maxima = static_cast<uint32_t*>(gpu.scratch(bytes));
    options.scales_t.maxima = options.scales.maxima + operands.x.layers * operands.x.rows;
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
  for (int64_t first = 0; first < std::ssize(problem.operands); first += BatchJob::kCapacity) {
    const std::vector<Operands> batch = batch_from(problem, first);
    const TileKernel kernel = choose_kernel(Work(job.options, batch, true), gpu);
    int64_t tiles = job.count = 0;
    for (const auto& [x, out, out_t, scale, amax] : batch) {
      job.first_tile[job.count] = tiles;
      job.entries[job.count++] = {
          x, out.data, out_t.data, {out.row_stride, out.col_stride, out_t.row_stride, out_t.col_stride}, scale, amax};
      tiles += tile_count(x, kernel.spec.geometry.rows(), kernel.spec.geometry.cols());
    }
    kernel.launch(job, tiles, gpu);
  }
}

}  // namespace tilewright::fp8
