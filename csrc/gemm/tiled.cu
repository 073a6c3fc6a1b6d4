// The product that every GPU has: all of AMD's, and NVIDIA's in float64. Takes any shape and strides. Each chunk of
// depth is fetched into registers while the one before it is multiplied from shared memory.
#include "arch/mfma.cuh"
#include "gemm/epilogue/staged_output.cuh"
#include "gemm/tile_sources.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kTiledThreads = 256;

// One operand as [outer, depth]. It is read in 16-byte units along whichever is contiguous, and staged along the depth.
template <class T, int kTile, int kDepth>
class TiledOperand {
  static constexpr int kThreads = kTiledThreads, kPerUnit = 16 / sizeof(T),
                       kPasses = kTile * kDepth / (kPerUnit * kThreads);

 public:
  // The padding after each line, and after each unit's worth of lines, spreads both ways of writing over the banks.
  struct alignas(16) Stage {
    T values[kTile * (kDepth + kPerUnit + 1)];

    TW_DEVICE T* line(int outer) { return values + outer * (kDepth + kPerUnit) + outer / kPerUnit * kPerUnit; }
  };

  TW_DEVICE explicit TiledOperand(const Matrix& operand)
      : along_outer_(operand.is_transposed()), outer_(static_cast<int>(operand.rows)) {
    const Matrix runs = along_outer_ ? operand.transposed() : operand;
    aligned_ = runs.rows_aligned(16);
    next_ = &element<T>(runs, first_run(), first_element());
    element_stride_ = runs.col_stride;
    pass_stride_ = runs.row_stride * run_step();
    chunk_stride_ = kDepth * operand.col_stride;
  }

  // The next chunk, padded with zeros past `depth_left` and past the outer extent.
  TW_DEVICE void fetch(int64_t depth_left) {
    const int depth = at_most(depth_left, kDepth);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = first_run() + pass * run_step() < (along_outer_ ? depth : outer_);
      const int valid = inside ? (along_outer_ ? outer_ : depth) - first_element() : 0;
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
    next_ += chunk_stride_;
  }

  TW_DEVICE void put(Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int run = first_run() + pass * run_step();
      if (along_outer_) {
#pragma unroll
        for (int index = 0; index < kPerUnit; ++index)
          stage.line(first_element() + index)[run] = units_[pass].values[index];
      } else {
        *reinterpret_cast<Vector<T>*>(stage.line(run) + first_element()) = units_[pass];
      }
    }
  }

 private:
  static constexpr int kOuterUnits = kTile / kPerUnit, kDepthUnits = kDepth / kPerUnit;

  TW_DEVICE int first_run() const { return along_outer_ ? threadIdx.x / kOuterUnits : threadIdx.x / kDepthUnits; }
  TW_DEVICE int run_step() const { return along_outer_ ? kThreads / kOuterUnits : kThreads / kDepthUnits; }
  TW_DEVICE int first_element() const {
    return (along_outer_ ? threadIdx.x % kOuterUnits : threadIdx.x % kDepthUnits) * kPerUnit;
  }

  bool along_outer_;
  bool aligned_;
  int outer_;
  const T* next_;
  int64_t element_stride_;
  int64_t pass_stride_;
  int64_t chunk_stride_;
  Vector<T> units_[kPasses];
};

template <class T, int kTileSize>
class TiledMultiplier {
 public:
  static constexpr int kTile = kTileSize, kThreads = kTiledThreads;
  static constexpr int kBlocksPerMultiprocessor = kTiledBlocksPerMultiprocessor, kSharedBytes = 0;

  static TW_DEVICE void multiply(const Product& tile) {
    __shared__ Shared shared;
    Operand a(tile.a), b(tile.b.transposed());
    Sums sums = {};
    for (int64_t depth_left = tile.a.cols + kDepth; depth_left > 0; depth_left -= kDepth) {
      const bool fetched = depth_left <= tile.a.cols;
      if (fetched) {
        __syncthreads();
        a.put(shared.stages[0]);
        b.put(shared.stages[1]);
        __syncthreads();
      }
      if (depth_left > kDepth) {
        a.fetch(depth_left - kDepth);
        b.fetch(depth_left - kDepth);
      }
      if (fetched) multiply_chunk(sums, shared);
    }
    write_output(tile, sums, shared);
  }

 private:
  // Both stages together take about 20 KB, so that three blocks share AMD's 64.
  static constexpr int kDepth = kChunkBytes * 64 / kTile / sizeof(T);
  // The warps stand two abreast, and together take one band of rows after another.
  static constexpr int kBandRows = kThreads / kWarpLanes / 2 * kFragmentLines, kBands = kTile / kBandRows;
  static constexpr int kAcross = kTile / 2 / kFragmentLines;

  using Operand = TiledOperand<T, kTile, kDepth>;
  using Output = StagedOutput<T, kTile, kThreads>;
  using Core = WarpProduct<T>;
  using Sums = typename Core::Sums[kBands][kAcross];

  union Shared {
    typename Operand::Stage stages[2];
    Accumulator<T> band[kBandRows][Output::kStride];
  };

  static TW_DEVICE int warp_row() { return threadIdx.x / kWarpLanes / 2 * kFragmentLines; }
  static TW_DEVICE int warp_col() { return threadIdx.x / kWarpLanes % 2 * kTile / 2; }

  static TW_DEVICE void multiply_chunk(Sums& sums, Shared& shared) {
#pragma unroll 1
    for (int depth = 0; depth < kDepth; depth += Core::kDepth) {
      const auto lines = [&](int operand, int first) {
        return [&stage = shared.stages[operand], first, depth](int line) { return stage.line(first + line) + depth; };
      };
      typename Core::B b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) b[j] = Core::load_b(lines(1, warp_col() + j * kFragmentLines));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const typename Core::A a = Core::load_a(lines(0, band * kBandRows + warp_row()));
#pragma unroll
        for (int j = 0; j < kAcross; ++j) Core::add(sums[band][j], a, b[j]);
      }
    }
  }

  static TW_DEVICE void write_output(const Product& tile, const Sums& sums, Shared& shared) {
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
              sums[band][j].values[index % Core::kRows];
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

void launch_tiled(const SegmentProduct& problem, const Plan& plan, Gpu& gpu) {
  launch_source(ProductTiles{problem, plan.partition}, plan, gpu);
}

void launch_tiled(const SegmentOuter& problem, const SumTarget& target, const Plan& plan, Gpu& gpu) {
  launch_source(OuterTiles{problem.left, problem.right, target}, plan, gpu);
}

void launch_tiled(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  launch_source(GroupedTiles{table}, grouped.plan, gpu);
}

}  // namespace tilewright::gemm
