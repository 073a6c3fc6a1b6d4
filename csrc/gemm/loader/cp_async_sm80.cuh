// One operand of the sm_80 kernel: its way from global memory into a stage, and from there into fragments.
//
// The operand is [MN, K], and a stage holds kTile of MN by 128 bytes of K, as 128-byte lines: K-major or, if
// kTransposed, MN-major. Any strides give the right result; they are fast where global memory is contiguous along the
// lines. A stage starts on 128 bytes.
#pragma once

#include "arch/conversions.cuh"
#include "arch/cp_async_sm80.cuh"
#include "arch/shared_memory_sm80.cuh"
#include "gemm/planner.h"

namespace tilewright::gemm {

template <class T, int kTile, int kThreads, bool kTransposed>
class MmaOperand {
 public:
  static constexpr int kTileK = kTileKBytes / sizeof(T);
  static constexpr int kStageBytes = kTile * kTileKBytes;

  TW_DEVICE explicit MmaOperand(const TensorView& operand) : mn_(static_cast<int>(operand.rows)) {
    const TensorView lines = kTransposed ? operand.transposed() : operand;
    line_stride_ = lines.row_stride;
    element_stride_ = lines.col_stride;
    access_bytes_ = lines.col_stride != sizeof(T) ? kStrided
                    : lines.rows_aligned(16)      ? 16
                    : lines.rows_aligned(8)       ? 8
                                                  : 4;
    next_ = access_bytes_ == 8   ? lines.at(Run<8>::first_line(), Run<8>::first_element())
            : access_bytes_ == 4 ? lines.at(Run<4>::first_line(), Run<4>::first_element())
                                 : lines.at(first_line(), unit() * kPerUnit);
  }

  // Starts copying the next k-tile, padded with zeros past `k_left` and past the last of MN.
  TW_DEVICE void copy_k_tile(uint32_t stage, int64_t k_left) {
    const int k = at_most(k_left, kTileK);
    const int lines = kTransposed ? k : mn_;
    const int length = kTransposed ? mn_ : k;
    const char* source = next_;
    if (access_bytes_ == 16) {
      const int valid = min(max(length - unit() * kPerUnit, 0), kPerUnit);
#pragma unroll
      for (int pass = 0; pass < kLines / kLineStep; ++pass, source += kLineStep * line_stride_) {
        const int line = first_line() + pass * kLineStep;
        copy_async<16>(stage + offset(line, unit()), source, line < lines ? valid * sizeof(T) : 0);
      }
    } else {
      copy_in_pieces(stage, source, line_stride_, element_stride_, lines, length, access_bytes_);
    }
    next_ += kTileK * (kTransposed ? line_stride_ : element_stride_);
  }

  // 32 of MN, from `mn`, by the `step`th 32 bytes of K: two A fragments, or two pairs of B
  // fragments.
  template <bool kIsB>
  static TW_DEVICE void load_fragments(uint32_t (&fragments)[2][4], uint32_t stage, int mn, int step) {
    const int lane = threadIdx.x % 32;
    if constexpr (kTransposed && sizeof(T) == 4) {
      // ldmatrix cannot transpose 32-bit elements. A takes neighbours in pairs, which reorders M.
      const auto address = [&](int half, int index) {
        return stage + offset(lane % 4, index / 4) + index % 4 * 4 + (8 * step + 4 * half) * 128;
      };
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int block = index / 2, part = index % 2;
        uint32_t* const pair = fragments[block] + 2 * part;
        if constexpr (kIsB) {
          load_shared(address(0, mn + 8 * index + lane / 4), pair[0]);
          load_shared(address(1, mn + 8 * index + lane / 4), pair[1]);
        } else {
          load_shared(address(part, mn + 16 * block + lane / 4 * 2), pair[0], pair[1]);
        }
      }
    } else {
      const int mn_half = lane >> (kIsB ? 4 : 3) & 1, k_half = lane >> (kIsB ? 3 : 4) & 1;
      const int first = mn + 8 * mn_half;
      const uint32_t corner =
          stage + (kTransposed ? offset(8 * k_half + lane % 8, first / 8) : offset(first + lane % 8, k_half));
      // Within the swizzle a move along a line flips bits, so one register serves all of a stage's addresses.
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const int along = kTransposed ? block : step, down = kTransposed ? step : block;
        load_matrices<kTransposed>(fragments[block], (corner ^ 32 * along) + 16 * down * 128);
      }
    }
  }

  // The row of A that row `index` of the A fragments stands for.
  static TW_DEVICE int row_of_a(int index) {
    return kTransposed && sizeof(T) == 4 ? (index & ~15) + index % 8 * 2 + index % 16 / 8 : index;
  }

 private:
  static constexpr int kStrided = 0;  // as access_bytes_
  static constexpr int kPerUnit = 16 / sizeof(T);
  static constexpr int kUnits = (kTransposed ? kTile : kTileK) / kPerUnit;
  static constexpr int kLines = kTransposed ? kTileK : kTile;
  static constexpr int kLineStep = kThreads / kUnits;
  static_assert(kUnits % 8 == 0 && kLines % kLineStep == 0);

  static TW_DEVICE int unit() { return threadIdx.x % kUnits; }
  static TW_DEVICE int first_line() { return threadIdx.x / kUnits; }

  // Lines longer than 128 bytes continue in further blocks of kLines.
  static TW_DEVICE uint32_t offset(int line, int unit) {
    const uint32_t block = unit / 8 * kLines * 128;
    // One access reads two neighbouring units of four consecutive lines.
    if constexpr (kTransposed && sizeof(T) == 4) return block + line * 128 + ((unit % 8 ^ line % 4 * 2) << 4);
    return block + swizzled(line, unit % 8);
  }

  // A thread's share of contiguous lines that start off 16 bytes: the same kBytes of kCount consecutive lines.
  // Neighbouring lanes take neighbouring pieces, so that a warp's access is coalesced and meets no bank conflict.
  template <int kBytes>
  struct Run {
    static constexpr int kPerPiece = kBytes / sizeof(T);
    static constexpr int kPieces = kUnits * 16 / kBytes;
    static constexpr int kCount = kLines * kPieces / kThreads;
    static_assert(kThreads % kPieces == 0 && kCount % 8 == 0);

    static TW_DEVICE int first_line() { return threadIdx.x / kPieces * kCount; }
    static TW_DEVICE int first_element() { return threadIdx.x % kPieces * kPerPiece; }
    static TW_DEVICE int valid(int length) { return min(max(length - first_element(), 0), kPerPiece); }
    static TW_DEVICE uint32_t offset_in(int line) {
      return offset(line, first_element() / kPerUnit) + first_element() % kPerUnit * sizeof(T);
    }
  };

  // Every kStep-th line of a run from `line`, which `source` points into.
  template <int kBytes, int kStep>
  static TW_DEVICE void copy_run(uint32_t stage, const char* source, int64_t line_stride, int line, int lines,
                                 int length) {
    const int valid_bytes = Run<kBytes>::valid(length) * sizeof(T);
#pragma unroll 8
    for (int index = 0; index < Run<kBytes>::kCount; index += kStep, source += kStep * line_stride) {
      copy_async<kBytes>(stage + Run<kBytes>::offset_in(line + index), source, line + index < lines ? valid_bytes : 0);
    }
  }

  // 16-bit lines may start in the middle of a word, where cp.async cannot. Lines two apart start alike.
  static TW_DEVICE void copy_run_of_pairs(uint32_t stage, const char* source, int64_t line_stride, int lines,
                                          int length) {
    using Pairs = Run<4>;
    constexpr int kLinesInFlight = 4;  // with more, the main loop spills
    const int valid = Pairs::valid(length), end = Pairs::first_line() + Pairs::kCount;
#pragma unroll 1
    for (int first = Pairs::first_line(); first < Pairs::first_line() + 2; ++first, source += line_stride) {
      if (reinterpret_cast<uintptr_t>(source) % 4 == 0) {
        copy_run<4, 2>(stage, source, line_stride, first, lines, length);
        continue;
      }
      const char* pair = source;
#pragma unroll 1
      for (int line = first; line < end; line += 2 * kLinesInFlight) {
        uint32_t words[kLinesInFlight];
#pragma unroll
        for (int index = 0; index < kLinesInFlight; ++index, pair += 2 * line_stride) {
          const auto* halves = reinterpret_cast<const uint16_t*>(pair);
          const int count = line + 2 * index < lines ? valid : 0;
          words[index] = (count > 0 ? __ldg(halves) : 0) | uint32_t(count > 1 ? __ldg(halves + 1) : 0) << 16;
        }
#pragma unroll
        for (int index = 0; index < kLinesInFlight; ++index)
          store_shared(stage + Pairs::offset_in(line + 2 * index), words[index]);
      }
    }
  }

  static TW_DEVICE void copy_strided(uint32_t stage, const char* source, int64_t line_stride, int64_t element_stride,
                                     int lines, int length) {
    const int valid_in_line = min(max(length - unit() * kPerUnit, 0), kPerUnit);
#pragma unroll 1
    for (int line = first_line(); line < kLines; line += kLineStep, source += kLineStep * line_stride) {
      const uint32_t address = stage + offset(line, unit());
      const int valid = line < lines ? valid_in_line : 0;
      if (element_stride == 0 && valid == kPerUnit) {  // a broadcast, such as the gradient of a sum
        const uint32_t word = sizeof(T) == 4 ? __ldg(reinterpret_cast<const uint32_t*>(source))
                                             : __ldg(reinterpret_cast<const uint16_t*>(source)) * 0x10001u;
        store_shared(address, {word, word, word, word});
      } else if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          copy_async<4>(address + 4 * word, source + word * element_stride, word < valid ? 4 : 0);
        }
      } else {
        uint32_t words[4] = {};
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          const auto* half = reinterpret_cast<const uint16_t*>(source + index * element_stride);
          if (index < valid) words[index / 2] |= uint32_t{__ldg(half)} << index % 2 * 16;
        }
        store_shared(address, words);
      }
    }
  }

  // Not inlined, so that its addresses take no registers from the main loop.
  static __device__ __noinline__ void copy_in_pieces(uint32_t stage, const char* source, int64_t line_stride,
                                                     int64_t element_stride, int lines, int length, int access_bytes) {
    if (access_bytes == kStrided) {
      copy_strided(stage, source, line_stride, element_stride, lines, length);
    } else if (access_bytes == 8) {
      copy_run<8, 1>(stage, source, line_stride, Run<8>::first_line(), lines, length);
    } else if constexpr (sizeof(T) == 4) {
      copy_run<4, 1>(stage, source, line_stride, Run<4>::first_line(), lines, length);
    } else {
      copy_run_of_pairs(stage, source, line_stride, lines, length);
    }
  }

  const char* next_;
  int64_t line_stride_;
  int64_t element_stride_;
  int mn_;
  int access_bytes_;
};

// A pipeline of kMmaStages k-tiles, each A's and then B's.
template <class A, class B>
class CpAsyncLoader {
 public:
  TW_DEVICE explicit CpAsyncLoader(const Gemm& tile) : a_(tile.a), b_(tile.b.transposed()), k_to_copy_(tile.a.cols) {
    __syncthreads();  // the last tile's output has left shared memory
#pragma unroll 1
    for (int stage = 0; stage < kMmaStages - 1; ++stage) copy(stage);
  }

  static TW_DEVICE void* shared() {
    extern __shared__ __align__(128) uint4 stages[];
    return stages;
  }

  TW_DEVICE bool has_next() const { return k_to_copy_ + (kMmaStages - 1) * A::kTileK > 0; }

  TW_DEVICE uint32_t next() {
    wait_for_copies<kMmaStages - 2>();
    __syncthreads();
    const int stage = stage_;
    copy((stage + kMmaStages - 1) % kMmaStages);
    stage_ = (stage + 1) % kMmaStages;
    return address(stage);
  }

 private:
  static TW_DEVICE uint32_t address(int stage) { return shared_address(shared()) + stage * 2 * A::kStageBytes; }

  TW_DEVICE void copy(int stage) {
    if (k_to_copy_ > 0) {
      a_.copy_k_tile(address(stage), k_to_copy_);
      b_.copy_k_tile(address(stage) + A::kStageBytes, k_to_copy_);
    }
    k_to_copy_ -= A::kTileK;
    commit_copies();
  }

  A a_;
  B b_;
  int64_t k_to_copy_;
  int stage_ = 0;
};

}  // namespace tilewright::gemm
