// The portable mainloop on AMD's matrix cores, or on FMAs: all of AMD's GEMMs, and NVIDIA's in float64.
#include "arch/mfma.cuh"
#include "gemm/epilogue/staged_output.cuh"
#include "gemm/loader/registers.cuh"
#include "gemm/mainloop/portable.cuh"

namespace tilewright::gemm {
namespace {

template <class T, int kTileSize>
struct TiledMma {
  static constexpr int kTile = kTileSize, kThreads = kTiledThreads;
  static constexpr int kBlocksPerSm = kTiledBlocksPerSm, kSharedBytes = 0;
  // Both stages together take about 20 KB, so that three blocks share AMD's 64.
  static constexpr int kTileK = kTileKBytes * 64 / kTile / sizeof(T);
  // The warps stand two abreast, and together take one band of rows after another.
  static constexpr int kBandRows = kThreads / kWarpLanes / 2 * kFragmentLines, kBands = kTile / kBandRows;
  static constexpr int kAcross = kTile / 2 / kFragmentLines;

  using Operand = PlainOperand<T, kTile, kTileK>;
  using Output = StagedOutput<T, kTile, kThreads>;
  using Core = WarpMma<T>;
  using Accumulator = typename Core::Accumulator[kBands][kAcross];

  struct Shared {
    typename Operand::Stage a, b;

    static TW_DEVICE Shared& of_block() { return memory().stages; }
  };
  union Memory {
    Shared stages;
    AccumulatorOf<T> band[kBandRows][Output::kStride];
  };
  using Loader = RegisterLoader<Operand, Operand, kTileK, Shared>;

  const Gemm& tile;
  Accumulator accumulator = {};

  static TW_DEVICE Memory& memory() {
    __shared__ Memory memory;
    return memory;
  }

  static TW_DEVICE int warp_row() { return threadIdx.x / kWarpLanes / 2 * kFragmentLines; }
  static TW_DEVICE int warp_col() { return threadIdx.x / kWarpLanes % 2 * kTile / 2; }

  TW_DEVICE void add(Shared& shared) {
#pragma unroll 1
    for (int k = 0; k < kTileK; k += Core::kTileK) {
      const auto lines = [k](typename Operand::Stage& stage, int first) {
        return [&stage, first, k](int line) { return stage.line(first + line) + k; };
      };
      typename Core::B b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) b[j] = Core::load_b(lines(shared.b, warp_col() + j * kFragmentLines));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const typename Core::A a = Core::load_a(lines(shared.a, band * kBandRows + warp_row()));
#pragma unroll
        for (int j = 0; j < kAcross; ++j) Core::add(accumulator[band][j], a, b[j]);
      }
    }
  }

  TW_DEVICE void store() const {
    auto& staged = memory().band;
#pragma unroll 1
    for (int first = 0; first < tile.out.rows; first += kBandRows) {
      __syncthreads();
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (band * kBandRows != first) continue;
#pragma unroll
        for (int index = 0; index < kAcross * Core::kRows; ++index) {
          const int j = index / Core::kRows, row = warp_row() + Core::row(index % Core::kRows);
          staged[row][warp_col() + j * kFragmentLines + fragment_col()] =
              accumulator[band][j].values[index % Core::kRows];
        }
      }
      __syncthreads();
      Output::write({{}, {}, tile.bias, tile.out.slice_rows(first, at_most(tile.out.rows - first, kBandRows))},
                    staged[0]);
    }
  }
};

template <class Source>
void launch_source(const Source& source, const Plan& plan, Gpu& gpu) {
  if (plan.math == Math::kFloat64) return launch_portable<TiledMma<double, 64>>(source, plan, gpu);
#if TILEWRIGHT_HIP
  with_constant<Math::kBFloat16, Math::kFloat16, Math::kPlainFloat32>(plan.math, [&]<Math kMath>() {
    with_constant<64, 128>(plan.tile_rows,
                           [&]<int kTile>() { launch_portable<TiledMma<ElementOf<kMath>, kTile>>(source, plan, gpu); });
  });
#endif
}

}  // namespace

void launch_tiled(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  launch_source(SegmentTiles<SegmentGemm>{problem, plan.partition}, plan, gpu);
}

void launch_tiled(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  launch_source(WgradTiles{problem.left, problem.right, target}, plan, gpu);
}

void launch_tiled(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  launch_source(GroupedTiles{table}, grouped, gpu);
}

}  // namespace tilewright::gemm
