// Runs a quantisation as config.h plans it.
#include "kernels/mxfp8/launchers.cuh"

namespace tilewright::mxfp8 {

void run_on_gpu(const Quantize& given, Gpu& gpu) {
  Job job{};
  Quantize& problem = job.problem = given;
  int64_t parts = 0;
  if (!problem.x.empty()) {
    simplify(problem);
    const Plan plan = plan_for(problem, gpu.info);
    job.covered = plan.covered;
    for (const Output& output : {problem.along_rows, problem.along_cols}) {
      if (output.data.data) (output.transposed ? job.transposed : job.plain) = output.data;
    }
    parts = partial_sum_rows(problem);
    if (parts > 0) job.partial_sums = static_cast<float*>(gpu.scratch(sizeof(float) * parts * problem.extents.cols));
    const int tile_bytes = plan.geometry.rows * plan.geometry.cols * input_bytes(problem.mode, problem.x.dtype);
    job.prefetching_blocks =
        prefetching_blocks(gpu, tile_bytes, resident_blocks(problem.mode, problem.x.dtype, plan.config));
    with_constant<Mode::kPlain, Mode::kSums, Mode::kGated, Mode::kGatedBackward>(
        problem.mode, [&]<Mode kMode>() { launch_quantize<kMode>(job, plan, gpu); });
  }
  add_partial_sums(job.partial_sums, parts, problem.column_sums, gpu);
}

}  // namespace tilewright::mxfp8
