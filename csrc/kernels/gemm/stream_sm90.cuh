// The warp-specialised mainloop for 16-bit products in which both operands pass through shared memory.
//
// A block computes up to 256 rows by 128 columns of an output, as the transposed product: the columns are
// wgmma's M, 64 per warpgroup, and the rows its N. N can be any multiple of 8, so a tile of 200 rows costs
// 200 rows of work. The two blocks of a cluster take neighbouring columns and each loads half of the row
// operand for both.
//
//   scheduler (one thread per cluster)  claims work from a counter and sends it to both blocks
//   producer (one thread per block)     fills a ring of stages, in boxes of 64 x 64
//   consumers (two warpgroups)          multiply, then store through shared memory
//
// A Policy says what the work is, where the boxes come from and where the result goes:
//   T, kRowStep, kColsTransposed, kRowsTransposed   the element type, the step of N, the operands' layouts
//   kRaggedDepth                                    whether a short last chunk is common enough to trim
//   bool begin()                                    the prologue; false ends the kernel
//   void schedule(sender)                           turns each item that it claims into Work
//   col_map, row_map, col_corner(), row_corner()    the operands' boxes
//   void finish(work, sums, col, output)            the epilogue
#pragma once

#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90.cuh"
#include "kernels/gemm/prologue.cuh"
#include "kernels/gemm/work_sm90.cuh"

namespace tilewright::gemm {

inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kChunkBytes;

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

  static StreamShape make(const Plan& plan, int64_t max_rows, int64_t cols, uint32_t* counter) {
    const int col_boxes = cols > kBox ? 2 : 1;
    const int stage_boxes = col_boxes + ceil_div(at_most(max_rows, kStreamRows), kBox);
    return {plan.cluster,           col_boxes, stage_boxes, stage_boxes > 3 ? 4 : StreamStorage::kMaxStages,
            static_cast<int>(cols), counter};
  }
};

// One warpgroup's way out for its 64 columns: transposed into boxes in shared memory, which the copy engine
// stores.
template <class T>
struct StreamOutput {
  char (&boxes)[2][kBoxBytes];
  int warp;
  int next = 0;

  // The column, within the warpgroup's, that this thread's sums 4 * j + 2 * half + e belong to.
  TW_DEVICE int col_of(int half) const { return warp % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

  // Stores convert(sum, half) of the first `rows` rows. corner(row) places the box that starts at that row.
  template <class Convert, class Corner>
  TW_DEVICE void store(const StreamSums& sums, int rows, const TensorMap& map, Convert convert, Corner corner) {
    const int lane = threadIdx.x % 32, barrier = 1 + warp / 4;
    const bool leader = threadIdx.x % kWarpgroupThreads == 0;
#pragma unroll
    for (int row = 0; row < kStreamRows; row += kBox) {
      if (row >= rows) break;
      char* const box = boxes[next];
      next ^= 1;
      if (leader) wait_for_box_stores<1>();
      sync_threads(barrier, kWarpgroupThreads);
#pragma unroll
      for (int line = 0; line < kBox; line += 16) {
        uint32_t words[4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const float* pair = sums + (row + line) / 2 + 2 * word;
          words[word] = narrow_pair<kElementOf<T>>(convert(pair[0], word % 2), convert(pair[1], word % 2));
        }
        store_matrices_transposed(
            shared_address(box) + swizzled(line + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2), words);
      }
      fence_for_async_readers();
      sync_threads(barrier, kWarpgroupThreads);
      if (leader) map.store(box, corner(row));
    }
  }
};

template <class Policy>
class StreamBlock {
 public:
  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 32 * kConsumerWarps + kWarpgroupThreads;

  TW_DEVICE StreamBlock(const Policy& policy, const StreamShape& shape, StreamStorage& storage)
      : policy_(policy), shape_(shape), storage_(storage), rank_(cute::block_rank_in_cluster()) {}

  TW_DEVICE void schedule() {
    WorkSender<Work> sender(storage_.queue, shape_.cluster, blockIdx.x / shape_.cluster, gridDim.x / shape_.cluster,
                            shape_.counter);
    policy_.schedule(sender);
    sender.send({});
  }

  TW_DEVICE void produce() {
    for (Work work; receive<false>(storage_.queue, queued_, work);) {
      const int row_boxes = ceil_div(work.rows, kBox), first_col = work.first_col + rank_ * kStreamCols;
      for (int chunk = 0; chunk < chunks_of<kBox>(work); ++chunk, position_.advance(shape_.stages)) {
        Barrier& full = storage_.ring.begin_loads(position_, (shape_.col_boxes + row_boxes) * kBoxBytes);
        auto* boxes = storage_.boxes + position_.stage * shape_.stage_boxes;
        for (int box = 0; box < shape_.col_boxes; ++box) {
          policy_.col_map.load(*boxes++, policy_.col_corner(work, first_col + box * kBox, chunk * kBox), full);
        }
        for (int box = rank_; box < row_boxes; box += shape_.cluster) {
          const BoxCorner corner = policy_.row_corner(work, box * kBox, chunk * kBox);
          if (shape_.cluster == 1) {
            policy_.row_map.load(boxes[box], corner, full);
          } else {
            policy_.row_map.load_for_pair(boxes[box], corner, full);
          }
        }
      }
    }
  }

  TW_DEVICE void consume(int warp) {
    StreamOutput<T> output{storage_.output[warp / 4], warp};
    // Without columns of its own, the second warpgroup repeats the first's and stores nothing.
    const int col_box = min(warp / 4, shape_.col_boxes - 1);
    StreamSums sums = {};
    for (Work work; receive<true>(storage_.queue, queued_, work);) {
      multiply_rows<Policy::kRowStep, kStreamRows>(sums, work, col_box);
      const int col = work.first_col + rank_ * kStreamCols + warp / 4 * kBox;
      if (col < shape_.cols) policy_.finish(work, sums, col, output);
    }
    wait_for_box_stores<0>();
  }

 private:
  using T = typename Policy::T;

  // Each block writes into the other's stages, so both must hear that a stage is free.
  TW_DEVICE void release(int stage) {
    storage_.ring.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < shape_.cluster);
  }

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
      const uint32_t stage = shared_address(storage_.boxes[position_.stage * shape_.stage_boxes]);
      const SharedOperand<Policy::kColsTransposed> cols(stage + col_box * kBoxBytes);
      const SharedOperand<Policy::kRowsTransposed> rows(stage + shape_.col_boxes * kBoxBytes);
      storage_.ring.wait_full(position_);
      issue([&](int step) { wgmma<T, kRows>(sums, cols, rows, step, chunk + step > 0); });
      if (chunk > 0) release(previous);
      previous = position_.stage;
      position_.advance(shape_.stages);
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
    release(previous);
  }

  const Policy& policy_;
  const StreamShape& shape_;
  StreamStorage& storage_;
  int rank_;
  RingPosition position_;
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
    storage.ring.initialise(kConsumerWarps * shape.cluster);
    storage.queue.initialise((kConsumerWarps + 1) * shape.cluster);
  }
  if (!policy.begin()) return;
  sync_cluster();

  // Neither block may leave while the other can still signal its barriers, hence the last line of each
  // branch.
  StreamBlock<Policy> block(policy, shape, storage);
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kConsumerWarps + 1 && cute::block_rank_in_cluster() == 0) {
      if (cute::elect_one_sync()) block.schedule();
    }
    __syncwarp();
    sync_cluster();
  } else {
    cutlass::arch::warpgroup_reg_alloc<216>();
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
