// Segment products with small weights, at the speed of memory. Each block takes one panel of columns and works through
// ranges of rows. A producer thread keeps a ring of 128-row stages filled; two warpgroups hold the current group's
// weights in shared memory, multiply 64 rows each, and store from their registers.
#include "gemm/mainloop/resident_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kStageBytes = kResidentRows * kChunkBytes;
constexpr int kSlots = 14;

struct Storage {
  char slots[kSlots][kStageBytes];  // the ring, then the weights
  RingBarriers<kSlots> ring;
  WorkQueue<Work> queue;
};

struct Parameters {
  TensorMap rows;
  SegmentProduct problem;
  Partition partition;
  uint32_t* counter;
  int panels;
  int chunks;
  int stages;
  int panel_cols;
};

template <Math kMath, int kCols>
TW_DEVICE void consume(const Parameters& parameters, Storage& storage, int warp) {
  const SegmentProduct& problem = parameters.problem;
  const int first_col = blockIdx.x % parameters.panels * parameters.panel_cols;
  const int cols = at_most(problem.out.cols - first_col, parameters.panel_cols);
  ResidentProduct<kMath, kCols, kConsumerThreads> product(storage.slots[parameters.stages], parameters.chunks);
  RingPosition queued, position;
  for (Work work; receive<true>(storage.queue, queued, work);) {
    product.use_weights(work.group, problem.weights[work.group].slice_cols(first_col, cols));
    for (int row = work.first_row, end = row + work.rows; row < end; row += kResidentRows) {
      product.run(
          warp, problem.bias.slice_rows(work.group, 1).slice_cols(first_col, cols),
          problem.out.slice_rows(row, end - row).slice_cols(first_col, cols),
          [&](int) {
            storage.ring.wait_full(position);
            return shared_address(storage.slots[position.stage]);
          },
          [&](int) {
            storage.ring.arrive_empty(position);
            position.advance(parameters.stages);
          });
    }
  }
}

TW_DEVICE void schedule(const Parameters& parameters, Storage& storage) {
  const int panels = parameters.panels;
  const RowRanges ranges(parameters.problem.ptr, parameters.partition);
  WorkSender<Work> sender(storage.queue, 1, blockIdx.x / panels, gridDim.x / panels, parameters.counter);
  for (uint32_t range; (range = sender.claim()) < parameters.partition.ranges;) {
    ranges.for_each_piece(range, [&](const Piece& piece) {
      if (piece.rows == 0) return;
      sender.send(
          {.group = piece.group, .first_row = static_cast<int>(piece.begin), .rows = static_cast<int>(piece.rows)});
    });
  }
  sender.send({});
}

TW_DEVICE void produce(const Parameters& parameters, Storage& storage, int chunk_depth) {
  RingPosition position, queued;
  WeightPrefetcher prefetcher;
  for (Work work; receive<false>(storage.queue, queued, work);) {
    prefetcher.prefetch(parameters.problem.weights, work.group, blockIdx.x % parameters.panels, parameters.panels);
    for (int row = work.first_row, end = row + work.rows; row < end; row += kResidentRows) {
      for (int chunk = 0; chunk < parameters.chunks; ++chunk, position.advance(parameters.stages)) {
        Barrier& full = storage.ring.begin_loads(position, kStageBytes);
        parameters.rows.load(storage.slots[position.stage], ragged_corner(chunk * chunk_depth, row, end - row), full);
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
    storage.ring.initialise(kConsumerWarps);
    storage.queue.initialise(kConsumerWarps + 1);
  }
  if (!begin_product(parameters.problem.ptr, parameters.problem.out)) return;

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) produce(parameters, storage, kChunkBytes / sizeof(ElementOf<kMath>));
    } else if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
      schedule(parameters, storage);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume<kMath, kCols>(parameters, storage, warp);
  }
}

}  // namespace

void launch_resident_sm90(const SegmentProduct& problem, const Plan& plan, Gpu& gpu) {
  const Matrix& weights = problem.weights.first;
  const int bytes = element_bytes(weights.dtype);
  const int panels = ceil_div(weights.cols, plan.tile_cols), chunks = ceil_div(weights.rows * bytes, kChunkBytes);
  const Parameters parameters{
      .rows = TensorMap::ragged(problem.inputs, kResidentRows),
      .problem = problem,
      .partition = plan.partition,
      .counter = claim_counter(plan.partition.ranges, plan.blocks / panels, gpu),
      .panels = panels,
      .chunks = chunks,
      .stages = kSlots - ceil_div(resident_weight_bytes(plan.math, chunks, plan.tile_cols), kStageBytes),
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
