// Both gradients of a narrow segment GEMM, from one read of the output gradient.
//
// Tile: the whole weight gradient, and the input gradient of one stage's rows.
// Warps:
//   warpgroup   16-bit, 128 rows a stage        float32, 64 rows a stage
//   0           input gradient, first 64 rows   input gradient
//   1           input gradient, the others      converts the weight gradient's B operand
//   2           weight gradient                 weight gradient
//   3           scheduler and TMA producer, a thread each
// Pipeline: a stage holds the same rows of the output gradient and of the inputs.
// Order: the ranges of rows depend on the sizes and `ptr` alone, and their split-K partials are reduced in order.
// On an H100, two GEMMs on the shared mainloop take 1.25 to 1.45 times as long.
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
  SegmentGemm input_gradient;
  SplitKTarget target;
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
  static constexpr int kTmaTileCols = kTileKBytes / sizeof(T);
  static constexpr int kTmaTiles = kWidth / kTmaTileCols;
  static constexpr int kTmaTileBytes = kRows * kTileKBytes;
  static constexpr int kStageBytes = 2 * kTmaTiles * kTmaTileBytes;
  static constexpr int kTermBytes = 2 * kTmaTiles * kSquareBytes;
  static constexpr int kConvertedStages = 2;
  static constexpr int kStages = kHalf ? 6 / kTmaTiles : 8 / kTmaTiles;

  struct Storage {
    char stages[kStages][2][kTmaTiles][kTmaTileBytes];  // left, then right
    char weights[resident_weight_bytes(kMath, kTmaTiles, kWidth)];
    char converted[kConvertedStages][kHalf ? 16 : terms_of(kMath) * kTermBytes];
    Pipeline<kStages> pipeline;
    Pipeline<kConvertedStages> converted_pipeline;
    WorkQueue<Work> queue;
  };

  const Parameters& parameters;
  Storage& storage;
  PipelineState queued = {};
  PipelineState position = {};
  PipelineState converted = {};

  TW_DEVICE void advance() {
    position.advance(parameters.stages);
    converted.advance(kConvertedStages);
  }

  TW_DEVICE uint32_t tma_tile(int operand, int index) const {
    return shared_address(storage.stages[position.stage][operand][index]);
  }

  TW_DEVICE void produce() {
    WeightPrefetcher prefetcher;
    for (Work work; receive<false>(storage.queue, queued, work);) {
      if (work.k > 0) prefetcher.prefetch(parameters.input_gradient.weights, work.group);
      for (int k_tile = 0; k_tile < k_tiles_of<kRows>(work); ++k_tile, advance()) {
        Barrier& full = storage.pipeline.begin_loads(position, kStageBytes);
#pragma unroll
        for (int index = 0; index < 2 * kTmaTiles; ++index) {
          const TmaCorner corner =
              ragged_corner(index % kTmaTiles * kTmaTileCols, work.first_k + k_tile * kRows, work.k - k_tile * kRows);
          (index < kTmaTiles ? parameters.left : parameters.right)
              .load(storage.stages[position.stage][index / kTmaTiles][index % kTmaTiles], corner, full);
        }
      }
    }
  }

  TW_DEVICE void input_gradient(int warp) {
    const SegmentGemm& problem = parameters.input_gradient;
    ResidentGemm<kMath, kWidth, 2 * kRows> gemm(storage.weights, kTmaTiles);
    for (Work work; receive<true>(storage.queue, queued, work);) {
      if (work.k > 0) gemm.use_weights(work.group, problem.weights[work.group]);
      for (int k_tile = 0; k_tile < k_tiles_of<kRows>(work); ++k_tile, advance()) {
        storage.pipeline.wait_full(position);
        if (work.k == 0) {
          storage.pipeline.arrive_empty(position);
          continue;
        }
        gemm.run(
            warp, TensorView{}, problem.out.slice_rows(work.first_k + k_tile * kRows, work.k - k_tile * kRows),
            [&](int index) { return tma_tile(parameters.grad_operand, index); },
            [&](int index) {
              if (index == kTmaTiles - 1) storage.pipeline.arrive_empty(position);
            });
      }
    }
  }

  // The converted stage holds the first 32 rows of every TMA tile, then the other 32.
  TW_DEVICE void convert() {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      for (int k_tile = 0; k_tile < k_tiles_of<kRows>(work); ++k_tile, advance()) {
        SquareConverter<kMath, Lines::kMnMajorEvensFirst, 2 * kTmaTiles> converter;
        storage.pipeline.wait_full(position);
        converter.load([&](int square) { return tma_tile(1, square % kTmaTiles) + square / kTmaTiles * kSquareBytes; });
        storage.converted_pipeline.wait_empty(converted);
        converter.store(
            [&](int square) { return shared_address(storage.converted[converted.stage]) + square * kSquareBytes; },
            kTermBytes);
        storage.converted_pipeline.arrive_full(converted);
        storage.pipeline.arrive_empty(position);
      }
    }
  }

  static constexpr int kRowBlocks = ceil_div(kWidth, 64);
  using Accumulator = float[kRowBlocks][kWidth / 2];

  TW_DEVICE void add_wgrad(Accumulator& accumulator, int warp) {
    if constexpr (kHalf) {
      const SharedOperand<true> right(tma_tile(1, 0), kTmaTileBytes);
      wgmma_begin();
#pragma unroll
      for (int index = 0; index < kRows / 16 * kRowBlocks; ++index) {
        wgmma<T, kWidth>(accumulator[index % kRowBlocks], SharedOperand<true>(tma_tile(0, index % kRowBlocks)), right,
                         index / kRowBlocks, true);
      }
      wgmma_commit();
      wgmma_wait<0>();
    } else {
      // With one TMA tile, the last two warps repeat the first two's rows and store nothing.
      Fragments a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load_mn_major_fragments(a[half], tma_tile(0, warp / 2 % kTmaTiles) + half * kSquareBytes, warp % 2);
      storage.converted_pipeline.wait_full(converted);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_fragments<kMath, kWidth>(accumulator[0], a[half],
                                          shared_address(storage.converted[converted.stage]) + half * kTermBytes / 2,
                                          kTermBytes);
      }
      storage.converted_pipeline.arrive_empty(converted);
    }
  }

  TW_DEVICE void weight_gradient(int warp) {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      Accumulator accumulator = {};
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) pin_registers<kWidth / 2>(accumulator[block]);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_of<kRows>(work); ++k_tile, advance()) {
        storage.pipeline.wait_full(position);
        add_wgrad(accumulator, warp);
        storage.pipeline.arrive_empty(position);
      }
      const int row = 16 * warp + threadIdx.x % 32 / 4 * (kHalf ? 1 : 2);
      store(accumulator[0], work, row);
      if constexpr (kRowBlocks == 2) store(accumulator[1], work, row + 64);
    }
  }

  TW_DEVICE void store(float (&accumulator)[kWidth / 2], const Work& work, int row) const {
    const TensorView out = destination(parameters.target, work.group, work.slot);
    pin_registers<kWidth / 2>(accumulator);
    if (kHalf && work.slot < 0) {
      store_accumulator<T, kWidth>(accumulator, out, row, 8);
    } else {
      store_accumulator<float, kWidth>(accumulator, out, row, kHalf ? 8 : 1);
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
    storage.pipeline.initialise(kConsumerWarps);
    storage.converted_pipeline.initialise(4, 4);
    storage.queue.initialise(kConsumerWarps + 1);
  }
  begin_gemm(parameters.input_gradient.ptr, parameters.input_gradient.out);
  if (!begin_split_k(parameters.target)) return;

  ThisBlock block{parameters, storage};
  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
      TileScheduler<Work> scheduler(storage.queue, 1, blockIdx.x, gridDim.x, parameters.counter);
      schedule_split_k(scheduler, parameters.target, kWidth, kWidth);
      scheduler.send({});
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

void launch_fused_sm90(const SegmentBackward& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const SegmentWgrad& wgrad = problem.weight_gradient;
  uint32_t* const counter = split_k_counter(target, plan, gpu);
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    constexpr int kTmaTileCols = kTileKBytes / sizeof(ElementOf<kMath>);
    with_constant<kTmaTileCols, 2 * kTmaTileCols>(plan.tile_cols, [&]<int kWidth>() {
      using ThisBlock = Block<kMath, kWidth>;
      // More in flight than this only lengthens the memory system's queues.
      constexpr int kBytesInFlight = 72 << 10;
      const int row_bytes = (wgrad.left.cols + wgrad.right.cols) * wgrad.left.bytes();
      const int stages = std::clamp(kBytesInFlight / (ThisBlock::kRows * row_bytes), 2, ThisBlock::kStages);
      const Parameters parameters{TensorMap::ragged(wgrad.left, ThisBlock::kRows),
                                  TensorMap::ragged(wgrad.right, ThisBlock::kRows),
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
