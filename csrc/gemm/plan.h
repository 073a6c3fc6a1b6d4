// The kernels' tiles, and how a problem's rows are shared out among their blocks.
#pragma once

#include <algorithm>

#include "gemm/problem.h"
#include "gemm/scheduler.h"

namespace tilewright::gemm {

enum class Kernel {
  kResidentSm90,         // narrow GEMMs: the weight stays in shared memory while rows pass through
  kWarpSpecialisedSm90,  // wide 16-bit GEMMs and 16-bit weight gradients: both operands pass through
  kConvertSm90,          // wide float32 GEMMs and weight gradients: one operand is converted on the way
  kFusedSm90,            // both gradients of a narrow GEMM
  kFewRowsSm90,          // 16-bit GEMMs with too few of the warp-specialised kernel's tiles to fill the GPU
  kUnalignedSm90,        // GEMMs and weight gradients whose rows are no multiple of 16 bytes apart
  kCutlassSm80,          // CUTLASS's grouped GEMMs
  kCutlassSm90,
  kCutlassSm100,
  kMmaSm80,  // any shape and strides
  kTiled,    // any shape and strides, in float64 or on AMD
  kSimt,     // bias gradients
};

// kFloat32 is 3xTF32, added up outside the tensor cores.
enum class Math { kBFloat16, kFloat16, kTf32, kFloat32, kFloat64, kPlainFloat32, kFp8 };

struct Plan {
  Kernel kernel;
  Math math;
  int tile_rows;  // of the output, per block
  int tile_cols;
  int cluster = 1;
  int64_t blocks = 1;
  Partition partition = {};
  int64_t workspace_bytes = 0;
};

inline constexpr int64_t kMaxPartialBytes = 48 << 20;
// The tensor cores' accumulator truncates. Over this many rows it loses at most 2^-12 of a sum of one sign.
inline constexpr int64_t kMaxRowsPerAccumulator = 1 << 15;
// Every kernel steps through K 128 bytes at a time.
inline constexpr int kTileKBytes = 128;

inline Math choose_math(DType dtype, bool allow_tf32) {
  switch (dtype) {
    case DType::kBFloat16:
      return Math::kBFloat16;
    case DType::kFloat16:
      return Math::kFloat16;
    case DType::kFloat32:
      return allow_tf32 ? Math::kTf32 : Math::kFloat32;
    default:
      return Math::kFloat64;
  }
}

// Of one split-K partial of `dtype` operands. Each starts on a multiple of 16 bytes.
TW_HOST_DEVICE constexpr int64_t partial_bytes(int64_t rows, int64_t cols, DType dtype) {
  return round_up(rows * cols, 4) * element_bytes(accumulator_dtype(dtype));
}

// ---- Tiles of the kernels that every GPU has

inline constexpr int kTiledBlocksPerSm = 2;
inline constexpr int kMmaStages = 3;

constexpr int mma_shared_bytes(int tile) { return kMmaStages * 2 * tile * kTileKBytes; }

// As many as the registers allow: full fp32 holds two sets of accumulators.
constexpr int mma_blocks_per_sm(int tile, Math math) {
  return tile == 128 ? (math == Math::kFloat32 ? 1 : 2) : tile == 64 ? (math == Math::kFloat32 ? 3 : 4) : 8;
}

// A square tile, with `blocks` set to as many as the device runs at once.
inline Plan tiled_plan(Math math, int tile, const DeviceInfo& device) {
  if (math == Math::kFloat64 || device.amd) {
    if (math == Math::kTf32 || math == Math::kFloat32) math = Math::kPlainFloat32;
    tile = math == Math::kFloat64 ? 64 : std::max(tile, 64);
    return {Kernel::kTiled, math, tile, tile, 1, kTiledBlocksPerSm * device.sm_count};
  }
  const int fit = std::max(1, device.shared_bytes / (mma_shared_bytes(tile) + 1024));
  const int64_t blocks = std::min(fit, mma_blocks_per_sm(tile, math)) * device.sm_count;
  return {Kernel::kMmaSm80, math, tile, tile, 1, blocks};
}

// ---- Hopper

inline constexpr int kResidentRows = 128;
// Leaves six stages of rows beside the weights, enough to cover the memory latency.
inline constexpr int kResidentWeightBytes = 128 << 10;
inline constexpr int kWsRows = 256;
inline constexpr int kWsCols = 128;
inline constexpr int kConvertTile = 128;
inline constexpr int kFewRows = 64;
inline constexpr int kUnalignedRows = 128;
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1024;

// Of a dense FP8 GEMM's tiles.
TW_HOST_DEVICE constexpr int fp8_row_step(bool precise) { return precise ? 128 : 32; }

// Contiguous and distinct, with sizes and a stride that fit 32 bits.
inline bool has_plain_rows(const TensorView& matrix) {
  const auto fits = [](int64_t value) { return value > 0 && value < kMaxExtent; };
  return matrix.has_contiguous_rows() && fits(matrix.rows) && fits(matrix.cols) && fits(matrix.row_stride);
}

// Whether TMA can address the matrix as it is.
inline bool tma_reads(const TensorView& matrix) {
  return has_plain_rows(matrix) && matrix.rows_aligned(16) && matrix.cols * matrix.bytes() % 16 == 0;
}

// Weights may be transposed.
inline bool tma_reads_weights(const TensorView& stack) {
  return (tma_reads(stack) || tma_reads(stack.transposed())) && stack.layer_stride % 16 == 0 &&
         stack.layer_stride < int64_t{1} << 38;
}

// TMA cannot repeat one matrix for several groups.
inline bool has_own_layers(const TensorView& stack) { return stack.layers == 1 || stack.layer_stride > 0; }

// Full fp32 keeps the weights as a high and a low TF32 term.
TW_HOST_DEVICE constexpr int terms_of(Math math) { return math == Math::kFloat32 ? 2 : 1; }

TW_HOST_DEVICE constexpr int resident_weight_bytes(Math math, int k_tiles, int cols) {
  return k_tiles * kTileKBytes * cols * terms_of(math);
}

// The unaligned kernel reads each term of the weights as an [N, K] matrix with aligned rows, which it may have to make.
inline bool needs_packing(Math math, const TensorView& weights) {
  return terms_of(math) > 1 || !tma_reads(weights.transposed()) || !tma_reads_weights(weights) ||
         !has_own_layers(weights);
}

inline TensorView packed_weights(Math math, const TensorView& weights, void* workspace) {
  TensorView term = TensorView::dense(workspace, weights.dtype, weights.cols, weights.rows);
  // A k-tile of a row is then one cache line.
  term.row_stride = round_up(term.row_stride, term.row_stride > kTileKBytes ? kTileKBytes : 16);
  return term.stacked(weights.layers * terms_of(math), term.rows * term.row_stride);
}

// The columns of the widest useful panel of weights that fits, or 0 if it would be too narrow to pay.
inline int resident_panel(Math math, const TensorView& weights) {
  const int bytes = weights.bytes();
  const int k_tiles = at_most(ceil_div(weights.rows * bytes, kTileKBytes), 1024);
  int cols = 128;
  while (cols > 32 && (cols / 2 >= weights.cols || resident_weight_bytes(math, k_tiles, cols) > kResidentWeightBytes)) {
    cols /= 2;
  }
  if (resident_weight_bytes(math, k_tiles, cols) > kResidentWeightBytes) return 0;
  // Each panel reads the rows again, from L2. Only full fp32 has the arithmetic to hide that.
  const int64_t max_panels = math == Math::kFloat32 && cols > 32 ? 4 : 1;
  return ceil_div(weights.cols, cols) <= max_panels ? cols : 0;
}

// Two blocks side by side share their 256-row operand, which cuts L2 traffic by a third.
inline Plan ws_plan(Math math, int64_t cols, const DeviceInfo& device) {
  const int cluster = cols > kWsCols ? 2 : 1;
  return {Kernel::kWarpSpecialisedSm90, math, kWsRows, kWsCols, cluster, device.sm_count / cluster * cluster};
}

// Then a group is rarely more than one tile high, and reading the weights takes the time.
inline bool has_few_rows(int64_t rows, int groups) { return rows <= int64_t{64} * groups; }

inline bool own_mainloops(const DeviceInfo& device) { return device.overrides.shared_mainloop != 1; }

// ---- Partitions

// What a group costs beyond its rows: its matrix, and a pause in which `pause_bytes` could have moved. The
// cap keeps a crowd of empty groups from outweighing the rows.
inline int group_cost(int64_t rows, int groups, int64_t k, int64_t n, DType dtype, int pause_bytes) {
  const int64_t cost = (k * n + pause_bytes / element_bytes(dtype)) / std::max<int64_t>(k + n, 1);
  return std::max(1, at_most(std::min(cost, 2 * rows / std::max(groups, 1)), 1 << 16));
}

inline int64_t output_tiles(const Plan& plan, int64_t rows, int64_t cols) {
  return ceil_div(rows, plan.tile_rows) * ceil_div(cols, plan.tile_cols * plan.cluster);
}

// Blocks claim ranges in order, each just long enough to pay for loading its weights: memory is fastest when all
// blocks write near each other. Several panels get fixed ranges
// instead: their blocks must read the same rows at the same time to share them in L2.
inline Plan resident_plan(Math math, int cols, const SegmentGemm& problem, const DeviceInfo& device) {
  const int64_t rows = problem.inputs.rows, k = problem.inputs.cols, n = problem.out.cols;
  const int64_t panels = ceil_div(n, cols);
  const int cost = group_cost(rows, problem.ptr.groups(), k, n, problem.out.dtype, 64 << 10);
  const int64_t length = rows + int64_t{cost} * problem.ptr.groups();
  const int64_t workers = std::clamp<int64_t>(device.sm_count / panels, 1, ceil_div(length, kResidentRows));
  const int k_tiles = ceil_div(k * problem.out.bytes(), kTileKBytes);
  const int64_t range_bytes = std::max(256 << 10, 4 * resident_weight_bytes(math, k_tiles, cols));
  const int64_t claimable = length * (k + n) * problem.out.bytes() / range_bytes;
  if (panels > 1 || claimable < 3 * workers) {
    return {Kernel::kResidentSm90, math, kResidentRows, cols, 1, workers * panels, {workers, cost, 16}};
  }
  return {Kernel::kResidentSm90, math, kResidentRows, cols, 1, workers, {claimable, cost, kResidentRows}};
}

// Ranges one tile long, for a plan with square tiles.
inline Plan with_tile_ranges(Plan plan, const SegmentGemm& problem) {
  const int cost = plan.tile_rows / 2;
  plan.partition = {ceil_div(problem.out.rows + int64_t{cost} * problem.ptr.groups(), plan.tile_rows), cost,
                    plan.tile_rows};
  plan.blocks = std::min(plan.blocks, plan.partition.ranges * ceil_div(problem.out.cols, plan.tile_cols));
  return plan;
}

// However the rows are grouped, EvenTiles makes no more tiles than this.
inline int64_t most_even_tiles(const Plan& plan, int64_t rows, int64_t cols, int groups) {
  return output_tiles(plan, rows + (std::min<int64_t>(groups, rows) - 1) * plan.tile_rows, cols);
}

// Whether they can be counted in 32 bits, for tiles of 128 x 128 or more.
inline bool tiles_countable(int64_t rows, int64_t cols, int groups) {
  return (rows / 128 + groups + 1) * ceil_div(cols, 128) < int64_t{1} << 31;
}

// With no more blocks than there can be tiles.
inline Plan with_even_tiles(Plan plan, int64_t rows, int64_t cols, int groups) {
  plan.blocks = std::min(plan.blocks, most_even_tiles(plan, rows, cols, groups) * plan.cluster);
  return plan;
}

// One group's rows are known. Lower tiles then fill its last wave better, though each costs some rows more than it has.
inline Plan with_full_waves(Plan plan, int64_t rows, int64_t cols, int row_step = EvenTiles::kRowStep) {
  constexpr int kOverheadRows = 32, kLowest = 128;
  const auto cost = [&](const Plan& tried) {
    return ceil_div(output_tiles(tried, rows, cols), tried.blocks / tried.cluster) * (tried.tile_rows + kOverheadRows);
  };
  for (Plan lower = plan; (lower.tile_rows -= row_step) >= kLowest;) {
    if (cost(lower) < cost(plan)) plan = lower;
  }
  return plan;
}

// Split-K for a sum over each group's rows, into [k, n] outputs.
inline Plan with_split_k(Plan plan, int64_t rows, int groups, int64_t k, int64_t n, DType dtype) {
  const int64_t workers = plan.blocks / plan.cluster;
  const int64_t tiles = output_tiles(plan, k, n);
  const int64_t bytes_per_range = 2 * partial_bytes(k, n, dtype);
  const int64_t affordable = kMaxPartialBytes / bytes_per_range;
  const int64_t one_wave = std::min(workers / tiles, affordable);
  // With that many tiles a group fills much of the GPU by itself, and nothing need be summed twice.
  if (one_wave < (groups * tiles >= 4 * workers ? 4 : 2)) {
    plan.partition = {.ranges = groups, .by_group = true};
  } else {
    const int pause_bytes = static_cast<int>(std::min<int64_t>(96 << 10, (12 << 20) / plan.blocks));
    const int cost = group_cost(rows, groups, k, n, dtype, pause_bytes);
    const int64_t length = rows + int64_t{cost} * groups;
    // The fused kernel's blocks are busy enough to run at unequal speeds. Shrinking ranges even that out, where
    // there are the rows and the memory for their partials.
    const bool taper = plan.kernel == Kernel::kFusedSm90 && length >= 4096 * one_wave && affordable >= 4 * one_wave;
    const int waves = taper ? 4 : 1;
    const int64_t longest = length / (taper ? 2 : 1);
    const int64_t rounds =
        std::clamp<int64_t>(ceil_div(longest, one_wave * kMaxRowsPerAccumulator), 1, affordable / (one_wave * waves));
    // A range shorter than this would spend more on its partials than on its rows.
    const int64_t wave_ranges = std::min(one_wave * rounds, ceil_div(length, 256));
    plan.partition = {.ranges = wave_ranges * waves, .group_cost = cost, .alignment = 64, .waves = waves};
    plan.workspace_bytes = plan.partition.ranges * bytes_per_range;
  }
  plan.blocks = std::min(workers, plan.partition.ranges * tiles) * plan.cluster;
  return plan;
}

}  // namespace tilewright::gemm
