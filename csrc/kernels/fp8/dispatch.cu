// Runs a cast as config.h plans it.
#include <map>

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

// All that the plan for one tensor depends on.
using PlanKey = std::array<int64_t, 15>;

PlanKey plan_key(const Work& work, const Gpu& gpu, NvrtcUse use) {
  const auto& [load, store, store_t] = work.alignment;
  const Options& options = work.options;
  const TensorView& x = work.operands[0].x;
  return {x.rows,
          x.cols,
          x.layers,
          load,
          store,
          store_t,
          work.stores,
          work.transposes,
          int(options.mode),
          int(options.input),
          int(options.format),
          int(options.block),
          gpu.index,
          int(use),
          gpu.info.overrides.fp8_candidate};
}

TileKernel built_in(const Plan& plan) {
  TileKernel kernel{nullptr, plan.spec};
  with_tile_dtype(plan.spec.input, [&]<DType kInput>() { kernel.function = built_in_kernel<kInput>(plan.built_in); });
  return kernel;
}

// Weighing the candidates can take as long as the launch, and a job repeats its shapes. So choices are remembered.
TileKernel choose_kernel(const Work& work, Gpu& gpu) {
  constexpr size_t kMostRemembered = 1024;
  static thread_local std::map<PlanKey, TileKernel> chosen;
  const NvrtcUse use = nvrtc_use(gpu.info);
  const PlanKey key = plan_key(work, gpu, use);
  if (const auto found = chosen.find(key); !work.batched && found != chosen.end()) return found->second;

  const Plan plan = plan_for(work, gpu.info, use);
  TileKernel kernel = plan.built_in == Plan::kNvrtc ? TileKernel{nullptr, plan.spec} : built_in(plan);
#if !TILEWRIGHT_HIP
  if (!kernel.function) kernel.function = nvrtc_kernel(gpu, source_of(plan.spec), use);
#endif
  if (!kernel.function) return built_in(built_in_plan(work, gpu.info));  // until the compile ends
  if (chosen.size() == kMostRemembered) chosen.clear();
  if (!work.batched) chosen.emplace(key, kernel);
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
