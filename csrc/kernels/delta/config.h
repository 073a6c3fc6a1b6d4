// Which form of the delta rule a call gets, and why. The batch has no say, so it changes no bit of a sequence.
#pragma once

#include "kernels/delta/delta.h"
#include "runtime/report.h"

namespace tilewright::delta {

// ---- The recurrent form. A thread holds a patch of the state.

inline constexpr int kPatchRows = kDimMultiple, kPatchCols = 4, kLanesAcross = 8;
inline constexpr int kRecurrentCols = kLanesAcross * kPatchCols;  // of the state, for a block

// ---- The chunked form.

inline constexpr int kChunk = 64;
inline constexpr int kScanCols = 64;  // of the state, for a block

// What is known of a chunk and a value head before their state is. Let d[i] be the decay from the chunk's start through
// token i, and A[i][j] = beta[i] * k[i] . k[j] * d[i] / d[j] for j < i. The two lower triangles are
//   solver = (I + A)^-1 * diag(beta)    and    scores[i][j] = q[i] . k[j] * d[i] / d[j]
// Where keys are alike, the solver's terms cancel and 16 bits are too few. So a third holds what its rounding lost.
enum class Triangle { kSolver, kSolverRemainder, kScores };

struct alignas(16) ChunkSummary {
  // The triangles' blocks of 16 x 16 follow each other, row by row, and lie four abreast.
  static constexpr int kBlocksOfTriangle = 10, kSpareBlocks = 2, kAbreast = 4;
  static constexpr int kRows = (3 * kBlocksOfTriangle + kSpareBlocks) / kAbreast * 16;

  struct Decays {
    float from_start[kChunk];
    float to_end[kChunk];
  };

  uint16_t triangles[kRows][kChunk];
  Decays decays;

  TW_HOST_DEVICE static constexpr int first_block(Triangle triangle, int strip) {
    return static_cast<int>(triangle) * kBlocksOfTriangle + strip * (strip + 1) / 2;
  }
};

// Tensor cores need 16 bits, and a warp's registers hold its columns of the state for up to 128 keys' features.
inline bool is_chunked(const DeltaRule& problem) {
  return problem.v.bytes() == 2 && problem.key_dim <= 128 && problem.tokens() > 16;
}

// A block that has an SM to itself idles while it starts copies, so it gets warps for that. The bits stay the same.
inline bool scan_is_helped(const DeltaRule& problem, const DeviceInfo& device) {
  return problem.parts(kScanCols) <= device.sm_count;
}

inline int64_t summary_count(const DeltaRule& problem) { return problem.heads() * ceil_div(problem.tokens(), kChunk); }

// Of q or k at unit length.
inline int64_t normalized_bytes(const DeltaRule& problem) {
  return problem.normalize ? problem.q.layers * problem.q.rows * problem.q.cols * 2 : 0;
}

inline int64_t workspace_bytes(const DeltaRule& problem) {
  return summary_count(problem) * sizeof(ChunkSummary) + 2 * normalized_bytes(problem);
}

inline void describe(const DeltaRule& problem, const DeviceInfo&, Report& report) {
  if (is_chunked(problem)) {
    report.kernel("chunked").grid(kChunk, kScanCols, problem.parts(kScanCols), workspace_bytes(problem));
  } else {
    report.kernel("recurrent").set("math", "float32").grid(1, kRecurrentCols, problem.parts(kRecurrentCols));
  }
}

}  // namespace tilewright::delta
