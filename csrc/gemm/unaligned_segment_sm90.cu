// Segment GEMMs whose rows, of the input or of the output, start anywhere.
//
// Tile: 128 rows by up to 512 bytes of columns.
// Warps: one thread claims ranges of rows, and one issues TMA loads. Each of eight consumer warps takes the rows of one
// phase, and shifts them into place on their way to its registers, from where wgmma reads them.
// Pipeline: one k-tile of the rows and of the packed weights a stage.
// Order: one warpgroup walks the whole of K, and a row's phase changes none of its bits.
// On an H100 the portable mainloop takes about three times as long.
#include "core/tiling.h"
#include "gemm/epilogue/bias_sm90.cuh"
#include "gemm/epilogue/unaligned_output_sm90.cuh"
#include "gemm/loader/phases_sm90.cuh"
#include "gemm/loader/tf32_sm90.cuh"
#include "gemm/prologue.cuh"
#include "gemm/work_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kConsumerWarps = kPhases;
constexpr int kThreads = 32 * kConsumerWarps + kWarpgroupThreads;
constexpr int kLineBytes = kTileKBytes + 16;

using Rows = PhaseMaps<kUnalignedRows / kPhases, kLineBytes>;

struct Parameters {
  Rows rows;
  TensorMap weights;
  SegmentGemm problem;
  Partition partition;
  uint32_t* counter;
};

// A warp's 16 lines of a k-tile, as wgmma's A. They start at `address`, which may be in the middle of a word.
template <class T>
TW_DEVICE void load_shifted_fragments(Fragments& a, uint32_t address) {
  const uint32_t own = (address & ~3u) + threadIdx.x % 32 / 4 * kLineBytes + threadIdx.x % 4 * 4;
  const auto for_each_word = [&](auto body) {
#pragma unroll
    for (int index = 0; index < 16; ++index)
      body(a[index / 4][index % 4], own + index % 2 * 8 * kLineBytes + index / 2 * 16);
  };
  for_each_word([](uint32_t& word, uint32_t from) { load_shared(from, word); });
  if (sizeof(T) == 4 || address % 4 == 0) return;
  for_each_word([](uint32_t& word, uint32_t from) {
    uint32_t next;
    load_shared(from + 4, next);
    word = __byte_perm(word, next, 0x5432);
  });
}

template <Math kMath, int kCols>
struct Block {
  using T = ElementOf<kMath>;
  static constexpr int kTileK = kTileKBytes / sizeof(T), kTermBytes = kCols * kTileKBytes;

  struct Stage {
    char weights[terms_of(kMath)][kTermBytes];
    char rows[Rows::kBytes];
  };
  static constexpr int kStages = ((225 << 10) - kConsumerWarps * sizeof(UnalignedOutput)) / sizeof(Stage);
  struct Storage {
    Stage stages[kStages];
    UnalignedOutput outputs[kConsumerWarps];
    Pipeline<kStages> pipeline;
    WorkQueue<Work> queue;
  };

  const Parameters& parameters;
  Storage& storage;
  PipelineState queued = {};
  PipelineState position = {};

  TW_DEVICE void schedule() const {
    TileScheduler<Work> scheduler(storage.queue, 1, blockIdx.x, gridDim.x, parameters.counter);
    schedule_ranges(scheduler, parameters.problem, parameters.partition, kCols);
    scheduler.send({});
  }

  TW_DEVICE void produce() {
    pdl_wait();  // for the packed weights
    for (Work work; receive<false>(storage.queue, queued, work);) {
      for (int row = work.first_row, end = row + work.rows; row < end; row += kUnalignedRows) {
        for (int k = 0; k < work.k; k += kTileK, position.advance(kStages)) {
          Barrier& full = storage.pipeline.begin_loads(position, sizeof(Stage));
          Stage& stage = storage.stages[position.stage];
          parameters.rows.load(stage.rows, row, end, k, full);
#pragma unroll
          for (int term = 0; term < terms_of(kMath); ++term)
            parameters.weights.load(stage.weights[term], {k, work.first_col, work.group * terms_of(kMath) + term},
                                    full);
        }
      }
    }
  }

  TW_DEVICE void consume(int warp) {
    const SegmentGemm& problem = parameters.problem;
    const int slot_offset = warp * Rows::kSlotBytes + parameters.rows.shift(warp);
    for (Work work; receive<true>(storage.queue, queued, work);) {
      const int own_row = (warp - work.first_row) & (kPhases - 1);  // the first of this warp's phase
      for (int row = 0; row < work.rows; row += kUnalignedRows) {
        float accumulator[kCols / 2] = {};
#pragma unroll 1
        for (int k = 0; k < work.k; k += kTileK, position.advance(kStages)) {
          const Stage& stage = storage.stages[position.stage];
          Fragments a;
          storage.pipeline.wait_full(position);
          load_shifted_fragments<T>(a, shared_address(stage.rows) + slot_offset);
          multiply_fragments<kMath, kCols>(accumulator, a, shared_address(stage.weights), kTermBytes);
          storage.pipeline.arrive_empty(position);
        }
        add_bias<T, kCols>(accumulator, problem.bias, work.group, work.first_col);
        TensorView out =
            part_of(problem.out, work).slice_rows(row + own_row, ceil_div(work.rows - row - own_row, kPhases));
        out.row_stride *= kPhases;
        storage.outputs[warp].template store<T, kCols, /*kOnePhase=*/true>(accumulator, out);
      }
    }
  }
};

template <Math kMath, int kCols>
__global__ void __launch_bounds__(kThreads, 1) unaligned_kernel(const __grid_constant__ Parameters parameters) {
  Block<kMath, kCols> block{parameters, aligned_shared<typename Block<kMath, kCols>::Storage>()};
  if (threadIdx.x == 0) {
    block.storage.pipeline.initialise(kConsumerWarps);
    block.storage.queue.initialise(kConsumerWarps + 1);
  }
  if (!begin_gemm(parameters.problem.ptr, parameters.problem.out)) return;

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) block.produce();
    } else if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
      block.schedule();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    block.consume(warp);
  }
}

constexpr int kPackTile = 64, kPackThreads = 256;

// Reads along whichever of K and N is contiguous, and writes along K. Also clears the GEMM's counter, to save a launch.
template <int kBytes>
__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const __grid_constant__ TensorView weights, const __grid_constant__ TensorView packed,
                uint32_t* counter) {
  constexpr int kPerUnit = 16 / kBytes, kUnits = kPackTile / kPerUnit, kStep = kPackThreads / kPackTile;
  alignas(4) __shared__ Bits<kBytes> lines[kPackTile][kPackTile + 4 / kBytes];
  pdl_launch_dependents();
  if (blockIdx.x == 0 && threadIdx.x == 0) *counter = 0;
  const Tile tile = locate_tile<kPackTile, kPackTile, true>(weights, blockIdx.x);
  const bool along_k = weights.is_transposed();
  const int lane = threadIdx.x % kPackTile, first = threadIdx.x / kPackTile;
  const Window own = (along_k ? tile.transposed().in(weights.transposed()) : tile.in(weights)).from(first, lane);
  Bits<kBytes> values[kPackTile / kStep];
#pragma unroll
  for (int line = 0; line < kPackTile; line += kStep)
    values[line / kStep] = line < own.rows && own.cols > 0 ? bits_at<kBytes>(own.at(line, 0)) : 0;
#pragma unroll
  for (int line = 0; line < kPackTile; line += kStep)
    (along_k ? lines[first + line][lane] : lines[lane][first + line]) = values[line / kStep];
  __syncthreads();

  const int terms = packed.layers > weights.layers ? 2 : 1, k = threadIdx.x % kUnits * kPerUnit;
  for (int col = threadIdx.x / kUnits; col < tile.cols && k < tile.rows; col += kPackThreads / kUnits) {
    uint32_t high[4], low[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t bits = reinterpret_cast<const uint32_t*>(&lines[col][k])[word];
      const Tf32Terms split = kBytes == 4 && terms == 2 ? split_rounded(bits) : Tf32Terms{bits, 0};
      high[word] = split.high;
      low[word] = split.low;
    }
    char* const to = packed.at(tile.layer * terms, tile.col + col, tile.row + k);
    store_words<16>(to, high);
    if (terms == 2) store_words<16>(to + packed.layer_stride, low);
  }
}

TensorView pack(const TensorView& weights, const Plan& plan, uint32_t* counter, Gpu& gpu) {
  const TensorView packed = packed_weights(plan.math, weights, gpu.scratch(plan.workspace_bytes));
  const LaunchShape shape{dim3(tile_count(weights, kPackTile, kPackTile)), kPackThreads};
  with_constant<2, 4>(weights.bytes(),
                      [&]<int kBytes>() { launch<pack_kernel<kBytes>>(gpu, shape, weights, packed, counter); });
  return packed;
}

}  // namespace

void launch_unaligned_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const bool packs = plan.workspace_bytes > 0;
  const int64_t items = plan.partition.ranges * ceil_div(problem.out.cols, plan.tile_cols);
  auto* const counter =
      packs ? static_cast<uint32_t*>(gpu.scratch(sizeof(uint32_t))) : claim_counter(items, plan.blocks, gpu);
  const TensorView weights = packs ? pack(problem.weights, plan, counter, gpu) : problem.weights.transposed();
  const Parameters parameters{Rows(problem.inputs), TensorMap::of_stack(weights, plan.tile_cols), problem,
                              plan.partition, counter};
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    with_constant<32, 64, 128, 192, 256>(plan.tile_cols, [&]<int kCols>() {
      if constexpr (kCols * sizeof(ElementOf<kMath>) <= 512) {
        using Storage = typename Block<kMath, kCols>::Storage;
        static_assert(kAlignedSharedBytes<Storage> <= 227 << 10);
        launch<unaligned_kernel<kMath, kCols>>(
            gpu, queue_launch_shape<Storage>(plan.blocks, kThreads, 1, parameters.counter), parameters);
      }
    });
  });
}

}  // namespace tilewright::gemm
