// Which kernel and tile a GEMM gets, and why.
#pragma once

#include <array>

#include "kernels/ternary/ternary.h"
#include "runtime/report.h"

namespace tilewright::ternary {

enum class Kernel {
  kMmaSm80,    // the mat-vec on tensor cores
  kMmaSm90,    // the same, with the same bits, fed by TMA
  kFma,        // the portable mat-vec
  kWgmmaSm90,  // the GEMM that unpacks in registers
};

// A mat-vec multiplies this many tokens in one pass over the weights.
inline constexpr int kPassTokens = 8;

// On tensor cores every pass is equally full, since TMA is slow to fill rows past the end.
inline int tokens_of_pass(const Linear& problem) {
  return ceil_div(problem.tokens(), ceil_div(problem.tokens(), kPassTokens));
}

// ---- The mat-vec on tensor cores. Each step of a tile gives one group to each warp.

inline constexpr int kMatVecWarps = 8;
inline constexpr int kMaxStages = 4;
// For each block. This covers the time in which no block loads; more would delay the loads of the kernel in front.
inline constexpr int kPrefetchBytes = 48 << 10;
inline constexpr int kMmaRows = 16;
// Unpacking bounds the kernel, so half an mma's rows cost little more than half. Larger tiles run out of registers.
inline constexpr std::array kRowTiles = {16, 24, 32, 40, 48};

// A stage holds a group of x for each warp and token, then a line of weights for each row. A line is an odd multiple
// of 16 bytes, so that eight of them cover every bank.
TW_HOST_DEVICE constexpr int line_bytes(Format format) { return kMatVecWarps * format.group_bytes(); }
TW_HOST_DEVICE constexpr int stage_x_bytes(Format format, int tokens) {
  return kMatVecWarps * tokens * format.group * 2;
}

// In floats, between the tokens of a tile's partials. The padding spreads them over the banks.
TW_HOST_DEVICE constexpr int partials_pitch(int row_tile) { return kMatVecWarps * row_tile + 4; }

// A Hopper SM then holds one block of the next mat-vec too, and one of a norm between them.
inline int mat_vec_shared_bytes(const DeviceInfo& device) { return smaller(104 << 10, device.shared_bytes - 2048); }

struct MatVecPlan {
  int row_tile;
  int blocks;
  int tiles;      // of each block
  int tile_rows;  // as even as can be, and at most row_tile
  int stage_bytes;
  int stages;
  int steps;           // of a tile
  int prefetch_bytes;  // of each row of the first tile
  int overlap_steps;   // a block lets the next kernel start when it has so many steps left to load

  // For one pass, as an H100 takes it. Each tile reads x again, which costs as much as 8 rows.
  int64_t nanoseconds() const { return int64_t{tiles} * steps * (row_tile + 8) * 10; }
};

// Every SM gets a block, even where that leaves tiles part empty. An idle one would take two blocks of the
// next kernel, which would then last twice as long. So would one that fell idle before that kernel was launched, which
// takes some microseconds if a norm comes between. Launched much sooner, its prefetch would delay this one's loads.
inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device, int row_tile) {
  const Packed& packed = problem.packed;
  const int tokens = tokens_of_pass(problem);
  MatVecPlan plan{};
  plan.row_tile = row_tile;
  plan.blocks = at_most(packed.rows, device.sm_count);
  plan.tiles = ceil_div(packed.rows, plan.blocks * row_tile);
  plan.tile_rows = ceil_div(packed.rows, plan.blocks * plan.tiles);
  plan.stage_bytes = round_up(stage_x_bytes(packed.format, tokens) + row_tile * line_bytes(packed.format), 256);
  const int partials_bytes = tokens * partials_pitch(row_tile) * 4;
  plan.stages = smaller((mat_vec_shared_bytes(device) - partials_bytes) / plan.stage_bytes, kMaxStages);
  plan.steps = ceil_div(packed.groups(), kMatVecWarps);
  plan.prefetch_bytes = at_most(packed.row_bytes(), kPrefetchBytes / plan.tile_rows);
  plan.overlap_steps = larger(kMaxStages + 1, plan.tiles * plan.steps / 8);
  return plan;
}

inline MatVecPlan mat_vec_plan(const Linear& problem, const DeviceInfo& device) {
  MatVecPlan best = mat_vec_plan(problem, device, kRowTiles[0]);
  for (const int row_tile : kRowTiles) {
    const MatVecPlan plan = mat_vec_plan(problem, device, row_tile);
    if (const int pinned = device.overrides.row_tile;
        pinned >= 0 ? row_tile <= pinned : plan.nanoseconds() < best.nanoseconds())
      best = plan;
  }
  return best;
}

// ---- The portable mat-vec. Each logical warp, of 32 lanes, takes a few rows.

inline constexpr int kFmaWarps = 4;
inline constexpr int kFmaWarpRows = 4;
inline constexpr int kFmaRows = kFmaWarps * kFmaWarpRows;

// ---- Slabs.

// Just under 64 MB, the workspace's limit. Wider slabs give the GEMM taller tiles.
inline constexpr int64_t kGpuSlabBytes = 60 << 20;
inline constexpr int64_t kCpuSlabBytes = 16 << 20;

inline bool takes_slabs_on_cpu(const Linear& problem) { return problem.tokens() > 32 || problem.packed.cols == 0; }

// How many of `count` lines of `line_bytes` a slab holds. Slabs are equal, and whole tiles where there is room.
inline int64_t slab_lines(int64_t count, int64_t line_bytes, int64_t slab_bytes) {
  const int64_t room = larger<int64_t>(slab_bytes / larger<int64_t>(line_bytes, 1), kHalfwordCodes);
  const int granule = room >= 256 ? 256 : kHalfwordCodes;
  return smaller(round_up(ceil_div(count, ceil_div(count, room / granule * granule)), granule), count);
}

// ---- Padding. Only a multiple of four groups makes rows that the GEMM can read, and an odd number makes rows that no
// asynchronous copy can. Making a padded copy takes about as long as one pass over it. A pass over rows in 4-byte
// pieces takes twice as long, and over halfwords ten times.

inline constexpr int64_t kMaxCopyBytes = 48 << 20;  // with stream-K's partials

inline int64_t padded_row_bytes(const Packed& packed) {
  return round_up(packed.row_bytes(), line_bytes(packed.format));
}

// Of the padded copy that the kernels on tensor cores read, or 0 if they read the weights as they are.
inline int64_t padded_copy_bytes(const Linear& problem) {
  const Packed& packed = problem.packed;
  const int64_t bytes = packed.rows * padded_row_bytes(packed);
  return packed.alignment() < (problem.tokens() > kPassTokens ? 8 : 4) && bytes <= kMaxCopyBytes ? bytes : 0;
}

// ---- The GEMM. A warpgroup takes 64 rows, in k-tiles of four groups: the fewest whose bytes are a multiple of 8.

inline constexpr int kWarpgroupRows = 64;
inline constexpr int kTileK = 512;

// As many as the registers allow, beside the producer's.
TW_HOST_DEVICE constexpr int most_warpgroups(int tile_tokens) { return tile_tokens > 128 ? 2 : 4; }

// Some k-tiles of a tile.
struct Piece {
  uint32_t tile;
  int begin;
  int end;

  TW_HOST_DEVICE bool empty() const { return begin >= end; }
};

// Blocks take whole tiles in rounds. If the last round would leave most of them idle, stream-K spreads the k-tiles of
// the last two evenly. A block then starts with the first k-tiles of its last tile, and passes their accumulator to the
// next block, which ends by going on from it. So no block waits long, and the bits are those of a whole tile.
struct GemmPlan {
  int warpgroups;
  int tile_tokens;
  int loaded_tokens;  // of a tile, as even as can be: TMA is slow to fill rows past the end
  int k_tiles;        // of a tile
  int blocks;
  int64_t row_tiles;
  int64_t tiles;
  int stream_k_tiles;
  int stream_k_span;  // of their k-tiles, for each block; more than a tile's
  int64_t nanoseconds;

  TW_HOST_DEVICE int tile_bytes() const { return warpgroups * kWarpgroupRows * tile_tokens * 4; }
  int64_t stream_k_bytes() const { return stream_k_tiles ? int64_t{blocks} * tile_bytes() : 0; }

  // Empty after the block's last.
  TW_HOST_DEVICE Piece piece(int block, uint32_t index) const {
    const uint32_t whole_tiles = tiles - stream_k_tiles, tile = index * blocks + block;
    if (tile < whole_tiles) return {tile, 0, k_tiles};
    const int begin = block * stream_k_span, end = smaller(begin + stream_k_span, stream_k_tiles * k_tiles);
    const int stream_k_tile = (end - 1) / k_tiles - static_cast<int>(index - whole_tiles / blocks);
    if (begin >= end) return {};
    return {whole_tiles + stream_k_tile, larger(begin - stream_k_tile * k_tiles, 0),
            smaller(end - stream_k_tile * k_tiles, k_tiles)};
  }
};

inline GemmPlan gemm_plan(const Linear& problem, const DeviceInfo& device, int warpgroups, int tile_tokens,
                          bool stream_k) {
  GemmPlan plan{};
  plan.warpgroups = warpgroups;
  plan.tile_tokens = tile_tokens;
  plan.k_tiles = ceil_div(problem.packed.cols, kTileK);
  plan.row_tiles = ceil_div(problem.packed.rows, warpgroups * kWarpgroupRows);
  const int64_t token_tiles = ceil_div(problem.tokens(), tile_tokens);
  plan.loaded_tokens = ceil_div(problem.tokens(), token_tiles);
  plan.tiles = plan.row_tiles * token_tiles;
  plan.blocks = at_most(plan.tiles, device.sm_count);
  if (stream_k && plan.tiles % plan.blocks) {
    plan.stream_k_tiles = plan.blocks + plan.tiles % plan.blocks;
    plan.stream_k_span = ceil_div(plan.stream_k_tiles * plan.k_tiles, plan.blocks);
  }
  // For 16 columns, as an H100 takes them.
  const int step = 14 + warpgroups * (16 + tile_tokens * 7 / 32);
  const int64_t k_tile = kTileK / 16 * step;
  plan.nanoseconds = ceil_div(plan.tiles - plan.stream_k_tiles, plan.blocks) * (plan.k_tiles * k_tile + 2000);
  if (plan.stream_k_tiles) plan.nanoseconds += plan.stream_k_span * k_tile + 6000 + plan.tile_bytes() / 32;
  return plan;
}

inline GemmPlan gemm_plan(const Linear& problem, const DeviceInfo& device) {
  GemmPlan best{};
  for (const int tile_tokens : {32, 64, 128, 160, 256}) {
    for (int warpgroups = most_warpgroups(tile_tokens); warpgroups > 0; --warpgroups) {
      for (const bool stream_k : {false, true}) {
        const GemmPlan plan = gemm_plan(problem, device, warpgroups, tile_tokens, stream_k);
        if (padded_copy_bytes(problem) + plan.stream_k_bytes() > kMaxCopyBytes) continue;
        if (!best.blocks || plan.nanoseconds < best.nanoseconds) best = plan;
      }
    }
  }
  return best;
}

// ---- The choice, for a problem whose output is not empty.

inline bool has_mma(const Linear& problem, const DeviceInfo& device) {
  return !device.amd && problem.x.dtype != DType::kFloat32;
}

// Of the weights that the kernels on tensor cores read.
inline int mma_alignment(const Linear& problem) { return padded_copy_bytes(problem) ? 16 : problem.packed.alignment(); }

inline bool has_gemm(const Linear& problem, const DeviceInfo& device) {
  return has_mma(problem, device) && device.hopper_kernels && device.overrides.shared_mainloop != 1 &&
         problem.packed.format == kPq2 && mma_alignment(problem) >= 8;
}

// Whether to unpack a slab at a time, for the gemm family's kernels.
inline bool takes_slabs_on_gpu(const Linear& problem, const DeviceInfo& device) {
  // Writing and reading a slab moves 15 times the packed bytes, and takes as long as so many passes.
  const int most_passes = has_mma(problem, device) ? 16 : 4;
  return problem.packed.cols == 0 || (!has_gemm(problem, device) && problem.tokens() > most_passes * kPassTokens);
}

struct Plan {
  Kernel kernel;
  MatVecPlan mat_vec;  // for kMmaSm80 and kMmaSm90
  GemmPlan gemm;       // for kWgmmaSm90
};

// For a problem that does not take slabs.
inline Plan plan_for(const Linear& problem, const DeviceInfo& device) {
  if (!has_mma(problem, device)) return {Kernel::kFma, {}, {}};
  const MatVecPlan mat_vec = mat_vec_plan(problem, device);
  const int64_t passes = ceil_div(problem.tokens(), kPassTokens);
  if (passes > 1 && has_gemm(problem, device)) {
    const GemmPlan gemm = gemm_plan(problem, device);
    // A pass with all its tokens takes a third longer than with one.
    if (gemm.nanoseconds / passes < mat_vec.nanoseconds() * 4 / 3) return {Kernel::kWgmmaSm90, {}, gemm};
  }
  return {device.hopper_kernels && mma_alignment(problem) == 16 ? Kernel::kMmaSm90 : Kernel::kMmaSm80, mat_vec, {}};
}

inline void describe(const Linear& problem, const DeviceInfo& device, Report& report) {
  const auto [kernel, mat_vec, gemm] = plan_for(problem, device);
  const int64_t passes = ceil_div(problem.tokens(), kPassTokens), copy_bytes = padded_copy_bytes(problem);
  if (kernel == Kernel::kFma) {
    report.kernel("fma").grid(kFmaRows, kPassTokens, ceil_div(problem.packed.rows, kFmaRows) * passes);
  } else if (kernel == Kernel::kWgmmaSm90) {
    report.kernel("wgmma_sm90");
    report.grid(gemm.warpgroups * kWarpgroupRows, gemm.tile_tokens, gemm.blocks, copy_bytes + gemm.stream_k_bytes());
  } else {
    report.kernel(kernel == Kernel::kMmaSm90 ? "mma_sm90" : "mma_sm80");
    report.grid(mat_vec.row_tile, kPassTokens, mat_vec.blocks * passes, copy_bytes);
  }
}

}  // namespace tilewright::ternary
