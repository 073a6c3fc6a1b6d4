// A small kernel on each tile type that needs Hopper.
#include "harness.cuh"
#include "tile/tile_scheduler_sm90.cuh"

constexpr int kStages = 3, kConsumerWarps = 2, kThreads = 32 * (kConsumerWarps + 1);

// The last warp passes each row of `a` through the stages, and each other warp copies it to its layer of `out`.
__global__ void pass_rows(Views views) {
  auto& pipeline = aligned_shared<Pipeline<kStages>>();
  __shared__ float stages[kStages][32];
  if (threadIdx.x == 0) pipeline.initialise(kConsumerWarps);
  __syncthreads();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  PipelineState at;
  for (int row = 0; row < views.a.rows; ++row, at.advance(kStages)) {
    if (warp == kConsumerWarps) {
      pipeline.wait_empty(at);
      stages[at.stage][lane] = element<float>(views.a, row, lane);
      __syncwarp();
      pipeline.arrive_full(at);
    } else {
      pipeline.wait_full(at);
      __nanosleep(row % 7 * warp * 500);  // so that the producer runs as far ahead as it may
      element<float>(views.out, warp, row, lane) = stages[at.stage][lane];
      __syncwarp();
      pipeline.arrive_empty(at);
    }
  }
}
EXPORT(pipeline, 1, kThreads, pass_rows)

// `a` is the counter. Each consumer warp counts in its row of `out` how often it gets each item.
__global__ void __cluster_dims__(1) count_items(Views views) {
  auto& queue = aligned_shared<WorkQueue<int4>>();
  if (threadIdx.x == 0) queue.initialise(kConsumerWarps);
  __syncthreads();
  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    PipelineState position;
    for (int4 work; (work = queue.receive<true>(position)).y;) {
      if (threadIdx.x % 32 == 0) atomicAdd(&element<float>(views.out, warp, work.x), 1.f);
    }
  } else if (threadIdx.x % 32 == 0) {
    TileScheduler<int4> scheduler(queue, 1, blockIdx.x, gridDim.x, reinterpret_cast<uint32_t*>(views.a.data));
    for (uint32_t item; (item = scheduler.claim()) < views.out.cols;) scheduler.send({static_cast<int>(item), 1});
    scheduler.send({});
  }
  __syncthreads();
}
EXPORT(schedule, 7, kThreads, count_items)
