// The FP8 GEMM on the portable mainloop. Each k-tile's partial result is scaled as it is added to the accumulator.
#include "gemm/loader/fp8.cuh"

#include "gemm/mainloop/portable.cuh"

namespace tilewright::gemm {
namespace {

// A weight gradient's tiles, group after group.
struct Fp8WgradTiles {
  Fp8SegmentWgrad problem;

  template <int kTile, class Visit>
  TW_DEVICE void for_each_tile(Visit&& visit) const {
    const int row_tiles = ceil_div(problem.out.rows, kTile), col_tiles = ceil_div(problem.out.cols, kTile);
    for (int64_t item = blockIdx.x; item < problem.out.layers * row_tiles * col_tiles; item += gridDim.x) {
      const int group = item / (row_tiles * col_tiles);
      const TileIndex<int> at = banded_tile<int>(item % (row_tiles * col_tiles), row_tiles, col_tiles);
      const int64_t row = int64_t{at.row} * kTile, col = int64_t{at.col} * kTile;
      const Fp8Columns left = problem.left.of_group(problem.ptr, group),
                       right = problem.right.of_group(problem.ptr, group);
      visit(Fp8Tile{tile_of<kTile>(Gemm{left.codes, right.codes.transposed(), {}, problem.out[group]}, row, col),
                    left.scales.slice_rows(row, kTile), right.scales.slice_rows(col, kTile)});
    }
  }
};

// With kKMajor the weights' lines are their columns. With kColScales each column has a scale of its own.
template <DType kFormat, bool kKMajor, bool kColScales = false>
struct ScaledMma {
  static constexpr int kTile = kScaleBlock, kTileK = 64, kThreads = kTiledThreads, kBlocksPerSm = 1;
  static constexpr int kWarpsDown = 4, kStrips = kTile / kWarpsDown / kFragment;
  static constexpr int kWarpCols = kTile * kWarpsDown / (kThreads / kWarpLanes);
  using Lanes = FragmentLayout;
  using A = Fp8Operand<kFormat, kTile, kTileK, true>;
  using B = Fp8Operand<kFormat, kTile, kTileK, kKMajor>;
  struct Shared {
    typename A::Stage a;
    typename B::Stage b;

    TW_DEVICE static Shared& of_block() { return block_shared<Shared>(); }
  };
  using Loader = RegisterLoader<A, B, kTileK, Shared>;
  static constexpr int kSharedBytes = kBlockSharedBytes<Shared>;

  const Fp8Tile& tile;
  int64_t k = 0;
  Strip<kWarpCols> accumulator[kStrips] = {};

  TW_DEVICE explicit ScaledMma(const Fp8Tile& tile) : tile(tile) {
    if (kColScales || !tile.bias.data) return;
    with_columns(
        accumulator, [&](int col) { return weight_at<float>(tile.bias, 0, col); },
        [](float, float bias) { return bias; });
  }

  TW_DEVICE static int warp_row() { return threadIdx.x / kWarpLanes % kWarpsDown * kStrips * kFragment; }
  TW_DEVICE static int warp_col() { return threadIdx.x / kWarpLanes / kWarpsDown * kWarpCols; }
  TW_DEVICE static int row_of(int strip, int own_row) { return warp_row() + strip * kFragment + Lanes::row(own_row); }

  TW_DEVICE void add(const Shared& shared) {
    const int rows = static_cast<int>(tile.out.rows);
    if (warp_row() >= rows) return;
    const float of_weights = kColScales ? 1 : element<float>(tile.weight_scales, 0, k / kScaleBlock);
    PerRow factors[kStrips];
#pragma unroll
    for (int index = 0; index < kStrips * Lanes::kRows; ++index) {
      const int strip = index / Lanes::kRows, own_row = index % Lanes::kRows;
      const int row = smaller(row_of(strip, own_row), rows - 1);
      factors[strip][own_row] = element<float>(tile.row_scales, row, k / kScaleBlock) * of_weights;
    }
    Strip<kWarpCols> partial[kStrips] = {};
    warp_gemm<BFloat16, kTileK>(partial, shared.a.left(warp_row()), shared.b.template right<!kKMajor>(warp_col()));
    if constexpr (kColScales) {
      with_columns(
          partial, [&](int col) { return element<float>(tile.weight_scales, col, k / kScaleBlock); },
          [](float sum, float scale) { return sum * scale; });
    }
    k += kTileK;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int index = 0; index < static_cast<int>(std::size(accumulator[0])); ++index)
        accumulator[strip][index] =
            std::fma(partial[strip][index], factors[strip][Lanes::own_row(index)], accumulator[strip][index]);
    }
  }

  // Sets each value to change(value, entry_of(its column)).
  template <class EntryOf, class Change>
  TW_DEVICE void with_columns(Strip<kWarpCols> (&values)[kStrips], EntryOf&& entry_of, Change&& change) const {
    const int first = not_hoisted(warp_col() + Lanes::first_col()), last = static_cast<int>(tile.out.cols) - 1;
#pragma unroll
    for (int own_col = 0; own_col < kWarpCols / Lanes::kPeers; ++own_col) {
      const int col = first + own_col / Lanes::kRun * Lanes::kPeriod + own_col % Lanes::kRun;
      const float entry = entry_of(smaller(col, last));
#pragma unroll
      for (int index = 0; index < kStrips * Lanes::kRows; ++index) {
        float& value = values[index / Lanes::kRows][Lanes::index(index % Lanes::kRows, own_col)];
        value = change(value, entry);
      }
    }
  }

  TW_DEVICE void store() const {
    if (tile.out.dtype == DType::kFloat32) return store_as<DType::kFloat32>();
    tile.out.dtype == DType::kFloat16 ? store_as<DType::kFloat16>() : store_as<DType::kBFloat16>();
  }

  template <DType kOut>
  TW_DEVICE void store_as() const {
    constexpr int kBytes = element_bytes(kOut);
    const int col = not_hoisted(warp_col() + Lanes::first_col());
#pragma unroll
    for (int index = 0; index < kStrips * Lanes::kRows; ++index) {
      const int strip = index / Lanes::kRows, own_row = index % Lanes::kRows, row = not_hoisted(row_of(strip, own_row));
      const int cols_left = row < tile.out.rows ? static_cast<int>(tile.out.cols) - col : 0;
      char* const line = in_global_memory(tile.out.byte_in_row(row, col * kBytes));
      for_each_run(accumulator[strip], own_row, INT32_MAX, [&](int run_col, const float* run) {
#pragma unroll
        for (int at = 0; at < Lanes::kRun; ++at) {
          if (run_col + at < cols_left) store_element<kOut>(line + (run_col + at) * kBytes, run[at]);
        }
      });
    }
  }
};

}  // namespace

void launch_tiled(const Fp8SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  with_constant<DType::kE4M3, DType::kE4M3Fnuz>(problem.inputs.dtype, [&]<DType kFormat>() {
    with_constant<false, true>(!problem.weights.has_contiguous_rows(), [&]<bool kKMajor>() {
      launch_portable<ScaledMma<kFormat, kKMajor>>(SegmentTiles<Fp8SegmentGemm>{problem, plan.partition}, plan, gpu);
    });
  });
}

void launch_tiled(const Fp8SegmentWgrad& problem, const Plan& plan, Gpu& gpu) {
  launch_portable<ScaledMma<DType::kE4M3, true, true>>(Fp8WgradTiles{problem}, plan, gpu);
}

}  // namespace tilewright::gemm
