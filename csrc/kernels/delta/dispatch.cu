// Runs the delta rule as config.h plans it.
#include "kernels/delta/launchers.cuh"

namespace tilewright::delta {

void run_on_gpu(const DeltaRule& problem, Gpu& gpu) {
  if (!is_chunked(problem)) return launch_recurrent(problem, gpu);
  ChunkJob job{problem, problem.q, problem.k, static_cast<ChunkSummary*>(gpu.scratch(workspace_bytes(problem))),
               ceil_div(problem.tokens(), kChunk)};
  if (problem.normalize) {
    const TensorView& q = problem.q;
    job.q = job.k = TensorView::dense(job.summaries + summary_count(problem), q.dtype, q.rows, q.cols)
                        .stacked(q.layers, q.rows * q.cols * q.bytes());
    job.k.data += normalized_bytes(problem);
  }
  launch_summaries(job, gpu);
  launch_scan(job, gpu);
}

}  // namespace tilewright::delta
