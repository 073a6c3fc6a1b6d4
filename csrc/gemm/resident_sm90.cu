// Segment GEMMs with small weights, at the speed of memory.
//
// Tile: 128 rows by one panel of up to 128 columns, whose weights stay in shared memory while the group lasts.
// Warps: one thread claims ranges of rows, and one issues TMA loads. Two consumer warpgroups load the weights, run
// wgmma on 64 rows each, and store from their registers.
// Pipeline: one k-tile of the rows a stage, in the shared memory that the weights leave.
// Order: one warpgroup walks the whole of K, so it does not matter which block claims a range.
// On an H100 the shared mainloops take up to 1.2 times as long in 16 bits, and 1.6 to 2.2 times in float32.
#include "gemm/mainloop/resident_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kStageBytes = kResidentRows * kTileKBytes;
constexpr int kSlots = 14;

struct Storage {
  char slots[kSlots][kStageBytes];  // the pipeline, then the weights
  Pipeline<kSlots> pipeline;
  WorkQueue<Work> queue;
};

struct Parameters {
  TensorMap rows;
  SegmentGemm problem;
  Partition partition;
  uint32_t* counter;
  int panels;
  int k_tiles;
  int stages;
  int panel_cols;
};

template <Math kMath, int kCols>
TW_DEVICE void consume(const Parameters& parameters, Storage& storage, int warp) {
  const SegmentGemm& problem = parameters.problem;
  const int first_col = blockIdx.x % parameters.panels * parameters.panel_cols;
  const int cols = at_most(problem.out.cols - first_col, parameters.panel_cols);
  ResidentGemm<kMath, kCols, kConsumerThreads> gemm(storage.slots[parameters.stages], parameters.k_tiles);
  PipelineState queued, position;
  for (Work work; receive<true>(storage.queue, queued, work);) {
    gemm.use_weights(work.group, problem.weights[work.group].slice_cols(first_col, cols));
    for (int row = work.first_row, end = row + work.rows; row < end; row += kResidentRows) {
      gemm.run(
          warp, problem.bias.slice_rows(work.group, 1).slice_cols(first_col, cols),
          problem.out.slice_rows(row, end - row).slice_cols(first_col, cols),
          [&](int) {
            storage.pipeline.wait_full(position);
            return shared_address(storage.slots[position.stage]);
          },
          [&](int) {
            storage.pipeline.arrive_empty(position);
            position.advance(parameters.stages);
          });
    }
  }
}

TW_DEVICE void schedule(const Parameters& parameters, Storage& storage) {
  const int panels = parameters.panels;
  const RowRanges ranges(parameters.problem.ptr, parameters.partition);
  TileScheduler<Work> scheduler(storage.queue, 1, blockIdx.x / panels, gridDim.x / panels, parameters.counter);
  for (uint32_t range; (range = scheduler.claim()) < parameters.partition.ranges;) {
    ranges.for_each_piece(range, [&](const Piece& piece) {
      if (piece.rows == 0) return;
      scheduler.send(
          {.group = piece.group, .first_row = static_cast<int>(piece.begin), .rows = static_cast<int>(piece.rows)});
    });
  }
  scheduler.send({});
}

TW_DEVICE void produce(const Parameters& parameters, Storage& storage, int tile_k) {
  PipelineState position, queued;
  WeightPrefetcher prefetcher;
  for (Work work; receive<false>(storage.queue, queued, work);) {
    prefetcher.prefetch(parameters.problem.weights, work.group, blockIdx.x % parameters.panels, parameters.panels);
    for (int row = work.first_row, end = row + work.rows; row < end; row += kResidentRows) {
      for (int k_tile = 0; k_tile < parameters.k_tiles; ++k_tile, position.advance(parameters.stages)) {
        Barrier& full = storage.pipeline.begin_loads(position, kStageBytes);
        parameters.rows.load(storage.slots[position.stage], ragged_corner(k_tile * tile_k, row, end - row), full);
      }
    }
  }
}

template <Math kMath, int kCols>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    resident_kernel(const __grid_constant__ Parameters parameters) {
  Storage& storage = aligned_shared<Storage>();
  if (threadIdx.x == kConsumerThreads) {
    parameters.rows.prefetch();
    storage.pipeline.initialise(kConsumerWarps);
    storage.queue.initialise(kConsumerWarps + 1);
  }
  if (!begin_gemm(parameters.problem.ptr, parameters.problem.out)) return;

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) produce(parameters, storage, kTileKBytes / sizeof(ElementOf<kMath>));
    } else if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
      schedule(parameters, storage);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<kMath, kCols>(parameters, storage, warp);
  }
}

}  // namespace

void launch_resident_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const TensorView& weights = problem.weights;
  const int bytes = weights.bytes();
  const int panels = ceil_div(weights.cols, plan.tile_cols), k_tiles = ceil_div(weights.rows * bytes, kTileKBytes);
  const Parameters parameters{
      .rows = TensorMap::ragged(problem.inputs, kResidentRows),
      .problem = problem,
      .partition = plan.partition,
      .counter = claim_counter(plan.partition.ranges, plan.blocks / panels, gpu),
      .panels = panels,
      .k_tiles = k_tiles,
      .stages = kSlots - ceil_div(resident_weight_bytes(plan.math, k_tiles, plan.tile_cols), kStageBytes),
      // Equal panels advance together.
      .panel_cols = static_cast<int>(round_up(ceil_div(weights.cols, panels), 16))};
  const LaunchShape shape =
      queue_launch_shape<Storage>(plan.blocks, kConsumerThreads + kWarpgroupThreads, 1, parameters.counter);
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    with_constant<32, 64, 128>(plan.tile_cols,
                               [&]<int kCols>() { launch<resident_kernel<kMath, kCols>>(gpu, shape, parameters); });
  });
}

}  // namespace tilewright::gemm
