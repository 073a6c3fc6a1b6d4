// The FP8 GEMM on any GPU and in any layout. Codes become bfloat16 on their way into shared memory, which is exact,
// and each k-tile's partial result is scaled as it is added to the accumulator.
#include "arch/fp8_conversions.cuh"
#include "gemm/prologue.cuh"
#include "kernels/common/casts.h"
#include "kernels/moe/config.h"
#include "kernels/moe/numbers.h"
#include "tile/swizzled_tile.cuh"

namespace tilewright::moe {
namespace {

constexpr int kThreads = 256, kTileK = 64, kRunCodes = 16;
constexpr int kWarpsDown = 4, kStrips = kFp8Tile / kWarpsDown / kFragment;
constexpr int kWarpCols = kFp8Tile * kWarpsDown / (kThreads / kWarpLanes);

// A thread's runs of a tile's codes, between global and shared memory.
template <int kRows, int kCols>
struct Codes {
  using Tile = SwizzledTile<kRows, kCols>;
  static constexpr int kRowsAtOnce = kThreads * kRunCodes / kCols;

  Patch<1, kRunCodes, 1> runs[kRows / kRowsAtOnce];

  TW_DEVICE static int row(int run) { return run * kRowsAtOnce + threadIdx.x * kRunCodes / kCols; }
  TW_DEVICE static int col() { return threadIdx.x * kRunCodes % kCols; }

  TW_DEVICE void load(const Window& window, bool aligned) {
#pragma unroll
    for (int run = 0; run < kRows / kRowsAtOnce; ++run) {
      const Window own = window.from(not_hoisted(row(run)), not_hoisted(col()));
      aligned ? runs[run].template load<kRunCodes>(own) : runs[run].template load<kAnyAlignment>(own);
    }
  }

  TW_DEVICE void store(Tile& tile, Fp8 format) const {
#pragma unroll
    for (int run = 0; run < kRows / kRowsAtOnce; ++run) {
      float values[kRunCodes];
      decode_fp8_words(runs[run].words[0], format, values);
      uint32_t words[kRunCodes / 2];
#pragma unroll
      for (int word = 0; word < kRunCodes / 2; ++word)
        words[word] = __byte_perm(to_bits(values[2 * word]), to_bits(values[2 * word + 1]), 0x7632);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_words<16>(reinterpret_cast<char*>(&tile) + Tile::moved(0, row(run), col() + 8 * half), words + 4 * half);
    }
  }
};

struct Parameters : Fp8Gemm {
  bool inputs_aligned;
  bool weights_aligned;
};

// With kKMajor the weights' lines are their columns.
template <Fp8 kFormat, bool kKMajor>
struct Fp8Block {
  using Inputs = Codes<kFp8Tile, kTileK>;
  using Weights = std::conditional_t<kKMajor, Inputs, Codes<kTileK, kFp8Tile>>;
  using Lanes = FragmentLayout;

  struct Shared {
    typename Inputs::Tile inputs;
    typename Weights::Tile weights;
  };

  const Parameters& call;
  Shared& shared;
  gemm::EvenTiles::Tile tile;
  Inputs inputs;
  Weights weights;
  Strip<kWarpCols> accumulator[kStrips];

  TW_DEVICE static int warp_row() { return threadIdx.x / kWarpLanes % kWarpsDown * kStrips * kFragment; }
  TW_DEVICE static int warp_col() { return threadIdx.x / kWarpLanes / kWarpsDown * kWarpCols; }
  TW_DEVICE static int row_of(int strip, int own_row) { return warp_row() + strip * kFragment + Lanes::row(own_row); }
  TW_DEVICE int64_t first_col() const { return int64_t{tile.col} * kFp8Tile; }
  TW_DEVICE int cols() const { return at_most(call.out.cols - first_col(), kFp8Tile); }

  TW_DEVICE void load(int64_t first) {
    const int k = at_most(call.k - first, kTileK);
    const Plane &a = call.inputs, &b = call.weights;
    inputs.load({a.at(0, tile.begin, first), a.row_stride, a.col_stride, tile.rows, k}, call.inputs_aligned);
    char* const corner = b.at(tile.group, first, first_col());
    weights.load(kKMajor ? Window{corner, b.col_stride, b.row_stride, cols(), k}
                         : Window{corner, b.row_stride, b.col_stride, k, cols()},
                 call.weights_aligned);
  }

  TW_DEVICE void add_step(int64_t scale_block) {
    const float of_weights = call.weight_scales.float_at(tile.group, scale_block, tile.col);
    PerRow factors[kStrips];
#pragma unroll
    for (int index = 0; index < kStrips * Lanes::kRows; ++index) {
      const int strip = index / Lanes::kRows, own_row = index % Lanes::kRows;
      const int row = tile.begin + smaller(row_of(strip, own_row), tile.rows - 1);
      factors[strip][own_row] = call.input_scales.float_at(0, row, scale_block) * of_weights;
    }
    Strip<kWarpCols> partial[kStrips] = {};
    warp_gemm<BFloat16, kTileK>(partial, shared.inputs.left(warp_row()),
                                shared.weights.template right<!kKMajor>(warp_col()));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int index = 0; index < static_cast<int>(std::size(accumulator[0])); ++index)
        accumulator[strip][index] =
            std::fma(partial[strip][index], factors[strip][Lanes::own_row(index)], accumulator[strip][index]);
    }
  }

  template <class N>
  TW_DEVICE void store() const {
    const int col = not_hoisted(warp_col() + Lanes::first_col());
#pragma unroll
    for (int index = 0; index < kStrips * Lanes::kRows; ++index) {
      const int strip = index / Lanes::kRows, own_row = index % Lanes::kRows, row = not_hoisted(row_of(strip, own_row));
      const int cols_left = row < tile.rows ? cols() - col : 0;
      auto* const line = N::at(call.out, tile.begin + row) + first_col() + col;
      for_each_run(accumulator[strip], own_row, INT32_MAX, [&](int run_col, const float* run) {
#pragma unroll
        for (int at = 0; at < Lanes::kRun; ++at) {
          if (run_col + at < cols_left) line[run_col + at] = N::nearest(run[at]);
        }
      });
    }
  }

  TW_DEVICE void run() {
    load(0);
#pragma unroll 1
    for (int64_t first = 0; first < call.k; first += kTileK) {
      __syncthreads();
      inputs.store(shared.inputs, kFormat);
      weights.store(shared.weights, kFormat);
      __syncthreads();
      load(first + kTileK);
      if (warp_row() < tile.rows) add_step(first / kScaleBlock);
    }
    if (call.out.dtype == DType::kFloat32) return store<Number<DType::kFloat32>>();
    call.out.dtype == DType::kFloat16 ? store<Number<DType::kFloat16>>() : store<Number<DType::kBFloat16>>();
  }
};

template <class Block>
__global__ void TW_LAUNCH_BOUNDS(kThreads, 1) fp8_product(const __grid_constant__ Parameters call) {
  auto& shared = block_shared<typename Block::Shared>();
  if (!gemm::begin_gemm(call.ptr, call.out)) return;
  gemm::EvenTiles tiles(call.ptr, ceil_div(call.out.cols, kFp8Tile), kStrips * kFragment, kFp8Tile);
  for (uint32_t index = blockIdx.x;; index += gridDim.x) {
    Block block{read_on_use(call), shared, tiles.find(index), {}, {}, {}};
    if (block.tile.group < 0) return;
    block.run();
  }
}

}  // namespace

void run_on_gpu(const Fp8Gemm& problem, Gpu& gpu) {
  const Matrix& out = problem.out;
  if (out.rows == 0 || out.cols == 0) return;
  const gemm::Plan plan = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  if (plan.kernel == gemm::Kernel::kWarpSpecialisedSm90) return launch_sm90(problem, gpu);
#endif
  const int groups = problem.ptr.groups;
  const bool k_major = problem.weights.col_stride != 1;
  const int weight_alignment = k_major ? row_alignment(problem.weights.transposed(), groups, out.cols, problem.k, 1)
                                       : row_alignment(problem.weights, groups, problem.k, out.cols, 1);
  const Parameters call{problem, row_alignment(problem.inputs, 1, out.rows, problem.k, 1) >= kRunCodes,
                        weight_alignment >= kRunCodes};
  with_constant<Fp8::kE4M3, Fp8::kE4M3Fnuz>(problem.format, [&]<Fp8 kFormat>() {
    with_constant<false, true>(k_major, [&]<bool kKMajor>() {
      using Block = Fp8Block<kFormat, kKMajor>;
      launch<fp8_product<Block>>(gpu, {dim3(plan.blocks), kThreads, kBlockSharedBytes<typename Block::Shared>}, call);
    });
  });
}

}  // namespace tilewright::moe
