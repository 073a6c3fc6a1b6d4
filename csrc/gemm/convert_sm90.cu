// Wide float32 GEMMs and weight gradients, in TF32 or 3xTF32, on the converting mainloop.
#include "gemm/mainloop/convert_sm90.cuh"

#include "gemm/epilogue/bias_sm90.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kTile = kConvertTile;
constexpr int kSquares = kTile / kTf32TileK;

// Loads an MN-major operand. corner(offset) places the square that far into the tile.
template <class Corner>
TW_DEVICE void load_squares(const TensorMap& map, char* operand, Barrier& full, Corner corner) {
#pragma unroll
  for (int square = 0; square < kSquares; ++square)
    map.load(operand + square * kSquareBytes, corner(square * kTf32TileK), full);
}

// Results are stored from registers.
template <Math kTf32Math, Lines kLines>
struct Tf32Policy {
  static constexpr Math kMath = kTf32Math;
  static constexpr int kRawBytes = kConvertedBytes, kProducers = 1;
  static constexpr int kRawStages = kMath == Math::kFloat32 ? 4 : 5, kConvertedStages = kRawStages - 1;

  struct Output {};

  struct Converter {
    SquareConverter<kMath, kLines, kSquares> squares;

    TW_DEVICE void load(uint32_t raw) {
      squares.load([=](int square) { return raw + square * kSquareBytes; });
    }
    TW_DEVICE void store(uint32_t terms) const {
      squares.store([=](int square) { return terms + square * kSquareBytes; }, kConvertedBytes);
    }
  };

  TW_DEVICE static Converter converter() { return {}; }
};

template <Math kMath, Lines kLines>
struct SegmentPolicy : Tf32Policy<kMath, kLines> {
  TensorMap rows;
  TensorMap weights;
  SegmentGemm problem;
  Partition partition;

  TW_DEVICE bool begin() const { return begin_gemm(problem.ptr, problem.out); }

  // The partition makes a piece at most one tile long.
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const {
    schedule_ranges(scheduler, problem, partition, kTile);
  }

  TW_DEVICE void load_a(const Work& work, int k, char* a, Barrier& full) const {
    rows.load(a, ragged_corner(k, work.first_row, work.rows), full);
  }

  TW_DEVICE void load_b(const Work& work, int k, char* b, Barrier& full) const {
    if constexpr (kLines == Lines::kKMajor) {
      weights.load(b, {k, work.first_col, work.group}, full);
    } else {
      load_squares(weights, b, full, [&](int col) { return TmaCorner{work.first_col + col, k, work.group}; });
    }
  }

  static TW_DEVICE void load_fragments(Fragments& fragments, uint32_t a, int warp) {
    load_k_major_fragments(fragments, a + 16 * warp * kTileKBytes);
  }

  TW_DEVICE void finish(const Work& work, ConvertAccumulator& accumulator, int warp, auto&) const {
    add_bias<float, kTile>(accumulator, problem.bias, work.group, work.first_col);
    store_accumulator<float, kTile>(accumulator, part_of(problem.out, work), 16 * warp + threadIdx.x % 32 / 4, 8);
  }
};

template <Math kMath>
struct WgradPolicy : Tf32Policy<kMath, Lines::kMnMajorEvensFirst> {
  TensorMap left;
  TensorMap right;
  SplitKTarget target;

  TW_DEVICE bool begin() const { return begin_split_k(target); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const { schedule_split_k(scheduler, target, kTile, kTile); }

  TW_DEVICE void load_a(const Work& work, int k, char* a, Barrier& full) const {
    load_squares(left, a, full,
                 [&](int col) { return ragged_corner(work.first_row + col, work.first_k + k, work.k - k); });
  }

  TW_DEVICE void load_b(const Work& work, int k, char* b, Barrier& full) const {
    load_squares(right, b, full,
                 [&](int col) { return ragged_corner(work.first_col + col, work.first_k + k, work.k - k); });
  }

  static TW_DEVICE void load_fragments(Fragments& fragments, uint32_t a, int warp) {
    load_mn_major_fragments(fragments, a + warp / 2 * kSquareBytes, warp % 2);
  }

  TW_DEVICE void finish(const Work& work, const ConvertAccumulator& accumulator, int warp, auto&) const {
    store_accumulator<float, kTile>(accumulator, part_of(destination(target, work.group, work.slot), work),
                                    16 * warp + threadIdx.x % 32 / 4 * 2, 1);
  }
};

}  // namespace

void launch_convert_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu) {
  uint32_t* const counter = claim_counter(plan.partition.ranges * ceil_div(problem.out.cols, kTile), plan.blocks, gpu);
  const bool k_major = problem.weights.is_transposed();
  const TensorMap rows = TensorMap::ragged(problem.inputs, kTile);
  const TensorMap weights = k_major ? TensorMap::of_stack(problem.weights.transposed(), kTile)
                                    : TensorMap::of_stack(problem.weights, kTf32TileK);
  with_constant<Math::kTf32, Math::kFloat32>(plan.math, [&]<Math kMath>() {
    with_constant<Lines::kKMajor, Lines::kMnMajor>(k_major ? Lines::kKMajor : Lines::kMnMajor, [&]<Lines kLines>() {
      launch_convert(SegmentPolicy<kMath, kLines>{{}, rows, weights, problem, plan.partition}, counter, plan, gpu);
    });
  });
}

void launch_convert_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  const TensorMap left = TensorMap::ragged(problem.left, kTf32TileK),
                  right = TensorMap::ragged(problem.right, kTf32TileK);
  with_constant<Math::kTf32, Math::kFloat32>(plan.math, [&]<Math kMath>() {
    launch_convert(WgradPolicy<kMath>{{}, left, right, target}, split_k_counter(target, plan, gpu), plan, gpu);
  });
}

}  // namespace tilewright::gemm
