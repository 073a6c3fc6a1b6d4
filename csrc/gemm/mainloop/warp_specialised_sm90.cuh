// The warp-specialised mainloop for 16-bit products in which both operands pass through shared memory.
//
// A block computes up to 256 rows by 128 columns of an output, as the transposed product: the columns are
// wgmma's M, 64 per warpgroup, and the rows its N. N can be any multiple of 8, so a tile of 200 rows costs
// 200 rows of work. The two blocks of a cluster take neighbouring columns and each loads half of the row
// operand for both.
//
//   scheduler (one thread per cluster)  claims work from a counter and sends it to both blocks
//   producer (one thread per block)     fills a ring of stages, in boxes of 64 x 64
//   copiers (two warps)                 add what the copy engine cannot fetch, such as scattered rows
//   consumers (two warpgroups)          multiply, then store through shared memory
//
// A Policy says what the work is, where the boxes come from and where the result goes:
//   T, kRowStep, kColsTransposed, kRowsTransposed   the element type, the step of N, the operands' layouts
//   kRaggedDepth                                    whether a short last chunk is common enough to trim
//   bool begin()                                    the prologue; false ends the kernel
//   void schedule(sender)                           turns each item that it claims into Work
//   col_map, row_map, col_corner(), row_corner()    the operands' boxes
//   void finish(work, sums, col, output)            the epilogue
// and may add:
//   kCopied, bool copies()                          what the copiers supply, and whether in this call
//   void copy(work, col, fill)                      calls fill(body) for each chunk; body(stage) starts its copies
//   void prefetch(work, col)                        what the epilogue will read
//   void multiply(sums, work, ring, warp)           another mainloop, with kConsumerRegisters
#pragma once

#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {

inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kChunkBytes;

inline constexpr int kCopierThreads = 64;

enum class Copied { kNothing, kRows, kCols, kExtras };

using StreamSums = float[kStreamRows / 2];

struct StreamStorage {
  static constexpr int kRingBoxes = 24;
  static constexpr int kMaxStages = 6;

  char boxes[kRingBoxes][kBoxBytes];
  char output[2][2][kBoxBytes];  // two per warpgroup
  RingBarriers<kMaxStages> ring;
  WorkQueue<Work> queue;
};

// Small outputs need fewer boxes a stage and get more stages, which keeps enough bytes in flight. Filling the
// whole ring with them would only lengthen the memory system's queues.
struct StreamShape {
  int cluster;
  int col_boxes;
  int stage_boxes;
  int stages;
  int cols;
  uint32_t* counter;
  bool cols_read_once = false;

  static StreamShape make(const Plan& plan, int64_t max_rows, int64_t cols, uint32_t* counter) {
    const int col_boxes = cols > kBox ? 2 : 1;
    const int stage_boxes = col_boxes + ceil_div(at_most(max_rows, kStreamRows), kBox);
    return {plan.cluster,           col_boxes, stage_boxes, stage_boxes > 3 ? 4 : StreamStorage::kMaxStages,
            static_cast<int>(cols), counter};
  }

  static StreamShape of_product(const Plan& plan, int64_t rows, int64_t cols, int groups, Gpu& gpu) {
    const int64_t tiles = most_even_tiles(plan, rows, cols, groups);
    StreamShape shape = make(plan, rows, cols, claim_counter(tiles, plan.blocks / plan.cluster, gpu));
    shape.cols_read_once = has_few_rows(rows, groups);
    return shape;
  }
};

// One warp's walk round the stages.
struct StreamRing {
  const StreamShape& shape;
  StreamStorage& storage;
  RingPosition position;

  TW_DEVICE auto* boxes() const { return storage.boxes + position.stage * shape.stage_boxes; }
  TW_DEVICE uint32_t col_box(int box) const { return shared_address(boxes()) + box * kBoxBytes; }
  TW_DEVICE uint32_t row_box(int box) const { return col_box(shape.col_boxes + box); }
  TW_DEVICE void advance() { position.advance(shape.stages); }

  // Each block writes into the other's stages, so both must hear that a stage is free.
  TW_DEVICE void release(int stage) const {
    if constexpr (kWarpArrivals == 1) {
      storage.ring.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < shape.cluster);
    } else {
      for (int rank = 0; rank < shape.cluster; ++rank) storage.ring.empty[stage].arrive(rank, true);
    }
  }
};

// One warpgroup's way out for its 64 columns: transposed into boxes in shared memory, which the copy engine
// stores.
template <class T>
struct StreamOutput {
  static constexpr int kBoxWords = kBox / 4;

  char (&boxes)[2][2][kBoxBytes];  // by warpgroup
  int warp;
  int next = 0;

  // The column, within the warpgroup's, that this thread's sums 4 * j + 2 * half + e belong to.
  TW_DEVICE int col_of(int half) const { return warp % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

  // Rounds convert(sum, half) of one box's sums.
  template <class Convert>
  TW_DEVICE static void round(const float* sums, uint32_t* words, Convert convert) {
#pragma unroll
    for (int word = 0; word < kBoxWords; ++word)
      words[word] =
          narrow_pair<kElementOf<T>>(convert(sums[2 * word], word % 2), convert(sums[2 * word + 1], word % 2));
  }

  // Writes them to the next box, whose lines are the rows or, with kColumnLines, the columns. Returns its index.
  template <bool kColumnLines = false>
  TW_DEVICE int stage(const uint32_t* words) {
    const int lane = threadIdx.x % 32;
    const uint32_t box = shared_address(boxes[warp / 4][next]);
#pragma unroll
    for (int row = 0; row < kBox; row += 16) {
      const uint32_t four[] = {words[row / 4], words[row / 4 + 1], words[row / 4 + 2], words[row / 4 + 3]};
      if constexpr (kColumnLines) {
        store_matrices(box + swizzled(warp % 4 * 16 + lane % 16, row / 8 + lane / 16), four);
      } else {
        store_matrices_transposed(box + swizzled(row + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2), four);
      }
    }
    next ^= 1;
    return next ^ 1;
  }

  TW_DEVICE void sync_warpgroup() const { sync_threads(1 + warp / 4, kWarpgroupThreads); }

  // Stores convert(sum, half) of the first `rows` rows. corner(row) places the box that starts at that row.
  template <bool kColumnLines = false, class Convert, class Corner>
  TW_DEVICE void store(const StreamSums& sums, int rows, const TensorMap& map, Convert convert, Corner corner) {
    const bool leader = threadIdx.x % kWarpgroupThreads == 0;
#pragma unroll
    for (int row = 0; row < kStreamRows; row += kBox) {
      if (row >= rows) break;
      if (leader) wait_for_box_stores<1>();
      sync_warpgroup();
      uint32_t words[kBoxWords];
      round(sums + row / 2, words, convert);
      const int box = stage<kColumnLines>(words);
      fence_for_async_readers();
      sync_warpgroup();
      if (leader) map.store(boxes[warp / 4][box], corner(row));
    }
  }
};

// What a Policy gets unless it says otherwise.
struct StreamDefaults {
  static constexpr Copied kCopied = Copied::kNothing;
  static constexpr int kConsumerRegisters = 216;
  static constexpr bool kLongEpilogue = false;

  TW_DEVICE static bool copies() { return false; }
};

template <class Policy>
class StreamBlock {
 public:
  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 32 * kConsumerWarps + kWarpgroupThreads;

  TW_DEVICE StreamBlock(const Policy& policy, const StreamShape& shape, StreamStorage& storage)
      : policy_(policy),
        shape_(shape),
        storage_(storage),
        ring_{shape, storage},
        rank_(cute::block_rank_in_cluster()) {}

  TW_DEVICE void schedule() {
    WorkSender<Work> sender(storage_.queue, shape_.cluster, blockIdx.x / shape_.cluster, gridDim.x / shape_.cluster,
                            shape_.counter);
    policy_.schedule(sender);
    sender.send({});
  }

  TW_DEVICE void produce() {
    constexpr int kPrefetchLead = 6;  // chunks: time enough for DRAM, and too little for L2 to drop it again
    const int col_boxes = copies(Copied::kCols) ? 0 : shape_.col_boxes;
    for (Work work; receive<false>(storage_.queue, queued_, work);) {
      const int row_boxes = copies(Copied::kRows) ? 0 : ceil_div(work.rows, kBox), chunks = chunks_of<kBox>(work);
      for (int chunk = 0; chunk < chunks; ++chunk, ring_.advance()) {
        Barrier& full = storage_.ring.begin_loads(ring_.position, (col_boxes + row_boxes) * kBoxBytes);
        auto* boxes = ring_.boxes();
        for (int box = 0; box < col_boxes; ++box) {
          policy_.col_map.load(boxes[box], policy_.col_corner(work, first_col(work) + box * kBox, chunk * kBox), full,
                               shape_.cols_read_once);
        }
        boxes += shape_.col_boxes;
        for (int box = rank_; box < row_boxes; box += shape_.cluster) {
          const BoxCorner corner = policy_.row_corner(work, box * kBox, chunk * kBox);
          if (shape_.cluster == 1) {
            policy_.row_map.load(boxes[box], corner, full);
          } else {
            policy_.row_map.load_for_pair(boxes[box], corner, full);
          }
        }
        if constexpr (requires { &Policy::prefetch; }) {
          if (chunk == max(chunks - kPrefetchLead, 0)) policy_.prefetch(work, first_col(work));
        }
      }
    }
  }

  TW_DEVICE void copy() {
    for (Work work; receive<true>(storage_.queue, queued_, work);) {
      policy_.copy(work, first_col(work), [&](auto&& start_copies) {
        storage_.ring.wait_empty(ring_.position);
        start_copies(ring_);
        reinterpret_cast<ArrivalBarrier&>(storage_.ring.full[ring_.position.stage]).arrive_after_copies();
        ring_.advance();
      });
    }
  }

  TW_DEVICE void consume(int warp) {
    StreamOutput<T> output{storage_.output, warp};
    // Without columns of its own, the second warpgroup repeats the first's and stores nothing.
    const int col_box = min(warp / 4, shape_.col_boxes - 1);
    StreamSums sums = {};
    for (Work work; receive<true>(storage_.queue, queued_, work);) {
      if constexpr (requires { &Policy::multiply; }) {
        policy_.multiply(sums, work, ring_, warp);
      } else {
        multiply_rows<Policy::kRowStep, kStreamRows>(sums, work, col_box);
      }
      const int col = first_col(work) + warp / 4 * kBox;
      if (col < shape_.cols) policy_.finish(work, sums, col, output);
      if constexpr (Policy::kLongEpilogue) {
#pragma unroll
        for (float& sum : sums) sum = 0;  // the next wgmma names them, so they would stay in registers throughout
      }
    }
    wait_for_box_stores<0>();
  }

 private:
  using T = typename Policy::T;

  TW_DEVICE bool copies(Copied what) const { return Policy::kCopied == what && policy_.copies(); }
  TW_DEVICE int first_col(const Work& work) const { return work.first_col + rank_ * kStreamCols; }

  // Finds the narrowest instruction, of kLow to kHigh rows, that covers the work.
  template <int kLow, int kHigh>
  TW_DEVICE void multiply_rows(StreamSums& sums, const Work& work, int col_box) {
    if constexpr (kLow == kHigh) {
      multiply<kLow>(sums, work, col_box);
    } else {
      constexpr int kMiddle = (kLow + kHigh) / 2 / Policy::kRowStep * Policy::kRowStep;
      if (work.rows <= kMiddle) {
        multiply_rows<kLow, kMiddle>(sums, work, col_box);
      } else {
        multiply_rows<kMiddle + Policy::kRowStep, kHigh>(sums, work, col_box);
      }
    }
  }

  template <int kRows>
  TW_DEVICE void multiply(StreamSums& sums, const Work& work, int col_box) {
    const int chunks = chunks_of<kBox>(work);
    const int whole_chunks = Policy::kRaggedDepth ? (work.depth + 15) / kBox : chunks;
    int previous = 0;
    const auto run_chunk = [&](int chunk, auto issue) {
      const SharedOperand<Policy::kColsTransposed> cols(ring_.col_box(col_box));
      const SharedOperand<Policy::kRowsTransposed> rows(ring_.row_box(0));
      storage_.ring.wait_full(ring_.position);
      // The copiers write through the generic proxy, and wgmma reads through the asynchronous one.
      if (Policy::kCopied != Copied::kNothing && policy_.copies()) fence_for_async_readers();
      issue([&](int step) { wgmma<T, kRows>(sums, cols, rows, step, chunk + step > 0); });
      if (chunk > 0) ring_.release(previous);
      previous = ring_.position.stage;
      ring_.advance();
    };

    pin_registers<kRows / 2>(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < whole_chunks; ++chunk) {
      run_chunk(chunk, [](auto run_step) {
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) run_step(step);
        wgmma_commit();
        wgmma_wait<1>();
      });
    }
    if (whole_chunks < chunks) {
      run_chunk(whole_chunks, [&](auto run_step) {
        int step = 0;
#pragma unroll 1
        do {
          wgmma_begin();
          run_step(step);
          wgmma_commit();
        } while (whole_chunks * kBox + 16 * ++step < work.depth);
        wgmma_wait<1>();
      });
    }
    wgmma_wait<0>();
    pin_registers<kRows / 2>(sums);
    ring_.release(previous);
  }

  const Policy& policy_;
  const StreamShape& shape_;
  StreamStorage& storage_;
  StreamRing ring_;
  int rank_;
  RingPosition queued_;
};

TW_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <class Policy>
__global__ void __launch_bounds__(StreamBlock<Policy>::kThreads, 1)
    stream_kernel(const __grid_constant__ Policy policy, const __grid_constant__ StreamShape shape) {
  constexpr int kConsumerWarps = StreamBlock<Policy>::kConsumerWarps;
  StreamStorage& storage = aligned_shared<StreamStorage>();
  if (threadIdx.x == 0) {
    policy.col_map.prefetch();
    policy.row_map.prefetch();
    const int copiers = policy.copies() ? kCopierThreads : 0;
    storage.ring.initialise(kConsumerWarps * shape.cluster, 1 + copiers);
    storage.queue.initialise((kConsumerWarps + 1 + copiers / 32) * shape.cluster);
  }
  if (!policy.begin()) return;
  sync_cluster();

  // Neither block may leave while the other can still signal its barriers, hence the last line of each
  // branch.
  StreamBlock<Policy> block(policy, shape, storage);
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
void launch_stream(const Policy& policy, const StreamShape& shape, const Plan& plan, Gpu& gpu) {
  launch<stream_kernel<Policy>>(
      gpu, queue_launch_shape<StreamStorage>(plan.blocks, StreamBlock<Policy>::kThreads, plan.cluster, shape.counter),
      policy, shape);
}

}  // namespace tilewright::gemm
