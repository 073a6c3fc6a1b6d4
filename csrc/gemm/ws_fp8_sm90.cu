// The FP8 GEMM, on the tile, warps and pipeline of the warp-specialised kernel, with a mainloop of its own.
//
// A k-tile is one block of scales, which the copiers fetch. wgmma forms a partial result for it, which is then scaled
// and added to the accumulator, in the order of K. A thread needs few scales only if the rows are wgmma's M: each
// warpgroup takes every other 64 rows, and all 128 columns. One warpgroup scales while the other multiplies.
#include "arch/cp_async_sm80.cuh"
#include "gemm/ws_policies_sm90.cuh"

namespace tilewright::gemm {
namespace {

static_assert(kScaleBlock == kTileKBytes && kScaleBlock == kWsCols);

// In place of the output's TMA tiles.
struct Scratch {
  char staged[8][16 * 128];  // per warp
  struct Scales {
    float rows[kWsRows];
    float weights;
  } scales[WsStorage::kMaxStages];
};
static_assert(sizeof(Scratch) <= sizeof(WsStorage::output));

struct Fp8Policy : WsSegmentGemm {
  using T = uint8_t;
  static constexpr Copied kCopied = Copied::kExtras;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kStripValues = kWsCols / 2;

  TensorView input_scales;
  TensorView weight_scales;
  TensorView out;

  TW_DEVICE static bool copies() { return true; }
  TW_DEVICE bool begin() const { return begin_gemm(tiles.ptr, out); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { tiles.schedule(scheduler, 2 * kTmaTile); }
  TW_DEVICE TmaCorner col_corner(const Work& work, int col, int k) const { return {k, col, work.group}; }

  TW_DEVICE static Scratch::Scales& scales_of(const WsCursor& cursor) {
    return reinterpret_cast<Scratch&>(cursor.storage.output).scales[cursor.position.stage];
  }

  template <class Fill>
  TW_DEVICE void copy(const Work& work, int col, Fill&& fill) const {
    const int thread = threadIdx.x % kCopierThreads;
    const char* of_rows = input_scales.at(0, work.first_row + thread, 0);
    const char* of_weights = weight_scales.at(work.group, 0, col / kScaleBlock);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_of<kScaleBlock>(work); ++k_tile) {
      fill([&](const WsCursor& cursor) {
        Scratch::Scales& scales = scales_of(cursor);
#pragma unroll
        for (int row = 0; row < kWsRows; row += kCopierThreads) {
          if (row + thread < work.rows)
            copy_async<4>(shared_address(scales.rows + row + thread), of_rows + row * input_scales.row_stride);
        }
        if (thread == 0 && col < out.cols) copy_async<4>(shared_address(&scales.weights), of_weights);
      });
      of_rows += input_scales.col_stride;
      of_weights += weight_scales.row_stride;
    }
  }

  // The first of a warp's 16 rows in one of its strips.
  TW_DEVICE static int strip_row(int warp, int strip) { return strip * 2 * kTmaTile + warp * 16; }

  TW_DEVICE void multiply(WsAccumulator& accumulator, const Work& work, WsCursor& cursor, int warp) const {
    const int rows = work.rows - warp / 4 * kTmaTile;
#pragma unroll
    for (float& sum : accumulator) sum = 0;
    if (rows > 2 * kTmaTile) return multiply_strips<2>(accumulator, work, cursor, warp);
    rows > 0 ? multiply_strips<1>(accumulator, work, cursor, warp)
             : multiply_strips<0>(accumulator, work, cursor, warp);
  }

  template <int kStrips>
  TW_DEVICE void multiply_strips(WsAccumulator& accumulator, const Work& work, WsCursor& cursor, int warp) const {
    float partial[kStripValues];
#pragma unroll 1
    for (int k_tiles = k_tiles_of<kScaleBlock>(work); k_tiles > 0; --k_tiles, cursor.advance()) {
      const Scratch::Scales& scales = scales_of(cursor);
      const SharedOperand<false> weights(same_in_warp(cursor.col_tma_tile(0)));
      const SharedOperand<false> first_inputs(same_in_warp(cursor.row_tma_tile(warp / 4)));
      cursor.storage.pipeline.wait_full(cursor.position);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const SharedOperand<false> inputs = first_inputs.shifted(2 * strip * kTmaTileBytes);
        const float* const of_rows = scales.rows + strip_row(warp, strip) + threadIdx.x % 32 / 4;
        float factors[] = {of_rows[0] * scales.weights, of_rows[8] * scales.weights};
        pin_registers<2>(factors);
        pin_registers<kStripValues>(partial);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) wgmma<T, kWsCols>(partial, inputs, weights, step, step > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers<kStripValues>(partial);
        if (strip == kStrips - 1) release(cursor);
#pragma unroll
        for (int index = 0; index < kStripValues; ++index) {
          float& sum = accumulator[strip * kStripValues + index];
          sum = fmaf(partial[index], factors[index / 2 % 2], sum);
        }
      }
      if constexpr (kStrips == 0) release(cursor);
    }
  }

  // Once every lane has read its scales.
  TW_DEVICE static void release(const WsCursor& cursor) {
    __syncwarp();
    cursor.release(cursor.position.stage);
  }

  TW_DEVICE void finish(const Work& work, const WsAccumulator& accumulator, int col, WsOutput<T>& output) const {
    col -= output.warp / 4 * kTmaTile;
    if (col >= out.cols) return;
    const TensorView tile = out.slice_rows(work.first_row, work.rows).slice_cols(col, out.cols - col);
    const uint32_t staged = shared_address(reinterpret_cast<Scratch&>(output.tma_tiles).staged[output.warp]);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto& own = reinterpret_cast<const float (&)[kStripValues]>(accumulator[strip * kStripValues]);
      const int row = strip_row(output.warp, strip);
      if (row >= work.rows) break;
      if (out.dtype == DType::kFloat32) {
        store_accumulator<float, kWsCols>(own, tile, row + threadIdx.x % 32 / 4, 8);
      } else if (out.dtype == DType::kFloat16) {
        store_halves<DType::kFloat16>(own, tile, row, staged);
      } else {
        store_halves<DType::kBFloat16>(own, tile, row, staged);
      }
    }
  }

  // Through the warp's own shared memory, where they become whole lines.
  template <DType kDType>
  TW_DEVICE static void store_halves(const float* accumulator, const TensorView& tile, int first_row, uint32_t staged) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < kWsCols; col += kTmaTile) {
      uint32_t words[4];
#pragma unroll
      for (int unit = 0; unit < 8; unit += 2) {
        const float* const pairs = accumulator + col / 2 + 4 * unit;
#pragma unroll
        for (int word = 0; word < 4; ++word) words[word] = narrow_pair<kDType>(pairs[2 * word], pairs[2 * word + 1]);
        store_matrices(staged + swizzled(lane % 16, unit + lane / 16), words);
      }
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 16; step += 4) {
        const int line = step + lane / 8, own_col = col + lane % 8 * 8;
        load_shared(staged + swizzled(line, lane % 8), words);
        if (first_row + line < tile.rows && own_col < tile.cols) {
          *reinterpret_cast<uint4*>(tile.byte_in_row(first_row + line, 2 * own_col)) = {words[0], words[1], words[2],
                                                                                        words[3]};
        }
      }
      __syncwarp();
    }
  }
};

}  // namespace

void launch_ws_sm90(const Fp8SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  const TensorView& out = problem.out;
  const Fp8Policy policy{{problem.ptr, problem.inputs, problem.weights.transposed(), out.cols, plan},
                         problem.input_scales,
                         problem.weight_scales,
                         out};
  // Both warpgroups have work in a tile, however narrow.
  const int64_t cols = round_up(out.cols, kWsCols);
  launch_ws(policy, WsShape::of_gemm(plan, out.rows, cols, problem.ptr.groups(), gpu), plan, gpu);
}

}  // namespace tilewright::gemm
