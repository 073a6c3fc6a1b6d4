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
//   bool begin()                                    the prologue; false ends the kernel
//   void schedule(claim, publish)                   turns each claim()ed item into publish()ed StreamWork
//   col_map, row_map, col_corner(), row_corner()    the operands' boxes
//   void finish(work, sums, col, output)            the epilogue
#pragma once

#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90.cuh"
#include "kernels/gemm/prologue.cuh"

namespace tilewright::gemm {

inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kChunkBytes;

// One cluster's tile. No rows means that there is no more work.
struct alignas(16) StreamWork {
  int group;
  int first_row;
  int rows;
  int first_col;
  int first_depth;
  int depth;
  int slot;
  int unused;
};

using StreamSums = float[kStreamRows / 2];

struct StreamStorage {
  static constexpr int kRingBoxes = 24;
  static constexpr int kMaxStages = kRingBoxes / 2;
  static constexpr int kWorkSlots = 8;

  char boxes[kRingBoxes][kBoxBytes];
  char output[2][2][kBoxBytes];  // two per warpgroup
  StreamWork work[kWorkSlots];
  RingBarriers<kMaxStages> ring;
  RingBarriers<kWorkSlots> work_ring;
};

// Small outputs need fewer boxes a stage and get more stages, which keeps enough bytes in flight.
struct StreamShape {
  int cluster;
  int col_boxes;
  int stage_boxes;
  int stages;
  int cols;
  uint32_t* counter;  // of items claimed beyond each cluster's first; null if there are none

  static StreamShape make(const Plan& plan, int64_t max_rows, int64_t cols, int64_t max_items, Gpu& gpu) {
    const int col_boxes = cols > kBox ? 2 : 1;
    const int stage_boxes = col_boxes + ceil_div(at_most(max_rows, kStreamRows), kBox);
    void* counter = max_items > plan.blocks / plan.cluster ? zeroed_scratch(gpu, sizeof(uint32_t)) : nullptr;
    return {plan.cluster,
            col_boxes,
            stage_boxes,
            StreamStorage::kRingBoxes / stage_boxes,
            static_cast<int>(cols),
            static_cast<uint32_t*>(counter)};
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
  TW_DEVICE void store(const StreamSums& sums, int rows, const TensorMap& map, Convert convert,
                       Corner corner) {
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
          words[word] = pack_pair<T>(convert(pair[0], word % 2), convert(pair[1], word % 2));
        }
        store_matrices_transposed(
            shared_address(box) + swizzled(line + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2),
            words);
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
    RingPosition last;
    bool first_claim = true, published = false;
    const auto claim = [&]() -> uint32_t {
      const uint32_t clusters = gridDim.x / shape_.cluster;
      if (first_claim) {
        first_claim = false;
        return blockIdx.x / shape_.cluster;
      }
      if (!shape_.counter) return clusters;
      // Claim only once the last work has been started, or one cluster would hoard the final items.
      if (published) storage_.work_ring.empty[last.stage].wait(last.phase);
      return clusters + atomicAdd(shape_.counter, 1);
    };
    const auto publish = [&](const StreamWork& work) {
      storage_.work_ring.wait_empty(work_position_);
      Barrier& full = storage_.work_ring.full[work_position_.stage];
      auto* const halves = reinterpret_cast<int4*>(&storage_.work[work_position_.stage]);
      for (int rank = 0; rank < shape_.cluster; ++rank) {
        full.arrive_and_expect_tx(sizeof(StreamWork), rank, true);
        send_to_block(rank, halves, {work.group, work.first_row, work.rows, work.first_col}, full);
        send_to_block(rank, halves + 1, {work.first_depth, work.depth, work.slot, 0}, full);
      }
      last = work_position_;
      published = true;
      work_position_.advance(StreamStorage::kWorkSlots);
    };
    policy_.schedule(claim, publish);
    publish({});
  }

  TW_DEVICE void produce() {
    for (StreamWork work; receive<false>(work);) {
      const int row_boxes = ceil_div(work.rows, kBox), first_col = work.first_col + rank_ * kStreamCols;
      for (int chunk = 0; chunk < chunks(work); ++chunk, position_.advance(shape_.stages)) {
        storage_.ring.wait_empty(position_);
        Barrier& full = storage_.ring.full[position_.stage];
        full.arrive_and_expect_tx((shape_.col_boxes + row_boxes) * kBoxBytes);
        auto* boxes = storage_.boxes + position_.stage * shape_.stage_boxes;
        for (int box = 0; box < shape_.col_boxes; ++box) {
          policy_.col_map.load(*boxes++, policy_.col_corner(work, first_col + box * kBox, chunk * kBox),
                               full);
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
    for (StreamWork work; receive<true>(work);) {
      multiply_rows<Policy::kRowStep, kStreamRows>(sums, work, col_box);
      const int col = work.first_col + rank_ * kStreamCols + warp / 4 * kBox;
      if (col < shape_.cols) policy_.finish(work, sums, col, output);
    }
    wait_for_box_stores<0>();
  }

 private:
  using T = typename Policy::T;

  // An empty sum takes one chunk, which reads as zeros.
  static TW_DEVICE int chunks(const StreamWork& work) { return max(1, ceil_div(work.depth, kBox)); }

  template <bool kWholeWarp>
  TW_DEVICE bool receive(StreamWork& work) {
    storage_.work_ring.wait_full(work_position_);
    work = storage_.work[work_position_.stage];
    if constexpr (kWholeWarp) {
      // The shuffles also tell the compiler that branches on these are uniform.
      work.rows = __shfl_sync(0xffffffffu, work.rows, 0);
      work.depth = __shfl_sync(0xffffffffu, work.depth, 0);
    }
    storage_.work_ring.empty[work_position_.stage].arrive(0, !kWholeWarp || threadIdx.x % 32 == 0);
    work_position_.advance(StreamStorage::kWorkSlots);
    return work.rows > 0;
  }

  // Each block writes into the other's stages, so both must hear that a stage is free.
  TW_DEVICE void release(int stage) {
    storage_.ring.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < shape_.cluster);
  }

  // Finds the narrowest instruction, of kLow to kHigh rows, that covers the work.
  template <int kLow, int kHigh>
  TW_DEVICE void multiply_rows(StreamSums& sums, const StreamWork& work, int col_box) {
    if constexpr (kLow == kHigh) {
      multiply<kLow>(sums, chunks(work), col_box);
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
  TW_DEVICE void multiply(StreamSums& sums, int chunks, int col_box) {
    int previous = 0;
    pin_registers<kRows / 2>(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint32_t stage = shared_address(storage_.boxes[position_.stage * shape_.stage_boxes]);
      const SharedOperand<Policy::kColsTransposed> cols(stage + col_box * kBoxBytes);
      const SharedOperand<Policy::kRowsTransposed> rows(stage + shape_.col_boxes * kBoxBytes);
      storage_.ring.wait_full(position_);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma<T, kRows>(sums, cols, rows, step, chunk + step > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (chunk > 0) release(previous);
      previous = position_.stage;
      position_.advance(shape_.stages);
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
  RingPosition work_position_;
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
    storage.work_ring.initialise((kConsumerWarps + 1) * shape.cluster);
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
      gpu,
      {dim3(plan.blocks), StreamBlock<Policy>::kThreads, kAlignedSharedBytes<StreamStorage>, plan.cluster},
      policy, shape);
}

}  // namespace tilewright::gemm
