// Wide float32 GEMMs and weight gradients, in TF32 or 3xTF32.
//
// Tile: 128 x 128, in k-tiles of 32.
// Warps: one thread claims work, and one issues TMA loads. A converter warpgroup makes K-major TF32 terms of B. Two
// consumer warpgroups run wgmma on 64 rows each, and store from their registers.
// Pipelines: one of both operands as they are loaded, and one of B's terms.
// Order: one warpgroup walks a tile's K, and split-K partials are reduced in an order that the sizes decide.
#include "arch/tma_sm90.cuh"
#include "gemm/loader/tf32_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kTile = kConvertTile;
constexpr int kSquares = kTile / kTf32TileK;
constexpr int kOperandBytes = kSquares * kSquareBytes;
constexpr int kConsumerWarps = 8;
constexpr int kConverterWarps = 4;
constexpr int kThreads = 4 * kWarpgroupThreads;

using Accumulator = float[kTile / 2];

// Loads an MN-major operand. corner(offset) places the square that far into the tile.
template <class Corner>
TW_DEVICE void load_squares(const TensorMap& map, char* operand, Barrier& full, Corner corner) {
#pragma unroll
  for (int square = 0; square < kSquares; ++square)
    map.load(operand + square * kSquareBytes, corner(square * kTf32TileK), full);
}

template <Lines kWeightLines>
struct SegmentPolicy {
  static constexpr Lines kLines = kWeightLines;

  TensorMap rows;
  TensorMap weights;
  SegmentGemm problem;
  Partition partition;

  TW_DEVICE bool begin() const { return begin_gemm(problem.ptr, problem.out); }

  // The partition makes a piece at most one tile long.
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const {
    const RowRanges ranges(problem.ptr, partition);
    const auto row_tiles = static_cast<uint32_t>(partition.ranges),
               col_tiles = static_cast<uint32_t>(ceil_div(problem.out.cols, kTile));
    for (uint32_t item; (item = scheduler.claim()) < row_tiles * col_tiles;) {
      const TileIndex<uint32_t> at = banded_tile(item, row_tiles, col_tiles);
      ranges.for_each_piece(at.row, [&](const Piece& piece) {
        if (piece.rows == 0) return;
        scheduler.send({.group = piece.group,
                        .first_row = static_cast<int>(piece.begin),
                        .rows = static_cast<int>(piece.rows),
                        .first_col = static_cast<int>(at.col) * kTile,
                        .k = static_cast<int>(problem.inputs.cols)});
      });
    }
  }

  TW_DEVICE void load(const Work& work, int k, char* a, char* b, Barrier& full) const {
    rows.load(a, ragged_corner(k, work.first_row, work.rows), full);
    if constexpr (kLines == Lines::kKMajor) {
      weights.load(b, {k, work.first_col, work.group}, full);
    } else {
      load_squares(weights, b, full, [&](int col) { return TmaCorner{work.first_col + col, k, work.group}; });
    }
  }

  static TW_DEVICE void load_fragments(Tf32Fragments& fragments, uint32_t a, int warp) {
    load_k_major_fragments(fragments, a + 16 * warp * kTileKBytes);
  }

  TW_DEVICE void finish(const Work& work, Accumulator& accumulator, int warp) const {
    if (problem.bias.data) {
#pragma unroll
      for (int index = 0; index < kTile / 4; ++index) {
        const int col = work.first_col + index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2;
        const float bias = col < problem.out.cols ? element<float>(problem.bias, work.group, col) : 0;
        accumulator[index / 2 * 4 + index % 2] += bias;
        accumulator[index / 2 * 4 + index % 2 + 2] += bias;
      }
    }
    store_accumulator<float, kTile>(accumulator, part_of(problem.out, work), 16 * warp + threadIdx.x % 32 / 4, 8);
  }
};

struct WgradPolicy {
  static constexpr Lines kLines = Lines::kMnMajorEvensFirst;

  TensorMap left;
  TensorMap right;
  SplitKTarget target;

  TW_DEVICE bool begin() const { return begin_split_k(target); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { schedule_split_k(scheduler, target, kTile, kTile); }

  TW_DEVICE void load(const Work& work, int k, char* a, char* b, Barrier& full) const {
    const auto corner = [&](int col) { return ragged_corner(col, work.first_k + k, work.k - k); };
    load_squares(left, a, full, [&](int col) { return corner(work.first_row + col); });
    load_squares(right, b, full, [&](int col) { return corner(work.first_col + col); });
  }

  static TW_DEVICE void load_fragments(Tf32Fragments& fragments, uint32_t a, int warp) {
    load_mn_major_fragments(fragments, a + warp / 2 * kSquareBytes, warp % 2);
  }

  TW_DEVICE void finish(const Work& work, const Accumulator& accumulator, int warp) const {
    store_accumulator<float, kTile>(accumulator, part_of(destination(target, work.group, work.slot), work),
                                    16 * warp + threadIdx.x % 32 / 4 * 2, 1);
  }
};

template <Math kMath>
struct Storage {
  static constexpr int kRawStages = kMath == Math::kFloat32 ? 4 : 5;
  static constexpr int kConvertedStages = kMath == Math::kFloat32 ? 3 : 4;

  char raw[kRawStages][2][kOperandBytes];  // A, then B
  char converted[kConvertedStages][kTf32Terms<kMath> * kOperandBytes];
  Pipeline<kRawStages> raw_pipeline;
  Pipeline<kConvertedStages> converted_pipeline;
  WorkQueue<Work> queue;
};

template <Math kMath, class Policy>
struct Block {
  const Policy& policy;
  Storage<kMath>& storage;
  PipelineState queued = {};
  PipelineState raw = {};
  PipelineState converted = {};

  TW_DEVICE void advance() {
    raw.advance(Storage<kMath>::kRawStages);
    converted.advance(Storage<kMath>::kConvertedStages);
  }

  TW_DEVICE void produce() {
    for (Work work; receive<false>(storage.queue, queued, work);) {
      for (int k_tile = 0; k_tile < k_tiles_of<kTf32TileK>(work); ++k_tile, advance()) {
        Barrier& full = storage.raw_pipeline.begin_loads(raw, 2 * kOperandBytes);
        policy.load(work, k_tile * kTf32TileK, storage.raw[raw.stage][0], storage.raw[raw.stage][1], full);
      }
    }
  }

  TW_DEVICE void convert() {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      for (int k_tile = 0; k_tile < k_tiles_of<kTf32TileK>(work); ++k_tile, advance()) {
        SquareConverter<kMath, Policy::kLines, kSquares> converter;
        storage.raw_pipeline.wait_full(raw);
        converter.load([&](int square) { return shared_address(storage.raw[raw.stage][1]) + square * kSquareBytes; });
        storage.converted_pipeline.wait_empty(converted);
        converter.store(
            [&](int square) { return shared_address(storage.converted[converted.stage]) + square * kSquareBytes; },
            kOperandBytes);
        storage.converted_pipeline.arrive_full(converted);
        storage.raw_pipeline.arrive_empty(raw);
      }
    }
  }

  TW_DEVICE void consume(int warp) {
    for (Work work; receive<true>(storage.queue, queued, work);) {
      Accumulator accumulator = {};
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles_of<kTf32TileK>(work); ++k_tile, advance()) {
        Tf32Fragments a;
        storage.raw_pipeline.wait_full(raw);
        Policy::load_fragments(a, shared_address(storage.raw[raw.stage][0]), warp);
        storage.converted_pipeline.wait_full(converted);
        multiply_tf32<kMath, kTile>(accumulator, a, shared_address(storage.converted[converted.stage]), kOperandBytes);
        storage.raw_pipeline.arrive_empty(raw);
        storage.converted_pipeline.arrive_empty(converted);
      }
      policy.finish(work, accumulator, warp);
    }
  }
};

template <Math kMath, class Policy>
__global__ void __launch_bounds__(kThreads, 1)
    convert_kernel(const __grid_constant__ Policy policy, uint32_t* counter) {
  constexpr int kProducerWarp = kConsumerWarps + kConverterWarps;
  auto& storage = aligned_shared<Storage<kMath>>();
  if (threadIdx.x == 0) {
    storage.raw_pipeline.initialise(kConsumerWarps + kConverterWarps);
    storage.converted_pipeline.initialise(kConsumerWarps, kConverterWarps);
    storage.queue.initialise(kConsumerWarps + kConverterWarps + 1);
  }
  if (!policy.begin()) return;

  Block<kMath, Policy> block{policy, storage};
  const int warp = warp_index();
  if (warp >= kProducerWarp) {
    cutlass::arch::warpgroup_reg_dealloc<48>();
    if (warp == kProducerWarp) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kProducerWarp + 1 && cute::elect_one_sync()) {
      TileScheduler<Work> scheduler(storage.queue, 1, blockIdx.x, gridDim.x, counter);
      policy.schedule(scheduler);
      scheduler.send({});
    }
  } else if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    block.convert();
  } else {
    cutlass::arch::warpgroup_reg_alloc<200>();
    block.consume(warp);
  }
}

template <class Policy>
void launch_convert(const Policy& policy, uint32_t* counter, const Plan& plan, Gpu& gpu) {
  with_constant<Math::kTf32, Math::kFloat32>(plan.math, [&]<Math kMath>() {
    launch<convert_kernel<kMath, Policy>>(gpu, queue_launch_shape<Storage<kMath>>(plan.blocks, kThreads, 1, counter),
                                          policy, counter);
  });
}

}  // namespace

void launch_convert_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  uint32_t* const counter = claim_counter(plan.partition.ranges * ceil_div(problem.out.cols, kTile), plan.blocks, gpu);
  const TensorMap rows = TensorMap::ragged(problem.inputs, kTile);
  if (problem.weights.is_transposed()) {
    const TensorMap weights = TensorMap::of_stack(problem.weights.transposed(), kTile);
    launch_convert(SegmentPolicy<Lines::kKMajor>{rows, weights, problem, plan.partition}, counter, plan, gpu);
  } else {
    const TensorMap weights = TensorMap::of_stack(problem.weights, kTf32TileK);
    launch_convert(SegmentPolicy<Lines::kMnMajor>{rows, weights, problem, plan.partition}, counter, plan, gpu);
  }
}

void launch_convert_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const WgradPolicy policy{TensorMap::ragged(problem.left, kTf32TileK), TensorMap::ragged(problem.right, kTf32TileK),
                           target};
  launch_convert(policy, split_k_counter(target, plan, gpu), plan, gpu);
}

}  // namespace tilewright::gemm
