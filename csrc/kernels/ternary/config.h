// Which kernel and tile a GEMM gets, and why.
#pragma once

#include "kernels/ternary/gemm_plan.h"
#include "kernels/ternary/mat_vec_plan.h"
#include "runtime/report.h"

namespace tilewright::ternary {

enum class Kernel {
  kMmaSm80,    // the mat-vec on tensor cores
  kMmaSm90,    // the same, with the same bits, fed by TMA
  kFma,        // the portable mat-vec
  kWgmmaSm90,  // the GEMM that unpacks in registers
};

// ---- The portable mat-vec. Each logical warp, of 32 lanes, takes a few rows.

inline constexpr int kFmaTokens = 8;  // in one pass over the weights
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

// ---- The choice, for a problem whose output is not empty.

inline bool has_mma(const Linear& problem, const DeviceInfo& device) {
  return !device.amd && problem.x.dtype != DType::kFloat32;
}

inline bool has_gemm(const Linear& problem, const DeviceInfo& device) {
  return has_mma(problem, device) && device.hopper_kernels && device.overrides.shared_mainloop != 1 &&
         problem.packed.format == kPq2 && padded_copy_bytes(problem.packed) <= kMaxWorkspaceBytes;
}

// Whether to unpack a slab at a time, for the gemm family's kernels.
inline bool takes_slabs_on_gpu(const Linear& problem, const DeviceInfo& device) {
  // Writing and reading a slab moves 15 times the packed bytes, and takes as long as a mat-vec with so many tokens.
  // The mat-vecs scale each group's sum and the GEMMs each weight, so under batch invariance one token takes a GEMM
  // too.
  const int most_tokens = device.batch_invariant ? 0 : has_mma(problem, device) ? 192 : 32;
  return problem.packed.cols == 0 || (!has_gemm(problem, device) && problem.tokens() > most_tokens);
}

struct Plan {
  Kernel kernel;
  MatVecPlan mat_vec;  // for kMmaSm80 and kMmaSm90
  GemmPlan gemm;       // for kWgmmaSm90
};

// For a problem that does not take slabs.
inline Plan plan_for(const Linear& problem, const DeviceInfo& device) {
  if (device.batch_invariant) return {Kernel::kWgmmaSm90, {}, gemm_plan(problem, device)};
  if (!has_mma(problem, device)) return {Kernel::kFma, {}, {}};
  const MatVecPlan mat_vec = mat_vec_plan(problem, device);
  if (problem.tokens() > kMmaTokens && has_gemm(problem, device)) {
    const GemmPlan gemm = gemm_plan(problem, device);
    const int64_t copy_nanoseconds = padded_copy_bytes(problem.packed) / 1200;
    if (gemm.nanoseconds + copy_nanoseconds < mat_vec.nanoseconds) return {Kernel::kWgmmaSm90, {}, gemm};
  }
  return {device.hopper_kernels ? Kernel::kMmaSm90 : Kernel::kMmaSm80, mat_vec, {}};
}

inline void describe(const Linear& problem, const DeviceInfo& device, Report& report) {
  const auto [kernel, mat_vec, gemm] = plan_for(problem, device);
  if (kernel == Kernel::kFma) {
    const int64_t passes = ceil_div(problem.tokens(), kFmaTokens);
    report.kernel("fma").grid(kFmaRows, kFmaTokens, ceil_div(problem.packed.rows, kFmaRows) * passes);
  } else if (kernel == Kernel::kWgmmaSm90) {
    report.kernel("wgmma_sm90");
    report.grid(gemm.warpgroups * kWarpgroupRows, gemm.tile_tokens, gemm.blocks,
                padded_copy_bytes(problem.packed) + gemm.partials_bytes());
  } else {
    report.kernel(kernel == Kernel::kMmaSm90 ? "mma_sm90" : "mma_sm80");
    report.grid(mat_vec.row_tile, mat_vec.token_tile, mat_vec.blocks * mat_vec.passes);
  }
}

}  // namespace tilewright::ternary
