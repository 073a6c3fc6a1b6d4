// 16-bit GEMMs of few rows, at the speed at which the weights can be read.
//
// Tile: up to 64 rows by 16 to 128 columns, one to a block. Only the rows that are there are loaded; wgmma multiplies
// whatever lies behind them too, into rows that are not stored.
// Warps: one thread issues TMA loads, and one warpgroup runs wgmma and stores from its registers.
// Pipeline: one k-tile of both operands a stage. Small stages take half an SM's shared memory, so that the next kernel
// can start early. Large ones take all of it, or too few loads would be in flight.
// Order: the warpgroup walks the whole of K, as in the warp-specialised kernel, whose bits it gives.
// On an H100 that kernel takes 1.3 to 2.4 times as long.
#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "gemm/epilogue/bias_sm90.cuh"
#include "gemm/prologue.cuh"
#include "tile/pipeline_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = kWarpgroupThreads + 32;
constexpr int kTileK = kTileKBytes / 2, kRowStep = 8;
constexpr int kMaxStages = 24, kStagesBytes = 224 << 10, kHalfStagesBytes = 110 << 10;

struct Storage {
  Pipeline<kMaxStages> pipeline;
  alignas(1024) char stages[kStagesBytes];  // each has the rows, and then the weights; a launch may have only half
};

struct Parameters {
  TensorMap rows;
  TensorMap weights;
  SegmentGemm problem;
  int row_bytes;  // of a stage
  int stages;
  bool weights_read_once;
};

template <class T, int kCols, bool kKMajor>
struct Block {
  // Weights that are contiguous along N come in square TMA tiles.
  static constexpr int kTmaTileCols = kKMajor ? kCols : kTileK;

  const Parameters& parameters;
  Storage& storage;

  TW_DEVICE int stage_bytes() const { return parameters.row_bytes + kCols * kTileKBytes; }
  TW_DEVICE int k_tiles() const { return ceil_div(static_cast<int>(parameters.problem.inputs.cols), kTileK); }

  TW_DEVICE EvenTiles::Tile own_tile() const {
    const SegmentGemm& problem = parameters.problem;
    return EvenTiles(problem.ptr, ceil_div(static_cast<int>(problem.out.cols), kCols), kRowStep, kFewRows)
        .find(blockIdx.x);
  }

  template <class Visit>
  TW_DEVICE static void for_each_tma_tile(const EvenTiles::Tile& tile, int k_tile, Visit visit) {
#pragma unroll
    for (int offset = 0; offset < kCols; offset += kTmaTileCols) {
      const int col = tile.col * kCols + offset, k = k_tile * kTileK;
      visit(offset * kTileKBytes, kKMajor ? TmaCorner{k, col, tile.group} : TmaCorner{col, k, tile.group});
    }
  }

  // Starts the first weights on their way to L2.
  TW_DEVICE void prefetch() const {
    const EvenTiles::Tile tile = own_tile();
    for (int k_tile = 0; k_tile < min(k_tiles(), parameters.stages / 2); ++k_tile)
      for_each_tma_tile(tile, k_tile, [&](int, TmaCorner corner) { parameters.weights.prefetch(corner); });
  }

  TW_DEVICE void produce(const EvenTiles::Tile& tile) const {
    PipelineState position;
    for (int k_tile = 0; k_tile < k_tiles(); ++k_tile, position.advance(parameters.stages)) {
      Barrier& full = storage.pipeline.begin_loads(position, stage_bytes());
      char* const stage = storage.stages + position.stage * stage_bytes();
      for_each_tma_tile(tile, k_tile, [&](int offset, TmaCorner corner) {
        parameters.weights.load(stage + parameters.row_bytes + offset, corner, full, parameters.weights_read_once);
      });
      parameters.rows.load(stage, {k_tile * kTileK, tile.begin, 0}, full);
    }
  }

  TW_DEVICE void consume(const EvenTiles::Tile& tile) const {
    const SegmentGemm& problem = parameters.problem;
    float accumulator[kCols / 2] = {};
    PipelineState position, previous;
    pin_registers<kCols / 2>(accumulator);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles(); ++k_tile, position.advance(parameters.stages)) {
      const uint32_t stage = shared_address(storage.stages) + position.stage * stage_bytes();
      storage.pipeline.wait_full(position);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma<T, kCols>(accumulator, SharedOperand<false>(stage), SharedOperand<!kKMajor>(stage + parameters.row_bytes),
                        step, true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile > 0) storage.pipeline.arrive_empty(previous);
      previous = position;
    }
    wgmma_wait<0>();
    pin_registers<kCols / 2>(accumulator);
    const int col = tile.col * kCols;
    add_bias<T, kCols>(accumulator, problem.bias, tile.group, col);
    store_accumulator<T, kCols>(accumulator,
                                problem.out.slice_rows(tile.begin, tile.rows).slice_cols(col, problem.out.cols - col),
                                threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, 8);
  }
};

template <class T, int kCols, bool kKMajor>
__global__ void __launch_bounds__(kThreads, 2) few_rows_kernel(const __grid_constant__ Parameters parameters) {
  const Block<T, kCols, kKMajor> block{parameters, aligned_shared<Storage>()};
  const SegmentGemm& problem = parameters.problem;
  pdl_launch_dependents();
  if (threadIdx.x == kWarpgroupThreads) {
    parameters.rows.prefetch();
    parameters.weights.prefetch();
    block.storage.pipeline.initialise(kWarpgroupThreads / 32);
    // One group's tile is known without a look at memory, while the kernel before still runs.
    if (!problem.ptr.data) block.prefetch();
  }
  pdl_wait();
  if (!begin_gemm(problem.ptr, problem.out)) return;
  const EvenTiles::Tile tile = block.own_tile();
  if (tile.group < 0) return;
  if (warp_index() < kWarpgroupThreads / 32) {
    block.consume(tile);
  } else if (cute::elect_one_sync()) {
    block.produce(tile);
  }
}

}  // namespace

void launch_few_rows_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const bool k_major = problem.weights.is_transposed();
  const int rows = round_up(at_most(problem.out.rows, kFewRows), kRowStep);
  // wgmma reads 64 rows from the start of the last stage too.
  const int stage_bytes = (rows + plan.tile_cols) * kTileKBytes,
            overhang = larger(kFewRows * kTileKBytes - stage_bytes, 0);
  const bool alone = plan.blocks <= gpu.info.sm_count && 8 * stage_bytes > kHalfStagesBytes;
  const int stages_bytes = alone ? kStagesBytes : kHalfStagesBytes;
  const Parameters parameters{.rows = TensorMap::of_stack(problem.inputs, rows),
                              .weights = k_major ? TensorMap::of_stack(problem.weights.transposed(), plan.tile_cols)
                                                 : TensorMap::of_stack(problem.weights, kTileK),
                              .problem = problem,
                              .row_bytes = rows * kTileKBytes,
                              .stages = smaller((stages_bytes - overhang) / stage_bytes, kMaxStages),
                              .weights_read_once = has_few_rows(problem.out.rows, problem.ptr.groups())};
  const LaunchShape shape{.blocks = dim3(plan.blocks),
                          .threads = kThreads,
                          .shared_bytes = kAlignedSharedBytes<Storage> - kStagesBytes + stages_bytes,
                          .pdl = true,
                          .most_shared_bytes = kAlignedSharedBytes<Storage>};
  with_half_dtype(problem.out.dtype, [&]<DType kDType>() {
    using T = TypeOf<kDType>;
    if (k_major) {
      with_constant<16, 32, 64, 128>(
          plan.tile_cols, [&]<int kCols>() { launch<few_rows_kernel<T, kCols, true>>(gpu, shape, parameters); });
    } else {
      with_constant<64, 128>(plan.tile_cols,
                             [&]<int kCols>() { launch<few_rows_kernel<T, kCols, false>>(gpu, shape, parameters); });
    }
  });
}

}  // namespace tilewright::gemm
