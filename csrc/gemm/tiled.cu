// The GEMM that every GPU has: all of AMD's, and NVIDIA's in float64. Takes any shape and strides. Each k-tile
// is fetched into registers while the one before it is multiplied from shared memory.
#include "arch/mfma.cuh"
#include "gemm/epilogue/staged_output.cuh"
#include "gemm/tile_sources.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kTiledThreads = 256;

// One operand as [M or N, K]. It is read in 16-byte units along whichever is contiguous, and staged along K.
template <class T, int kTile, int kTileK>
class TiledOperand {
  static constexpr int kThreads = kTiledThreads, kPerUnit = 16 / sizeof(T),
                       kPasses = kTile * kTileK / (kPerUnit * kThreads);

 public:
  // The padding after each line, and after each unit's worth of lines, spreads both ways of writing over the banks.
  struct alignas(16) Stage {
    T values[kTile * (kTileK + kPerUnit + 1)];

    TW_DEVICE T* line(int mn) { return values + mn * (kTileK + kPerUnit) + mn / kPerUnit * kPerUnit; }
  };

  TW_DEVICE explicit TiledOperand(const Matrix& operand)
      : mn_major_(operand.is_transposed()), mn_(static_cast<int>(operand.rows)) {
    const Matrix runs = mn_major_ ? operand.transposed() : operand;
    aligned_ = runs.rows_aligned(16);
    next_ = &element<T>(runs, first_run(), first_element());
    element_stride_ = runs.col_stride;
    pass_stride_ = runs.row_stride * run_step();
    k_tile_stride_ = kTileK * operand.col_stride;
  }

  // The next k-tile, padded with zeros past `k_left` and past its last row.
  TW_DEVICE void fetch(int64_t k_left) {
    const int k = at_most(k_left, kTileK);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = first_run() + pass * run_step() < (mn_major_ ? k : mn_);
      const int valid = inside ? (mn_major_ ? mn_ : k) - first_element() : 0;
      const T* source = in_global_memory(next_ + pass * pass_stride_);
      if (aligned_ && valid >= kPerUnit) {
        units_[pass] = *reinterpret_cast<const Vector<T>*>(source);
        continue;
      }
#pragma unroll
      for (int index = 0; index < kPerUnit; ++index, source += element_stride_) {
        units_[pass].values[index] = index < valid ? *source : T{};
      }
    }
    next_ += k_tile_stride_;
  }

  TW_DEVICE void put(Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int run = first_run() + pass * run_step();
      if (mn_major_) {
#pragma unroll
        for (int index = 0; index < kPerUnit; ++index)
          stage.line(first_element() + index)[run] = units_[pass].values[index];
      } else {
        *reinterpret_cast<Vector<T>*>(stage.line(run) + first_element()) = units_[pass];
      }
    }
  }

 private:
  static constexpr int kMnUnits = kTile / kPerUnit, kKUnits = kTileK / kPerUnit;

  TW_DEVICE int first_run() const { return mn_major_ ? threadIdx.x / kMnUnits : threadIdx.x / kKUnits; }
  TW_DEVICE int run_step() const { return mn_major_ ? kThreads / kMnUnits : kThreads / kKUnits; }
  TW_DEVICE int first_element() const {
    return (mn_major_ ? threadIdx.x % kMnUnits : threadIdx.x % kKUnits) * kPerUnit;
  }

  bool mn_major_;
  bool aligned_;
  int mn_;
  const T* next_;
  int64_t element_stride_;
  int64_t pass_stride_;
  int64_t k_tile_stride_;
  Vector<T> units_[kPasses];
};

template <class T, int kTileSize>
class TiledMultiplier {
 public:
  static constexpr int kTile = kTileSize, kThreads = kTiledThreads;
  static constexpr int kBlocksPerSm = kTiledBlocksPerSm, kSharedBytes = 0;

  static TW_DEVICE void multiply(const Gemm& tile) {
    __shared__ Shared shared;
    Operand a(tile.a), b(tile.b.transposed());
    Accumulator accumulator = {};
    for (int64_t k_left = tile.a.cols + kTileK; k_left > 0; k_left -= kTileK) {
      const bool fetched = k_left <= tile.a.cols;
      if (fetched) {
        __syncthreads();
        a.put(shared.stages[0]);
        b.put(shared.stages[1]);
        __syncthreads();
      }
      if (k_left > kTileK) {
        a.fetch(k_left - kTileK);
        b.fetch(k_left - kTileK);
      }
      if (fetched) multiply_k_tile(accumulator, shared);
    }
    write_output(tile, accumulator, shared);
  }

 private:
  // Both stages together take about 20 KB, so that three blocks share AMD's 64.
  static constexpr int kTileK = kTileKBytes * 64 / kTile / sizeof(T);
  // The warps stand two abreast, and together take one band of rows after another.
  static constexpr int kBandRows = kThreads / kWarpLanes / 2 * kFragmentLines, kBands = kTile / kBandRows;
  static constexpr int kAcross = kTile / 2 / kFragmentLines;

  using Operand = TiledOperand<T, kTile, kTileK>;
  using Output = StagedOutput<T, kTile, kThreads>;
  using Core = WarpMma<T>;
  using Accumulator = typename Core::Accumulator[kBands][kAcross];

  union Shared {
    typename Operand::Stage stages[2];
    AccumulatorOf<T> band[kBandRows][Output::kStride];
  };

  static TW_DEVICE int warp_row() { return threadIdx.x / kWarpLanes / 2 * kFragmentLines; }
  static TW_DEVICE int warp_col() { return threadIdx.x / kWarpLanes % 2 * kTile / 2; }

  static TW_DEVICE void multiply_k_tile(Accumulator& accumulator, Shared& shared) {
#pragma unroll 1
    for (int k = 0; k < kTileK; k += Core::kTileK) {
      const auto lines = [&](int operand, int first) {
        return [&stage = shared.stages[operand], first, k](int line) { return stage.line(first + line) + k; };
      };
      typename Core::B b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) b[j] = Core::load_b(lines(1, warp_col() + j * kFragmentLines));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const typename Core::A a = Core::load_a(lines(0, band * kBandRows + warp_row()));
#pragma unroll
        for (int j = 0; j < kAcross; ++j) Core::add(accumulator[band][j], a, b[j]);
      }
    }
  }

  static TW_DEVICE void write_output(const Gemm& tile, const Accumulator& accumulator, Shared& shared) {
#pragma unroll 1
    for (int first = 0; first < tile.out.rows; first += kBandRows) {
      __syncthreads();
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        if (band * kBandRows != first) continue;
#pragma unroll
        for (int index = 0; index < kAcross * Core::kRows; ++index) {
          const int j = index / Core::kRows, row = warp_row() + Core::row(index % Core::kRows);
          shared.band[row][warp_col() + j * kFragmentLines + fragment_col()] =
              accumulator[band][j].values[index % Core::kRows];
        }
      }
      __syncthreads();
      Output::write({{}, {}, tile.bias, tile.out.slice_rows(first, at_most(tile.out.rows - first, kBandRows))},
                    shared.band[0]);
    }
  }
};

template <class Source>
void launch_source(const Source& source, const Plan& plan, Gpu& gpu) {
  if (plan.math == Math::kFloat64) return launch_tiles<TiledMultiplier<double, 64>>(source, plan, gpu);
#if TILEWRIGHT_HIP
  with_constant<Math::kBFloat16, Math::kFloat16, Math::kPlainFloat32>(plan.math, [&]<Math kMath>() {
    with_constant<64, 128>(plan.tile_rows, [&]<int kTile>() {
      launch_tiles<TiledMultiplier<ElementOf<kMath>, kTile>>(source, plan, gpu);
    });
  });
#endif
}

}  // namespace

void launch_tiled(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  launch_source(SegmentTiles{problem, plan.partition}, plan, gpu);
}

void launch_tiled(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  launch_source(WgradTiles{problem.left, problem.right, target}, plan, gpu);
}

void launch_tiled(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  launch_source(GroupedTiles{table}, grouped.plan, gpu);
}

}  // namespace tilewright::gemm
