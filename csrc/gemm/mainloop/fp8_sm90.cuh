// The mainloop of FP8 GEMMs, for the tile, warps and pipeline of the warp-specialised kernel.
//
// A k-tile is one block of scales, which the copiers fetch. wgmma forms a partial result for it, which is then scaled
// and added to the accumulator, in the order of K. A thread needs few scales only if the rows are wgmma's M: each
// warpgroup takes every other 64 rows, and all 128 columns. One warpgroup scales while the other multiplies.
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "gemm/mainloop/warp_specialised_sm90.cuh"

namespace tilewright::gemm {

static_assert(kScaleBlock == kTileKBytes && kScaleBlock == kWsCols);

inline constexpr int kFp8ConsumerRegisters = 232;

// What changes from one k-tile to the next.
enum class Scaled {
  kNothing,
  kRows,         // each row's scale, and one for all columns
  kRowsAndCols,  // and each column's, which is a power of two
};

// Part of a Policy.
template <Scaled kScaled, class RowCode = uint8_t>
struct Fp8Mainloop {
  using T = uint8_t;
  static constexpr bool kColScales = kScaled == Scaled::kRowsAndCols;
  static constexpr int kStripValues = kWsCols / 2;
  using Strip = float[kStripValues];

  // In place of the output's TMA tiles.
  struct Scratch {
    char staged[8][16 * 128];  // per warp
    struct Scales {
      float rows[kWsRows];
      float cols[kColScales ? kWsCols : 1];
    } scales[WsStorage::kMaxStages];
  };
  static_assert(sizeof(Scratch) <= sizeof(WsStorage::output));
  using Scales = typename Scratch::Scales;

  TW_DEVICE static Scales& scales_of(const WsCursor& cursor) {
    return reinterpret_cast<Scratch&>(cursor.storage.output).scales[cursor.position.stage];
  }

  // Both have a row for each of the tile's scales, and a column for each k-tile.
  template <class Fill>
  TW_DEVICE static void copy_scales(const Work& work, const TensorView& of_rows, const TensorView& of_cols,
                                    Fill&& fill) {
    const int thread = threadIdx.x % kCopierThreads, cols = of_cols.rows;
    const char *row_scale = of_rows.at(thread, 0), *col_scale = of_cols.at(thread, 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles_of<kScaleBlock>(work); ++k_tile) {
      fill([&](const WsCursor& cursor) {
        Scales& scales = scales_of(cursor);
#pragma unroll
        for (int row = 0; row < kWsRows; row += kCopierThreads) {
          if (row + thread < work.rows)
            copy_async<4>(shared_address(scales.rows + row + thread), row_scale + row * of_rows.row_stride);
        }
#pragma unroll
        for (int col = 0; col < (kColScales ? kWsCols : 1); col += kCopierThreads) {
          if (col + thread < cols)
            copy_async<4>(shared_address(scales.cols + col + thread), col_scale + col * of_cols.row_stride);
        }
      });
      row_scale += of_rows.col_stride;
      col_scale += of_cols.col_stride;
    }
  }

  // The first of a warp's 16 rows in one of its strips.
  TW_DEVICE static int strip_row(int warp, int strip) { return strip * 2 * kTmaTile + warp * 16; }

  TW_DEVICE void multiply(WsAccumulator& accumulator, const Work& work, WsCursor& cursor, int warp) const {
    const int rows = kColScales && work.k == 0 ? 0 : work.rows - warp / 4 * kTmaTile;
#pragma unroll
    for (float& sum : accumulator) sum = 0;
    if (rows > 2 * kTmaTile) return multiply_strips<2>(accumulator, work, cursor, warp);
    rows > 0 ? multiply_strips<1>(accumulator, work, cursor, warp)
             : multiply_strips<0>(accumulator, work, cursor, warp);
  }

  // Whatever comes between one strip's sums and the next strip's wgmma leaves the tensor cores to the other warpgroup
  // alone. So the scales are read, and the next stage is awaited, while wgmma runs.
  template <int kStrips>
  TW_DEVICE void multiply_strips(WsAccumulator& accumulator, const Work& work, WsCursor& cursor, int warp) const {
    float partial[kStripValues];
    uint32_t of_cols[kStripValues / 4];
    cursor.storage.pipeline.wait_full(cursor.position);
#pragma unroll 1
    for (int k_tiles = k_tiles_of<kScaleBlock>(work); k_tiles > 0; --k_tiles) {
      const Scales& scales = scales_of(cursor);
      const SharedOperand<false> weights(cursor.col_tma_tile(0));
      const int stage = cursor.position.stage;
      const auto advance = [&] {
        cursor.advance();
        if (k_tiles > 1) cursor.storage.pipeline.wait_full(cursor.position);
      };
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const SharedOperand<false> inputs = weights.shifted((2 + 2 * strip + warp / 4) * kTmaTileBytes);
        pin_registers<kStripValues>(partial);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) wgmma<RowCode, kWsCols, T>(partial, inputs, weights, step, step > 0);
        wgmma_commit();
        const float* const of_rows = scales.rows + strip_row(warp, strip) + threadIdx.x % 32 / 4;
        float factors[] = {1, 1};
        if constexpr (kScaled != Scaled::kNothing) {
          const float shared_scale = kColScales ? 1 : scales.cols[0];
          factors[0] = of_rows[0] * shared_scale, factors[1] = of_rows[8] * shared_scale;
        }
        if (kColScales && strip == 0) fetch_pairs(scales, of_cols);
        if (strip == kStrips - 1) advance();
        if constexpr (kScaled != Scaled::kNothing) pin_registers<2>(factors);
        wgmma_wait<0>();
        pin_registers<kStripValues>(partial);
        if (strip == kStrips - 1) release(cursor, stage);
#pragma unroll
        for (int index = 0; index < kStripValues; ++index) {
          float value = partial[index];
          if constexpr (kColScales) value *= scale_in(of_cols[index / 4], index % 2, strip);
          float& sum = accumulator[strip * kStripValues + index];
          sum = fmaf(value, factors[index / 2 % 2], sum);
        }
      }
      if constexpr (kStrips == 0) release(cursor, stage), advance();
    }
  }

  // Each strip unpacks in its own way, or the compiler would keep the results, for which there are no registers.
  TW_DEVICE static float scale_in(uint32_t pair, int half, int strip) {
    if (strip == 0) return from_bits(half ? pair & 0xffff0000 : pair << 16);
    return from_bits(half ? pair & 0x7fff0000 : __byte_perm(pair, 0, 0x1044));
  }

  // The scales of a thread's columns, as pairs of bfloat16. Reading them whole for each strip would take shared memory
  // two thirds as long as wgmma does.
  TW_DEVICE static void fetch_pairs(const Scales& scales, uint32_t (&pairs)[kStripValues / 4]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 two = reinterpret_cast<const uint2*>(scales.cols)[32 * half + lane];
      const uint32_t own = __byte_perm(two.x, two.y, 0x7632);
#pragma unroll
      for (int run = 0; run < 8; ++run) pairs[8 * half + run] = __shfl_sync(~0u, own, 4 * run + lane % 4);
    }
  }

  // Once every lane has read its scales.
  TW_DEVICE static void release(const WsCursor& cursor, int stage) {
    __syncwarp();
    cursor.release(stage);
  }

  // Calls prepare(a value of the output's type, strip, its first row, its first column) before it stores a strip.
  template <class Prepare>
  TW_DEVICE static void store(const Work& work, WsAccumulator& accumulator, int col, const TensorView& out,
                              WsOutput<T>& output, Prepare&& prepare) {
    col -= output.warp / 4 * kTmaTile;
    if (col >= out.cols) return;
    const TensorView tile = out.slice_rows(work.first_row, work.rows).slice_cols(col, out.cols - col);
    const uint32_t staged = shared_address(reinterpret_cast<Scratch&>(output.tma_tiles).staged[output.warp]);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      auto& own = reinterpret_cast<Strip&>(accumulator[strip * kStripValues]);
      const int row = strip_row(output.warp, strip);
      if (row >= work.rows) break;
      if (out.dtype == DType::kFloat32) {
        prepare(float{}, own, work.first_row + row, col);
        store_accumulator<float, kWsCols>(own, tile, row + threadIdx.x % 32 / 4, 8);
      } else if (out.dtype == DType::kFloat16) {
        prepare(Float16{}, own, work.first_row + row, col);
        store_halves<DType::kFloat16>(own, tile, row, staged);
      } else {
        prepare(BFloat16{}, own, work.first_row + row, col);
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

}  // namespace tilewright::gemm
