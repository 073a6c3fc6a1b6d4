// The warp-specialised (WS) mainloop, for 16-bit and FP8 GEMMs whose operands both pass through shared memory.
//
// Tile: up to 256 rows by 128 columns, computed transposed. The columns are wgmma's M, 64 per warpgroup, and the rows
// its N, which can be any multiple of 8: a tile of 200 rows costs 200 rows of work. The two blocks of a cluster take
// neighbouring columns, and each multicasts half of the row operand.
// Warps: one thread per cluster claims work from a counter, and one per block issues TMA loads. Two copier warps add
// with cp.async what TMA cannot fetch, such as gathered rows. Two consumer warpgroups run wgmma and the epilogue.
// Pipeline: 4 to 6 stages of one k-tile, each made of TMA tiles of 64 x 128 bytes.
// Order: one warpgroup walks a tile's K from first to last, and split-K partials are reduced in an order that the sizes
// decide. Which block claims a tile changes no bit.
//
// A Policy says what the work is, where the TMA tiles come from and where the result goes:
//   T, kRowStep, kColsTransposed, kRowsTransposed    the element type, the step of N, the operands' layouts
//   kRaggedK                                         whether a short last k-tile is common enough to trim
//   bool begin()                                     the prologue; false ends the kernel
//   void schedule(scheduler)                            makes Work of each item that it claims
//   col_map, row_map, col_corner(), row_corner()     the operands' TMA tiles
//   void finish(work, accumulator, col, output)      the epilogue
// and may add:
//   kCopied, bool copies()                           what the copiers supply, and whether in this call
//   void copy(work, col, fill)                       calls fill(body) for each k-tile; body(cursor) starts its copies
//   void prefetch(work, col)                         what the epilogue will read
//   void multiply(accumulator, work, cursor, warp)   another mainloop, with kConsumerRegisters
#pragma once

#include "gemm/epilogue/ws_output_sm90.cuh"
#include "gemm/prologue.cuh"

namespace tilewright::gemm {

inline constexpr int kCopierThreads = 64;

enum class Copied { kNothing, kRows, kCols, kExtras };

struct WsStorage {
  static constexpr int kPipelineTmaTiles = 24;
  static constexpr int kMaxStages = 6;

  char tma_tiles[kPipelineTmaTiles][kTmaTileBytes];
  char output[2][2][kTmaTileBytes];  // two per warpgroup
  Pipeline<kMaxStages> pipeline;
  WorkQueue<Work> queue;
};

// Small outputs need fewer TMA tiles a stage and get more stages, which keeps enough bytes in flight. Filling the
// whole pipeline with them would only lengthen the memory system's queues.
struct WsShape {
  int cluster;
  int col_tma_tiles;
  int stage_tma_tiles;
  int stages;
  int cols;
  uint32_t* counter;
  bool cols_read_once = false;
  // Without offsets or a counter, nothing in front of the first loads touches memory. The blocks get that far while
  // the kernel before still ends.
  bool waits_late = false;
  // The kernels around it are other GEMMs of its list, so the next one may take each SM that this one leaves.
  bool in_list = false;

  static WsShape make(const Plan& plan, int64_t max_rows, int64_t cols, uint32_t* counter) {
    const int col_tma_tiles = cols > kTmaTile ? 2 : 1;
    const int stage_tma_tiles = col_tma_tiles + ceil_div(at_most(max_rows, kWsRows), kTmaTile);
    return {plan.cluster,           col_tma_tiles, stage_tma_tiles, stage_tma_tiles > 3 ? 4 : WsStorage::kMaxStages,
            static_cast<int>(cols), counter};
  }

  static WsShape of_gemm(const Plan& plan, int64_t rows, int64_t cols, int groups, Gpu& gpu,
                         uint32_t* cleared = nullptr) {
    const int64_t tiles = most_even_tiles(plan, rows, cols, groups);
    WsShape shape = make(plan, rows, cols, cleared ? cleared : claim_counter(tiles, plan.blocks / plan.cluster, gpu));
    shape.in_list = cleared;
    shape.cols_read_once = has_few_rows(rows, groups);
    return shape;
  }
};

// One warp's place in the pipeline.
struct WsCursor {
  const WsShape& shape;
  WsStorage& storage;
  PipelineState position;

  TW_DEVICE auto* tma_tiles() const { return storage.tma_tiles + position.stage * shape.stage_tma_tiles; }
  TW_DEVICE uint32_t col_tma_tile(int tma_tile) const { return shared_address(tma_tiles()) + tma_tile * kTmaTileBytes; }
  TW_DEVICE uint32_t row_tma_tile(int tma_tile) const { return col_tma_tile(shape.col_tma_tiles + tma_tile); }
  TW_DEVICE void advance() { position.advance(shape.stages); }

  // Each block writes into the other's stages, so both must hear that a stage is free.
  TW_DEVICE void release(int stage) const {
    if constexpr (kWarpArrivals == 1) {
      storage.pipeline.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < shape.cluster);
    } else {
      for (int rank = 0; rank < shape.cluster; ++rank) storage.pipeline.empty[stage].arrive(rank, true);
    }
  }
};

// What a Policy gets unless it says otherwise.
struct WsDefaults {
  static constexpr Copied kCopied = Copied::kNothing;
  static constexpr int kConsumerRegisters = 216;
  static constexpr bool kLongEpilogue = false;

  TW_DEVICE static bool copies() { return false; }
};

template <class Policy>
class WsBlock {
 public:
  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 32 * kConsumerWarps + kWarpgroupThreads;

  TW_DEVICE WsBlock(const Policy& policy, const WsShape& shape, WsStorage& storage)
      : policy_(policy),
        shape_(shape),
        storage_(storage),
        cursor_{shape, storage},
        rank_(cute::block_rank_in_cluster()) {}

  TW_DEVICE void schedule() {
    TileScheduler<Work> scheduler(storage_.queue, shape_.cluster, blockIdx.x / shape_.cluster,
                                  gridDim.x / shape_.cluster, shape_.counter);
    policy_.schedule(scheduler);
    scheduler.send({});
  }

  TW_DEVICE void produce() {
    constexpr int kPrefetchLead = 6;  // k-tiles: time enough for DRAM, and too little for L2 to drop it again
    const int col_tma_tiles = copies(Copied::kCols) ? 0 : shape_.col_tma_tiles;
    for (Work work; receive<false>(storage_.queue, queued_, work);) {
      const int row_tma_tiles = copies(Copied::kRows) ? 0 : ceil_div(work.rows, kTmaTile),
                k_tiles = k_tiles_of<kTileK>(work);
      if (shape_.waits_late) pdl_wait();
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, cursor_.advance()) {
        Barrier& full =
            storage_.pipeline.begin_loads(cursor_.position, (col_tma_tiles + row_tma_tiles) * kTmaTileBytes);
        auto* tma_tiles = cursor_.tma_tiles();
        for (int tma_tile = 0; tma_tile < col_tma_tiles; ++tma_tile) {
          policy_.col_map.load(tma_tiles[tma_tile],
                               policy_.col_corner(work, first_col(work) + tma_tile * kTmaTile, k_tile * kTileK), full,
                               shape_.cols_read_once);
        }
        tma_tiles += shape_.col_tma_tiles;
        for (int tma_tile = rank_; tma_tile < row_tma_tiles; tma_tile += shape_.cluster) {
          const TmaCorner corner = policy_.row_corner(work, tma_tile * kTmaTile, k_tile * kTileK);
          if (shape_.cluster == 1) {
            policy_.row_map.load(tma_tiles[tma_tile], corner, full);
          } else {
            policy_.row_map.load_for_pair(tma_tiles[tma_tile], corner, full);
          }
        }
        if constexpr (requires { &Policy::prefetch; }) {
          if (k_tile == max(k_tiles - kPrefetchLead, 0)) policy_.prefetch(work, first_col(work));
        }
      }
    }
  }

  TW_DEVICE void copy() {
    for (Work work; receive<true>(storage_.queue, queued_, work);) {
      policy_.copy(work, first_col(work), [&](auto&& start_copies) {
        storage_.pipeline.wait_empty(cursor_.position);
        start_copies(cursor_);
        reinterpret_cast<ArrivalBarrier&>(storage_.pipeline.full[cursor_.position.stage]).arrive_after_copies();
        cursor_.advance();
      });
    }
  }

  TW_DEVICE void consume(int warp) {
    WsOutput<T> output{storage_.output, warp};
    // Without columns of its own, the second warpgroup repeats the first's and stores nothing.
    const int col_tma_tile = min(warp / 4, shape_.col_tma_tiles - 1);
    WsAccumulator accumulator = {};
    for (Work work; receive<true>(storage_.queue, queued_, work);) {
      if constexpr (requires { &Policy::multiply; }) {
        policy_.multiply(accumulator, work, cursor_, warp);
      } else {
        multiply_rows<Policy::kRowStep, kWsRows>(accumulator, work, col_tma_tile);
      }
      const int col = first_col(work) + warp / 4 * kTmaTile;
      if (col < shape_.cols) policy_.finish(work, accumulator, col, output);
      __syncwarp();  // tells the compiler that the mainloop may use uniform registers
      if constexpr (Policy::kLongEpilogue) {
#pragma unroll
        for (float& sum : accumulator)
          sum = 0;  // the next wgmma names them, so they would stay in registers throughout
      }
    }
    wait_for_tma_stores<0>();
  }

 private:
  using T = typename Policy::T;
  static constexpr int kTileK = kTileKBytes / sizeof(T);

  TW_DEVICE bool copies(Copied what) const { return Policy::kCopied == what && policy_.copies(); }
  TW_DEVICE int first_col(const Work& work) const { return work.first_col + rank_ * kWsCols; }

  // Finds the narrowest instruction, of kLow to kHigh rows, that covers the work.
  template <int kLow, int kHigh>
  TW_DEVICE void multiply_rows(WsAccumulator& accumulator, const Work& work, int col_tma_tile) {
    if constexpr (kLow == kHigh) {
      multiply<kLow>(accumulator, work, col_tma_tile);
    } else {
      constexpr int kMiddle = (kLow + kHigh) / 2 / Policy::kRowStep * Policy::kRowStep;
      if (work.rows <= kMiddle) {
        multiply_rows<kLow, kMiddle>(accumulator, work, col_tma_tile);
      } else {
        multiply_rows<kMiddle + Policy::kRowStep, kHigh>(accumulator, work, col_tma_tile);
      }
    }
  }

  template <int kRows>
  TW_DEVICE void multiply(WsAccumulator& accumulator, const Work& work, int col_tma_tile) {
    const int k_tiles = k_tiles_of<kTileK>(work);
    const int whole_k_tiles = Policy::kRaggedK ? (work.k + 15) / kTmaTile : k_tiles;
    int previous = 0;
    const auto run_k_tile = [&](int k_tile, auto issue) {
      const SharedOperand<Policy::kColsTransposed> cols(cursor_.col_tma_tile(col_tma_tile));
      const SharedOperand<Policy::kRowsTransposed> rows(cursor_.row_tma_tile(0));
      storage_.pipeline.wait_full(cursor_.position);
      // The copiers write through the generic proxy, and wgmma reads through the asynchronous one.
      if (Policy::kCopied != Copied::kNothing && policy_.copies()) fence_for_async_readers();
      issue([&](int step) { wgmma<T, kRows>(accumulator, cols, rows, step, k_tile + step > 0); });
      if (k_tile > 0) cursor_.release(previous);
      previous = cursor_.position.stage;
      cursor_.advance();
    };

    pin_registers<kRows / 2>(accumulator);
#pragma unroll 1
    for (int k_tile = 0; k_tile < whole_k_tiles; ++k_tile) {
      run_k_tile(k_tile, [](auto run_step) {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) run_step(step);
        wgmma_commit();
        wgmma_wait<1>();
      });
    }
    if (whole_k_tiles < k_tiles) {
      run_k_tile(whole_k_tiles, [&](auto run_step) {
        int step = 0;
#pragma unroll 1
        do {
          wgmma_begin();
          run_step(step);
          wgmma_commit();
        } while (whole_k_tiles * kTmaTile + 16 * ++step < work.k);
        wgmma_wait<1>();
      });
    }
    wgmma_wait<0>();
    pin_registers<kRows / 2>(accumulator);
    cursor_.release(previous);
  }

  const Policy& policy_;
  const WsShape& shape_;
  WsStorage& storage_;
  WsCursor cursor_;
  int rank_;
  PipelineState queued_;
};

TW_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <class Policy>
__global__ void __launch_bounds__(WsBlock<Policy>::kThreads, 1)
    ws_kernel(const __grid_constant__ Policy policy, const __grid_constant__ WsShape shape) {
  constexpr int kConsumerWarps = WsBlock<Policy>::kConsumerWarps;
  WsStorage& storage = aligned_shared<WsStorage>();
  if (threadIdx.x == 0) {
    policy.col_map.prefetch();
    policy.row_map.prefetch();
    if constexpr (requires { policy.out_map; }) policy.out_map.prefetch();
    const int copiers = policy.copies() ? kCopierThreads : 0;
    storage.pipeline.initialise(kConsumerWarps * shape.cluster, 1 + copiers);
    storage.queue.initialise((kConsumerWarps + 1 + copiers / 32) * shape.cluster);
  }
  // With a counter, the kernel before is the one that clears it or an unrelated GEMM, and only the scheduler need wait.
  if (!shape.counter || shape.in_list) pdl_launch_dependents();
  if (!shape.counter && !shape.waits_late) pdl_wait();
  if (!policy.begin()) return;
  sync_cluster();

  // Neither block may leave while the other can still signal its barriers, hence the last line of each
  // branch.
  WsBlock<Policy> block(policy, shape, storage);
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<504 - 2 * Policy::kConsumerRegisters>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kConsumerWarps + 1) {
      if (cute::block_rank_in_cluster() == 0 && cute::elect_one_sync()) block.schedule();
    } else if constexpr (Policy::kCopied != Copied::kNothing) {
      if (policy.copies()) block.copy();
    }
    __syncwarp();
    sync_cluster();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Policy::kConsumerRegisters>();
    block.consume(warp);
    sync_cluster();
  }
}

template <class Policy>
void launch_ws(const Policy& policy, const WsShape& shape, const Plan& plan, Gpu& gpu) {
  LaunchShape launch_shape =
      queue_launch_shape<WsStorage>(plan.blocks, WsBlock<Policy>::kThreads, plan.cluster, shape.counter);
  launch_shape.pdl = true;
  launch<ws_kernel<Policy>>(gpu, launch_shape, policy, shape);
}

}  // namespace tilewright::gemm
