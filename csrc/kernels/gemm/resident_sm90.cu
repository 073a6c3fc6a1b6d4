// Segment products with small weights, at the speed of memory. Each block takes one range of rows and one
// panel of columns. A producer warp keeps a ring of 128-row stages filled; two warpgroups hold the current
// group's weights in shared memory, multiply 64 rows each, and store from their registers.
#include "device/tma_sm90.cuh"
#include "kernels/gemm/prologue.cuh"
#include "kernels/gemm/resident_weights_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kStageBytes = kResidentRows * kChunkBytes;
constexpr int kSlots = 14;

struct Storage {
  char slots[kSlots][kStageBytes];  // the ring, then the weights
  RingBarriers<kSlots> ring;
};

struct Parameters {
  TensorMap rows;
  SegmentProduct problem;
  Partition partition;
  int panels;
  int chunks;
  int stages;
  int prefetch_bytes;  // each panel's share of a group's weights, or 0 if they are not dense
};

template <Math kMath, int kCols>
struct Consumer {
  using T = ElementOf<kMath>;
  using Sums = float[kCols / 2];

  const Parameters& parameters;
  Storage& storage;
  int warp;
  ResidentWeights<kMath, kCols, kConsumerThreads> weights;
  RingPosition position = {};

  TW_DEVICE void run_piece(const Piece& piece, int first_col) {
    const SegmentProduct& problem = parameters.problem;
    const int cols = at_most(problem.out.cols - first_col, kCols);
    sync_threads(1, kConsumerThreads);  // both warpgroups are done with the last weights
    weights.load(problem.weights[piece.group].slice_cols(first_col, cols), parameters.chunks, threadIdx.x);
    fence_for_async_readers();
    sync_threads(1, kConsumerThreads);

    const Matrix bias = problem.bias.slice_rows(piece.group, 1).slice_cols(first_col, cols);
    for (int row = 0; row < piece.rows; row += kResidentRows) {
      Sums sums = {};
      if constexpr (kMath == Math::kFloat32) {
        multiply_split(sums);
      } else {
        multiply(sums);
      }
      store(sums, bias,
            problem.out.slice_rows(piece.begin + row, piece.rows - row).slice_cols(first_col, cols));
    }
  }

  TW_DEVICE uint32_t acquire_stage() {
    storage.ring.wait_full(position);
    return shared_address(storage.slots[position.stage]);
  }

  TW_DEVICE void release_stage() {
    if (threadIdx.x % 32 == 0) storage.ring.empty[position.stage].arrive();
    position.advance(parameters.stages);
  }

  TW_DEVICE void multiply(Sums& sums) {
    pin_registers<kCols / 2>(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < parameters.chunks; ++chunk) {
      const SharedOperand<false> rows(acquire_stage() + warp / 4 * kStageBytes / 2);
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 4; ++step) wgmma<T, kCols>(sums, rows, weights.operand(chunk), step, true);
      wgmma_commit();
      wgmma_wait<0>();
      release_stage();
    }
    pin_registers<kCols / 2>(sums);
  }

  // Each chunk's high products start from zero and join `sums` by a rounded addition, 64 columns at a time to
  // save registers. The cross products are 2^-10 as large, so the tensor cores' truncation does them no harm.
  TW_DEVICE void multiply_split(Sums& sums) {
    constexpr int kPart = kCols < 64 ? kCols : 64;
    const int lane = threadIdx.x % 32;
    Sums cross = {};
    pin_registers<kCols / 2>(cross);
#pragma unroll 1
    for (int chunk = 0; chunk < parameters.chunks; ++chunk) {
      const uint32_t stage = acquire_stage();
      uint32_t high[4][4], low[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        load_matrices<false>(high[step], stage + swizzled(16 * warp + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int word = 0; word < 4; ++word) low[step][word] = split_truncated(high[step][word]).low;
        pin_registers<4>(low[step]);
      }
#pragma unroll
      for (int first_col = 0; first_col < kCols; first_col += kPart) {
        float recent[kPart / 2];
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          wgmma<T, kPart>(recent, high[step], weights.operand(chunk, first_col), step, step > 0);
          wgmma<T, kPart>(cross + first_col / 2, low[step], weights.operand(chunk, first_col), step, true);
          wgmma<T, kPart>(cross + first_col / 2, high[step], weights.operand(chunk, first_col, 1), step,
                          true);
        }
        wgmma_commit();
        if (first_col == 0) release_stage();
        wgmma_wait<0>();
        pin_registers<kPart / 2>(recent);
#pragma unroll
        for (int index = 0; index < kPart / 2; ++index) sums[first_col / 2 + index] += recent[index];
      }
    }
    pin_registers<kCols / 2>(cross);
#pragma unroll
    for (int index = 0; index < kCols / 2; ++index) sums[index] = add_cross_terms(sums[index], cross[index]);
  }

  // See ResidentWeights::line_of for the order of the columns.
  TW_DEVICE void store(Sums& sums, const Matrix& bias, const Matrix& out) const {
    constexpr int kPerUnit = 16 / sizeof(T), kBlocks = kCols / (4 * kPerUnit);
    const auto sum_at = [&](int block, int half, int index) -> float& {
      return sums[2 * kPerUnit * block + index / 2 * 4 + 2 * half + index % 2];
    };
    const int row = 16 * warp + threadIdx.x % 32 / 4, first_col = threadIdx.x % 4 * kPerUnit;
    const int cols_left = static_cast<int>(out.cols) - first_col;
    if (bias.data) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (4 * kPerUnit * block >= cols_left) continue;
        const auto values = reinterpret_cast<const Vector<T>*>(bias.data)[4 * block + threadIdx.x % 4];
#pragma unroll
        for (int index = 0; index < 2 * kPerUnit; ++index) {
          sum_at(block, index % 2, index / 2) += static_cast<float>(values.values[index / 2]);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* const line = reinterpret_cast<uint4*>(&element<T>(out, row + 8 * half, 0)) + threadIdx.x % 4;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const auto word = [&](int index) {
          if constexpr (sizeof(T) == 4) {
            return __float_as_uint(sum_at(block, half, index));
          } else {
            return pack_pair<T>(sum_at(block, half, 2 * index), sum_at(block, half, 2 * index + 1));
          }
        };
        if (row + 8 * half < out.rows && 4 * kPerUnit * block < cols_left) {
          line[4 * block] = {word(0), word(1), word(2), word(3)};
        }
      }
    }
  }
};

TW_DEVICE void produce(const Parameters& parameters, Storage& storage, const RowRanges& ranges,
                       int chunk_depth) {
  RingPosition position;
  ranges.for_each_piece(blockIdx.x / parameters.panels, [&](const Piece& piece) {
    if (piece.rows == 0) return;
    // The producer runs a ring ahead, so the weights reach L2 before the consumers ask for them.
    if (const int bytes = parameters.prefetch_bytes) {
      prefetch_to_l2(parameters.problem.weights[piece.group].data + blockIdx.x % parameters.panels * bytes,
                     bytes);
    }
    const int end = static_cast<int>(piece.begin + piece.rows);
    for (int row = static_cast<int>(piece.begin); row < end; row += kResidentRows) {
      for (int chunk = 0; chunk < parameters.chunks; ++chunk, position.advance(parameters.stages)) {
        storage.ring.wait_empty(position);
        Barrier& full = storage.ring.full[position.stage];
        full.arrive_and_expect_tx(kStageBytes);
        parameters.rows.load(storage.slots[position.stage],
                             ragged_corner(chunk * chunk_depth, row, end - row), full);
      }
    }
  });
}

template <Math kMath, int kCols>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    resident_kernel(const __grid_constant__ Parameters parameters) {
  Storage& storage = aligned_shared<Storage>();
  if (threadIdx.x == kConsumerThreads) {
    parameters.rows.prefetch();
    storage.ring.initialise(kConsumerThreads / 32);
  }
  if (!begin_product(parameters.problem.ptr, parameters.problem.out)) return;

  const RowRanges ranges(parameters.problem.ptr, parameters.partition);
  const int warp = warp_index();
  if (warp >= kConsumerThreads / 32) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kConsumerThreads / 32 && cute::elect_one_sync()) {
      produce(parameters, storage, ranges, kChunkBytes / sizeof(ElementOf<kMath>));
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer<kMath, kCols> consumer{
        parameters, storage, warp, {shared_address(storage.slots[parameters.stages])}};
    ranges.for_each_piece(blockIdx.x / parameters.panels, [&](const Piece& piece) {
      if (piece.rows > 0) consumer.run_piece(piece, blockIdx.x % parameters.panels * kCols);
    });
  }
}

}  // namespace

void launch_resident_sm90(const SegmentProduct& problem, const Plan& plan, Gpu& gpu) {
  const Matrix& weights = problem.weights.first;
  const int bytes = element_bytes(weights.dtype);
  const int panels = ceil_div(weights.cols, plan.tile_cols),
            chunks = ceil_div(weights.rows * bytes, kChunkBytes);
  const bool dense =
      weights.is_transposed() ? weights.col_stride == weights.rows : weights.row_stride == weights.cols;
  const Parameters parameters{
      .rows = TensorMap::ragged(problem.inputs, kResidentRows),
      .problem = problem,
      .partition = plan.partition,
      .panels = panels,
      .chunks = chunks,
      .stages = kSlots - ceil_div(resident_weight_bytes(plan.math, chunks, plan.tile_cols), kStageBytes),
      .prefetch_bytes = dense ? static_cast<int>(weights.rows * weights.cols * bytes / panels / 16 * 16) : 0};
  const LaunchShape shape{dim3(plan.blocks), kConsumerThreads + kWarpgroupThreads,
                          kAlignedSharedBytes<Storage>};
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    const auto launch_cols = [&]<int kCols>() {
      launch<resident_kernel<kMath, kCols>>(gpu, shape, parameters);
    };
    if constexpr (sizeof(ElementOf<kMath>) == 2) {
      with_constant<32, 64, 128, 256>(plan.tile_cols, launch_cols);
    } else {
      with_constant<32, 64, 128>(plan.tile_cols, launch_cols);
    }
  });
}

}  // namespace tilewright::gemm
