// Which steps of a layer share a kernel, with which tiles, and why.
#pragma once

#include "gemm/planner.h"
#include "kernels/moe/moe.h"

namespace tilewright::moe {

inline constexpr int kSortThreads = 256;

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
  TensorView hidden;  // or the output's gradient
  TensorView gate_up;
  TensorView down;
  bool interleaved;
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

// Only TMA can send a row to both blocks of a cluster. Relaying gathered rows costs as much as gathering them twice.
template <class Problem>
gemm::Plan gated_plan(const Problem& problem, const DeviceInfo& device) {
  const gemm::Math math = gemm::choose_math(problem.weights.dtype, false);
  return gemm::with_even_tiles(gemm::ws_plan(math, problem.inputs.indices ? 0 : problem.cols(), device), problem.rows(),
                               problem.cols(), problem.ptr.groups());
}

inline LayerPlan plan_for(const Layer& layer, const DeviceInfo& device) {
  const int64_t hidden = layer.hidden.cols, inner = layer.down.cols;
  constexpr int kWidestFused = 1 << 21;  // an epilogue addresses its tile in 32 bits
  const auto suits_tma = [&](const TensorView& weights) {
    return gemm::tma_reads_weights(weights) && weights.is_transposed() == layer.interleaved &&
           gemm::has_own_layers(weights);
  };
  if (!device.hopper_kernels || layer.hidden.bytes() != 2 || layer.rows == 0 || layer.experts == 0 ||
      inner > kWidestFused || !suits_tma(layer.gate_up) || !suits_tma(layer.down) || !gemm::tma_reads(layer.hidden) ||
      inner % 8 || !gemm::tiles_countable(layer.rows, larger(GatedGemm::paired_cols(inner), hidden), layer.experts)) {
    return {};
  }
  // Gathering slows a GEMM by a sixth and a weight gradient by a tenth, and a copy takes as long however wide they
  // are. With few rows an expert, the weights' traffic hides the gathering.
  constexpr int kWidestGatheringGemm = 1536, kWidestGatheringWgrad = 4096;
  const bool few_rows = gemm::has_few_rows(layer.rows, layer.experts);
  const auto gemm_feed = [&](int64_t cols) {
    return cols <= kWidestGatheringGemm || few_rows ? Feed::kGather : Feed::kCopy;
  };
  const auto wgrad_feed = [&](int64_t cols) {
    return hidden >= gemm::kWsCols && (cols <= kWidestGatheringWgrad || few_rows) ? Feed::kGather : Feed::kPlain;
  };
  LayerPlan plan{gemm_feed(2 * inner), gemm_feed(inner), wgrad_feed(2 * inner), wgrad_feed(inner)};
  if (plan.gate_gradient == Feed::kCopy) plan.down_gradient = Feed::kPlain;  // the copy is there anyway
  return plan;
}

// Whether the gate and the casts around it are one pass. A block's columns are then all gates or all up projections.
inline bool casts_in_gate(const Layer& layer, const DeviceInfo& device) {
  return device.hopper_kernels && layer.hidden.bytes() == 2 && layer.experts > 0 && layer.rows > 0 &&
         !layer.interleaved && layer.down.cols % gemm::kScaleBlock == 0;
}

inline void describe(const Sort& problem, const DeviceInfo&, Report& report) {
  const SortPlan plan = sort_plan(problem.experts.size(), problem.expert_count);
  report.kernel("counting_sort").set("math", "int32").grid(1, plan.span, plan.blocks, plan.workspace_bytes);
}

inline void describe(const Gather&, const DeviceInfo&, Report& report) { report.kernel("gather"); }
inline void describe(const Combine&, const DeviceInfo&, Report& report) { report.kernel("combine"); }

template <class Problem>
void describe(const Problem& problem, const DeviceInfo& device, Report& report)
  requires std::is_same_v<Problem, GatedGemm> || std::is_same_v<Problem, GatedGradient>
{
  describe(gated_plan(problem, device), report, problem.inputs.indices ? "gathered_gated_" : "gated_");
}

}  // namespace tilewright::moe
