// Which steps of a layer share a kernel, with which tiles, and why.
#pragma once

#include <bit>

#include "gemm/planner.h"
#include "kernels/moe/moe.h"

namespace tilewright::moe {

inline constexpr int kSortThreads = 256, kPassThreads = 256;

struct SortPlan {
  int span;  // slots per block
  int blocks;
  int64_t workspace_bytes;  // none if the blocks do without a kernel that counts
};

// Every block reads every block's counts, so there are few of them. Few slots are quicker counted again than launched
// for.
inline SortPlan sort_plan(int slots, int experts) {
  constexpr int kMostBlocks = 128, kCountsPerBlock = 18432, kRecountedSlots = 2048;
  const int most = std::clamp(larger(kCountsPerBlock, slots / 8) / (experts + 1), 1, kMostBlocks);
  const int span = round_up(ceil_div(larger(slots, 1), most), kSortThreads);
  const int blocks = ceil_div(larger<int64_t>(slots, 1), span);
  return {span, blocks, slots <= kRecountedSlots || blocks == 1 ? 0 : int64_t{4} * blocks * (experts + 1)};
}

struct Layer {
  int64_t rows;  // T * k
  int experts;
  Matrix hidden;  // or the output's gradient
  MatrixStack gate_up;
  MatrixStack down;
};

// How a GEMM gets the rows of `hidden`, or of the output's gradient, in the experts' order.
enum class Feed {
  kPlain,   // from a sorted copy, with the gate as a pass of its own
  kCopy,    // from a sorted copy
  kGather,  // as it loads them
};

struct LayerPlan {
  Feed first_gemm = Feed::kPlain;
  Feed gate_gradient = Feed::kPlain;
  Feed gate_up_gradient = Feed::kPlain;
  Feed down_gradient = Feed::kPlain;
};

inline gemm::Math math_of(const Matrix& matrix) { return gemm::choose_math(matrix.dtype, false); }

// The gate's 64 columns and their up projections make one block's 128.
inline int64_t paired_cols(int64_t inner) { return 2 * round_up(inner, gemm::kWsCols / 2); }

// Only TMA can send a row to both blocks of a cluster.
inline gemm::Plan gemm_plan(const Matrix& out, int64_t cols, int experts, bool gathers, const DeviceInfo& device) {
  return gemm::with_even_tiles(gemm::ws_plan(math_of(out), gathers ? 0 : cols, device), out.rows, cols, experts);
}

inline gemm::Plan wgrad_plan(const Matrix& sorted, int64_t routed_cols, int experts, const DeviceInfo& device) {
  return gemm::with_split_k(gemm::ws_plan(math_of(sorted), routed_cols, device), sorted.rows, experts, sorted.cols,
                            routed_cols, sorted.dtype);
}

inline LayerPlan plan_for(const Layer& layer, const DeviceInfo& device) {
  const int64_t hidden = layer.hidden.cols, inner = layer.down.first.cols;
  constexpr int kWidestFused = 1 << 21;  // an epilogue addresses its tile in 32 bits
  const auto suits_tma = [](const MatrixStack& weights) {
    return gemm::tma_reads(weights) && weights.first.col_stride == 1 && weights.stride > 0;
  };
  if (!device.hopper_kernels || element_bytes(layer.hidden.dtype) != 2 || layer.rows == 0 || layer.experts == 0 ||
      inner > kWidestFused || !suits_tma(layer.gate_up) || !suits_tma(layer.down) || !gemm::tma_reads(layer.hidden) ||
      !gemm::tiles_countable(layer.rows, larger(paired_cols(inner), hidden), layer.experts)) {
    return {};
  }
  // Gathering slows a GEMM by a quarter and a weight gradient by a tenth, and a copy takes as long however wide they
  // are. With few rows an expert, the weights' traffic hides the gathering.
  constexpr int kWidestGatheringGemm = 1536, kWidestGatheringWgrad = 4096;
  const bool few_rows = gemm::has_few_rows(layer.rows, layer.experts);
  const auto gemm_feed = [&](int64_t cols) {
    return cols <= kWidestGatheringGemm || few_rows ? Feed::kGather : Feed::kCopy;
  };
  // A gradient so small that an expert's rows are split over blocks is left to the grouped GEMM.
  const auto wgrad_feed = [&](int64_t cols) {
    const Matrix sorted = Matrix::dense(nullptr, layer.hidden.dtype, layer.rows, cols);
    const bool whole = hidden >= gemm::kWsCols && wgrad_plan(sorted, hidden, layer.experts, device).partition.by_group;
    return whole && (cols <= kWidestGatheringWgrad || few_rows) ? Feed::kGather : Feed::kPlain;
  };
  LayerPlan plan{gemm_feed(2 * inner), gemm_feed(inner), wgrad_feed(2 * inner), wgrad_feed(inner)};
  if (plan.gate_gradient == Feed::kCopy) plan.down_gradient = Feed::kPlain;  // the copy is there anyway
  return plan;
}

// ---- FP8

inline constexpr int kFp8Tile = 128;

// TMA sees two codes as one 16-bit element.
inline Matrix code_pairs(const Plane& codes, int64_t lines, int64_t k) {
  const bool whole = codes.col_stride == 1 && (codes.row_stride | k) % 2 == 0;
  return {codes.data, DType::kBFloat16, lines, k / 2, codes.row_stride / 2, whole};
}

inline Matrix input_pairs(const Fp8Gemm& problem) { return code_pairs(problem.inputs, problem.out.rows, problem.k); }

inline MatrixStack weight_pairs(const Fp8Gemm& problem) {
  const Matrix first = code_pairs(problem.weights.transposed(), problem.out.cols, problem.k);
  // A lone layer has the stride 0, which TMA refuses.
  return {first, problem.ptr.groups == 1 ? first.rows * first.row_stride : problem.weights.layer_stride / 2};
}

// FP8 tensor cores read only K-major operands.
inline gemm::Plan plan_for(const Fp8Gemm& problem, const DeviceInfo& device) {
  const Matrix& out = problem.out;
  const bool hopper = device.hopper_kernels && problem.format == Fp8::kE4M3 && problem.ptr.groups > 0 &&
                      gemm::tma_reads(input_pairs(problem)) && gemm::tma_reads(weight_pairs(problem).first) &&
                      weight_pairs(problem).stride > 0 && problem.weights.layer_stride % 16 == 0 && out.cols % 8 == 0;
  gemm::Plan plan{gemm::Kernel::kTiled, gemm::Math::kBFloat16, kFp8Tile, kFp8Tile, 1, device.sm_count};
  if (hopper) plan = gemm::ws_plan(plan.math, out.cols, device);
  return gemm::with_even_tiles(plan, out.rows, out.cols, larger(problem.ptr.groups, 1));
}

}  // namespace tilewright::moe
