// The FP8 product on the stream kernel's scheduler and loads, with a mainloop of its own.
//
// A chunk is one block of scales deep. Its product goes to a second accumulator, and from there, scaled, into the sums.
// A thread then needs few scales only if the rows are wgmma's M: each warpgroup takes every other box of rows, and all
// 128 columns. One warpgroup scales while the other multiplies.
#include "arch/cp_async_sm80.cuh"
#include "gemm/ws_policies_sm90.cuh"
#include "kernels/moe/config.h"

namespace tilewright::moe {
namespace {

using namespace gemm;

static_assert(kScaleBlock == kChunkBytes && kScaleBlock == kStreamCols);

// In place of the output's boxes.
struct Scratch {
  char staged[8][16 * 128];  // per warp
  struct Scales {
    float rows[kStreamRows];
    float weights;
  } scales[StreamStorage::kMaxStages];
};
static_assert(sizeof(Scratch) <= sizeof(StreamStorage::output));

struct Fp8Policy : StreamProduct {
  using T = uint8_t;
  static constexpr Copied kCopied = Copied::kExtras;
  static constexpr int kConsumerRegisters = 232;
  static constexpr int kStripSums = kStreamCols / 2;

  Plane input_scales;
  Plane weight_scales;
  Matrix out;

  TW_DEVICE static bool copies() { return true; }
  TW_DEVICE bool begin() const { return begin_product(tiles.ptr, out); }
  TW_DEVICE void schedule(WorkSender<Work>& sender) const { tiles.schedule(sender, 2 * kBox); }
  TW_DEVICE BoxCorner col_corner(const Work& work, int col, int depth) const { return {depth, col, work.group}; }

  TW_DEVICE static Scratch::Scales& scales_of(const StreamRing& ring) {
    return reinterpret_cast<Scratch&>(ring.storage.output).scales[ring.position.stage];
  }

  template <class Fill>
  TW_DEVICE void copy(const Work& work, int col, Fill&& fill) const {
    const int thread = threadIdx.x % kCopierThreads;
    const char* of_rows = input_scales.at(0, work.first_row + thread, 0);
    const char* of_weights = weight_scales.at(work.group, 0, col / kScaleBlock);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_of<kBox>(work); ++chunk) {
      fill([&](const StreamRing& ring) {
        Scratch::Scales& scales = scales_of(ring);
#pragma unroll
        for (int row = 0; row < kStreamRows; row += kCopierThreads) {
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
  TW_DEVICE static int strip_row(int warp, int strip) { return strip * 2 * kBox + warp * 16; }

  TW_DEVICE void multiply(StreamSums& sums, const Work& work, StreamRing& ring, int warp) const {
    const int rows = work.rows - warp / 4 * kBox;
#pragma unroll
    for (float& sum : sums) sum = 0;
    if (rows > 2 * kBox) return multiply_strips<2>(sums, work, ring, warp);
    rows > 0 ? multiply_strips<1>(sums, work, ring, warp) : multiply_strips<0>(sums, work, ring, warp);
  }

  template <int kStrips>
  TW_DEVICE void multiply_strips(StreamSums& sums, const Work& work, StreamRing& ring, int warp) const {
    float product[kStripSums];
#pragma unroll 1
    for (int chunks = chunks_of<kBox>(work); chunks > 0; --chunks, ring.advance()) {
      const Scratch::Scales& scales = scales_of(ring);
      const SharedOperand<false> weights(same_in_warp(ring.col_box(0)));
      const SharedOperand<false> first_inputs(same_in_warp(ring.row_box(warp / 4)));
      ring.storage.ring.wait_full(ring.position);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const SharedOperand<false> inputs = first_inputs.shifted(2 * strip * kBoxBytes);
        const float* const of_rows = scales.rows + strip_row(warp, strip) + threadIdx.x % 32 / 4;
        float factors[] = {of_rows[0] * scales.weights, of_rows[8] * scales.weights};
        pin_registers<2>(factors);
        pin_registers<kStripSums>(product);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; ++step) wgmma<T, kStreamCols>(product, inputs, weights, step, step > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers<kStripSums>(product);
        if (strip == kStrips - 1) release(ring);
#pragma unroll
        for (int index = 0; index < kStripSums; ++index) {
          float& sum = sums[strip * kStripSums + index];
          sum = fmaf(product[index], factors[index / 2 % 2], sum);
        }
      }
      if constexpr (kStrips == 0) release(ring);
    }
  }

  // Once every lane has read its scales.
  TW_DEVICE static void release(const StreamRing& ring) {
    __syncwarp();
    ring.release(ring.position.stage);
  }

  TW_DEVICE void finish(const Work& work, const StreamSums& sums, int col, StreamOutput<T>& output) const {
    col -= output.warp / 4 * kBox;
    if (col >= out.cols) return;
    const Matrix tile = out.slice_rows(work.first_row, work.rows).slice_cols(col, out.cols - col);
    const uint32_t staged = shared_address(reinterpret_cast<Scratch&>(output.boxes).staged[output.warp]);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto& own = reinterpret_cast<const float (&)[kStripSums]>(sums[strip * kStripSums]);
      const int row = strip_row(output.warp, strip);
      if (row >= work.rows) break;
      if (out.dtype == DType::kFloat32) {
        store_sums<float, kStreamCols>(own, tile, row + threadIdx.x % 32 / 4, 8);
      } else if (out.dtype == DType::kFloat16) {
        store_halves<Element::kFloat16>(own, tile, row, staged);
      } else {
        store_halves<Element::kBFloat16>(own, tile, row, staged);
      }
    }
  }

  // Through the warp's own shared memory, where they become whole lines.
  template <Element kElement>
  TW_DEVICE static void store_halves(const float* sums, const Matrix& tile, int first_row, uint32_t staged) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int col = 0; col < kStreamCols; col += kBox) {
      uint32_t words[4];
#pragma unroll
      for (int unit = 0; unit < 8; unit += 2) {
        const float* const pairs = sums + col / 2 + 4 * unit;
#pragma unroll
        for (int word = 0; word < 4; ++word) words[word] = narrow_pair<kElement>(pairs[2 * word], pairs[2 * word + 1]);
        store_matrices(staged + swizzled(lane % 16, unit + lane / 16), words);
      }
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 16; step += 4) {
        const int line = step + lane / 8, own_col = col + lane % 8 * 8;
        load_shared(staged + swizzled(line, lane % 8), words);
        if (first_row + line < tile.rows && own_col < tile.cols) {
          *reinterpret_cast<uint4*>(tile.data + 2 * ((first_row + line) * tile.row_stride + own_col)) = {
              words[0], words[1], words[2], words[3]};
        }
      }
      __syncwarp();
    }
  }
};

}  // namespace

void launch_sm90(const Fp8Product& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  const Matrix &out = problem.out, inputs = input_pairs(problem);
  const Fp8Policy policy{{TensorMap::of_stack(weight_pairs(problem), problem.ptr.groups, kBox),
                          TensorMap::ragged(inputs, kBox),
                          {problem.ptr, plan, out.cols, inputs.cols}},
                         problem.input_scales,
                         problem.weight_scales,
                         out};
  // Both warpgroups have work in a tile, however narrow.
  const int64_t cols = round_up(out.cols, kStreamCols);
  launch_stream(policy, StreamShape::of_product(plan, out.rows, cols, problem.ptr.groups, gpu), plan, gpu);
}

}  // namespace tilewright::moe
