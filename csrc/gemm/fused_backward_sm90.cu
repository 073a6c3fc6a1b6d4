// Both gradients of a narrow segment product from one read of the output gradient. A stage holds the same rows of
// the output gradient and of the inputs, and each gradient has warpgroups of its own:
//
//   warpgroup   16-bit, 128 rows a stage        float32, 64 rows a stage
//   0           input gradient, first 64 rows   input gradient
//   1           input gradient, the others      converts the weight gradient's B operand
//   2           weight gradient                 weight gradient
//   3           scheduler and producer, a thread each
#include "gemm/mainloop/resident_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 4 * kWarpgroupThreads;
constexpr int kConsumerWarps = 12;

struct Parameters {
  TensorMap left;
  TensorMap right;
  SegmentProduct input_gradient;
  SumTarget target;
  uint32_t* counter;
  int grad_operand;  // 0 if the output gradient is `left`, else 1
  int stages;
};

// K and N are at most kWidth.
template <Math kMath, int kWidth>
struct Block {
  using T = ElementOf<kMath>;
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kRows = kHalf ? 128 : 64;
  static constexpr int kBoxCols = kChunkBytes / sizeof(T);
  static constexpr int kBoxes = kWidth / kBoxCols;
  static constexpr int kBoxBytes = kRows * kChunkBytes;
  static constexpr int kStageBytes = 2 * kBoxes * kBoxBytes;
  static constexpr int kTermBytes = 2 * kBoxes * kSquareBytes;
  static constexpr int kConvertedStages = 2;
  static constexpr int kStages = kHalf ? 6 / kBoxes : 8 / kBoxes;

  struct Storage {
    char stages[kStages][2][kBoxes][kBoxBytes];  // left, then right
    char weights[resident_weight_bytes(kMath, kBoxes, kWidth)];
    char converted[kConvertedStages][kHalf ? 16 : kTf32Terms<kMath> * kTermBytes];
    RingBarriers<kStages> ring;
    RingBarriers<kConvertedStages> converted_ring;
    WorkQueue<Work> queue;
  };

  const Parameters& parameters;
  Storage& storage;
  RingPosition queued = {};
  RingPosition position = {};
  RingPosition converted = {};

  TW_DEVICE void advance() {
    position.advance(parameters.stages);
    converted.advance(kConvertedStages);
  }

  TW_DEVICE uint32_t box(int operand, int index) const {
    return shared_address(storage.stages[position.stage][operand][index]);
  }

  TW_DEVICE void produce() {
    WeightPrefetcher prefetcher;
    for (Work work; receive<false>(storage.queue, queued, work);) {
      if (work.depth > 0) prefetcher.prefetch(parameters.input_gradient.weights, work.group);
      for (int chunk = 0; chunk < chunks_of<kRows>(work); ++chunk, advance()) {
        Barrier& full = storage.ring.begin_loads(position, kStageBytes);
#pragma unroll
        for (int index = 0; index < 2 * kBoxes; ++index) {
          const BoxCorner corner =
              ragged_corner(index % kBoxes * kBoxCols, work.first_depth + chunk * kRows, work.depth - chunk * kRows);
          (index < kBoxes ? parameters.left : parameters.right)
              .load(storage.stages[position.stage][index / kBoxes][index % kBoxes], corner, full);
        }
      }
    }
  }

  TW_DEVICE void input_gradient(int warp) {
    const SegmentProduct& problem = parameters.input_gradient;
    ResidentProduct<kMath, kWidth, 2 * kRows> product(storage.weights, kBoxes);
    for (Work work; receive<true>(storage.queue, queued, work);) {
      if (work.depth > 0) product.use_weights(work.group, problem.weights[work.group]);
      for (int chunk = 0; chunk < chunks_of<kRows>(work); ++chunk, advance()) {
        storage.ring.wait_full(position);
        if (work.depth == 0) {
          storage.ring.arrive_empty(position);
          continue;
        }
        product.run(
            warp, Matrix{}, problem.out.slice_rows(work.first_depth + chunk * kRows, work.depth - chunk * kRows),
            [&](int index) { return box(parameters.grad_operand, index); },
            [&](int index) {
              if (index == kBoxes - 1) storage.ring.arrive_empty(position);
            });
      }
    }
  }

  // The converted stage holds the first 32 rows of every box, then the other 32.
  TW_DEVICE void convert() {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      for (int chunk = 0; chunk < chunks_of<kRows>(work); ++chunk, advance()) {
        SquareConverter<kMath, Lines::kAcrossDepthEvensFirst, 2 * kBoxes> converter;
        storage.ring.wait_full(position);
        converter.load([&](int square) { return box(1, square % kBoxes) + square / kBoxes * kSquareBytes; });
        storage.converted_ring.wait_empty(converted);
        converter.store(
            [&](int square) { return shared_address(storage.converted[converted.stage]) + square * kSquareBytes; },
            kTermBytes);
        storage.converted_ring.arrive_full(converted);
        storage.ring.arrive_empty(position);
      }
    }
  }

  static constexpr int kRowBlocks = ceil_div(kWidth, 64);
  using Sums = float[kRowBlocks][kWidth / 2];

  TW_DEVICE void add_outer_product(Sums& sums, int warp) {
    if constexpr (kHalf) {
      const SharedOperand<true> right(box(1, 0), kBoxBytes);
      wgmma_begin();
#pragma unroll
      for (int index = 0; index < kRows / 16 * kRowBlocks; ++index) {
        wgmma<T, kWidth>(sums[index % kRowBlocks], SharedOperand<true>(box(0, index % kRowBlocks)), right,
                         index / kRowBlocks, true);
      }
      wgmma_commit();
      wgmma_wait<0>();
    } else {
      // With one box, the last two warps repeat the first two's rows and store nothing.
      Tf32Fragments a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load_fragments_across(a[half], box(0, warp / 2 % kBoxes) + half * kSquareBytes, warp % 2);
      storage.converted_ring.wait_full(converted);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_tf32<kMath, kWidth>(
            sums[0], a[half], shared_address(storage.converted[converted.stage]) + half * kTermBytes / 2, kTermBytes);
      }
      storage.converted_ring.arrive_empty(converted);
    }
  }

  TW_DEVICE void weight_gradient(int warp) {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      Sums sums = {};
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) pin_registers<kWidth / 2>(sums[block]);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks_of<kRows>(work); ++chunk, advance()) {
        storage.ring.wait_full(position);
        add_outer_product(sums, warp);
        storage.ring.arrive_empty(position);
      }
      const int row = 16 * warp + threadIdx.x % 32 / 4 * (kHalf ? 1 : 2);
      store(sums[0], work, row);
      if constexpr (kRowBlocks == 2) store(sums[1], work, row + 64);
    }
  }

  TW_DEVICE void store(float (&sums)[kWidth / 2], const Work& work, int row) const {
    const Matrix out = destination(parameters.target, work.group, work.slot);
    pin_registers<kWidth / 2>(sums);
    if (kHalf && work.slot < 0) {
      store_sums<T, kWidth>(sums, out, row, 8);
    } else {
      store_sums<float, kWidth>(sums, out, row, kHalf ? 8 : 1);
    }
  }
};

template <Math kMath, int kWidth>
__global__ void __launch_bounds__(kThreads, 1) fused_backward_kernel(const __grid_constant__ Parameters parameters) {
  using ThisBlock = Block<kMath, kWidth>;
  auto& storage = aligned_shared<typename ThisBlock::Storage>();
  if (threadIdx.x == 0) {
    parameters.left.prefetch();
    parameters.right.prefetch();
    storage.ring.initialise(kConsumerWarps);
    storage.converted_ring.initialise(4, 4);
    storage.queue.initialise(kConsumerWarps + 1);
  }
  begin_product(parameters.input_gradient.ptr, parameters.input_gradient.out);
  if (!begin_sum(parameters.target)) return;

  ThisBlock block{parameters, storage};
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
      WorkSender<Work> sender(storage.queue, 1, blockIdx.x, gridDim.x, parameters.counter);
      schedule_sums(sender, parameters.target, kWidth, kWidth);
      sender.send({});
    }
  } else if (warp >= 8) {
    cutlass::arch::warpgroup_reg_alloc<184>();
    block.weight_gradient(warp % 4);
  } else if (ThisBlock::kHalf || warp < 4) {
    cutlass::arch::warpgroup_reg_alloc<ThisBlock::kHalf ? 136 : 192>();
    block.input_gradient(warp);
  } else if constexpr (!ThisBlock::kHalf) {
    cutlass::arch::warpgroup_reg_dealloc<80>();
    block.convert();
  }
}

}  // namespace

void launch_fused_sm90(const SegmentBackward& problem, const SumTarget& target, const Plan& plan, Gpu& gpu) {
  const SegmentOuter& outer = problem.weight_gradient;
  uint32_t* const counter = sum_counter(target, plan, gpu);
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    constexpr int kBoxCols = kChunkBytes / sizeof(ElementOf<kMath>);
    with_constant<kBoxCols, 2 * kBoxCols>(plan.tile_cols, [&]<int kWidth>() {
      using ThisBlock = Block<kMath, kWidth>;
      // More in flight than this only lengthens the memory system's queues.
      constexpr int kBytesInFlight = 72 << 10;
      const int row_bytes = (outer.left.cols + outer.right.cols) * element_bytes(outer.left.dtype);
      const int stages = std::clamp(kBytesInFlight / (ThisBlock::kRows * row_bytes), 2, ThisBlock::kStages);
      const Parameters parameters{TensorMap::ragged(outer.left, ThisBlock::kRows),
                                  TensorMap::ragged(outer.right, ThisBlock::kRows),
                                  problem.input_gradient,
                                  target,
                                  counter,
                                  problem.grad_is_left ? 0 : 1,
                                  stages};
      launch<fused_backward_kernel<kMath, kWidth>>(
          gpu, queue_launch_shape<typename ThisBlock::Storage>(plan.blocks, kThreads, 1, counter), parameters);
    });
  });
}

}  // namespace tilewright::gemm
