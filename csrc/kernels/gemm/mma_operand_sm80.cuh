// One operand of the sm_80 kernel: its way from global memory into a stage, and from there into fragments.
//
// The operand is a matrix of [outer, depth], and a stage holds kTile of outer by 128 bytes of depth, as
// 128-byte lines. They run along the depth or, if kTransposed, along the outer dimension. Any strides give
// the right result; they are fast where global memory is contiguous along the lines.
#pragma once

#include "device/numeric.cuh"
#include "device/shared_memory.cuh"
#include "kernels/gemm/config.h"

namespace tilewright::gemm {

template <class T, int kTile, int kThreads, bool kTransposed>
class MmaOperand {
 public:
  static constexpr int kDepth = kChunkBytes / sizeof(T);
  static constexpr int kStageBytes = kTile * kChunkBytes;

  TW_DEVICE explicit MmaOperand(const Matrix& operand) : outer_(static_cast<int>(operand.rows)) {
    const Matrix lines = kTransposed ? operand.transposed() : operand;
    line_stride_ = lines.row_stride;
    element_stride_ = lines.col_stride;
    access_bytes_ = lines.rows_aligned(16) ? 16 : lines.rows_aligned(8) ? 8 : 4;
    next_ = &element<T>(lines, first_line(), unit() * kPerUnit);
  }

  // Starts copying the next chunk of depth, padded with zeros past `depth_left` and past the outer extent.
  TW_DEVICE void copy_chunk(uint32_t stage, int64_t depth_left) {
    const int depth = at_most(depth_left, kDepth);
    const int lines = kTransposed ? depth : outer_;
    const int length = kTransposed ? outer_ : depth;
    const T* source = next_;
    if (access_bytes_ == 16) {
      const int valid = min(max(length - unit() * kPerUnit, 0), kPerUnit);
#pragma unroll
      for (int pass = 0; pass < kLines / kLineStep; ++pass, source += kLineStep * line_stride_) {
        const int line = first_line() + pass * kLineStep;
        copy_async<16>(stage + offset(line, unit()), source, line < lines ? valid * sizeof(T) : 0);
      }
    } else {
      copy_unaligned(stage, source, line_stride_, element_stride_, lines, length, access_bytes_);
    }
    next_ += kDepth * (kTransposed ? line_stride_ : element_stride_);
  }

  // 32 of outer, from `outer`, by the `step`th 32 bytes of depth: two A fragments, or two pairs of B
  // fragments.
  template <bool kIsB>
  static TW_DEVICE void load_fragments(uint32_t (&fragments)[2][4], uint32_t stage, int outer, int step) {
    const int lane = threadIdx.x % 32;
    if constexpr (kTransposed && sizeof(T) == 4) {
      // ldmatrix cannot transpose 32-bit elements. A takes neighbours in pairs, which reorders outer.
      const auto address = [&](int half, int index) {
        return stage + offset(lane % 4, index / 4) + index % 4 * 4 + (8 * step + 4 * half) * 128;
      };
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int block = index / 2, part = index % 2;
        uint32_t* const pair = fragments[block] + 2 * part;
        if constexpr (kIsB) {
          load_shared(address(0, outer + 8 * index + lane / 4), pair[0]);
          load_shared(address(1, outer + 8 * index + lane / 4), pair[1]);
        } else {
          load_shared(address(part, outer + 16 * block + lane / 4 * 2), pair[0], pair[1]);
        }
      }
    } else {
      const int outer_half = lane >> (kIsB ? 4 : 3) & 1, depth_half = lane >> (kIsB ? 3 : 4) & 1;
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const int first = outer + 16 * block + 8 * outer_half;
        load_matrices<kTransposed>(fragments[block],
                                   stage + (kTransposed ? offset(16 * step + 8 * depth_half + lane % 8, first / 8)
                                                        : offset(first + lane % 8, 2 * step + depth_half)));
      }
    }
  }

  // The outer index that row `index` of the A fragments stands for.
  static TW_DEVICE int outer_of_a(int index) {
    return kTransposed && sizeof(T) == 4 ? (index & ~15) + index % 8 * 2 + index % 16 / 8 : index;
  }

 private:
  static constexpr int kPerUnit = 16 / sizeof(T);
  static constexpr int kUnits = (kTransposed ? kTile : kDepth) / kPerUnit;
  static constexpr int kLines = kTransposed ? kDepth : kTile;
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

  // Not inlined, so that its addresses take no registers from the main loop.
  static __device__ __noinline__ void copy_unaligned(uint32_t stage, const T* own_unit, int64_t line_stride,
                                                     int64_t element_stride, int lines, int length, int access_bytes) {
    const T* const corner = own_unit - first_line() * line_stride - unit() * kPerUnit * element_stride;
    if (access_bytes == 8) {
      copy_pieces<8>(stage, corner, line_stride, 1, lines, length);
    } else {
      copy_pieces<4>(stage, corner, line_stride, element_stride, lines, length);
    }
  }

  // Neighbouring lanes take neighbouring pieces of a line. A thread takes even lines and then odd ones: with an odd
  // stride, one of the two kinds starts in the middle of a word, and must pass through registers.
  template <int kBytes>
  static TW_DEVICE void copy_pieces(uint32_t stage, const T* corner, int64_t line_stride, int64_t element_stride,
                                    int lines, int length) {
    constexpr int kPerPiece = kBytes / sizeof(T), kPieces = kUnits * 16 / kBytes;
    constexpr int kStep = 2 * kThreads / kPieces, kPasses = kLines / kStep;
    static_assert(kThreads % kPieces == 0 && kLines % kStep == 0);
    const int piece = threadIdx.x % kPieces, valid = min(max(length - piece * kPerPiece, 0), kPerPiece);
#pragma unroll 1
    for (int odd = 0; odd < 2; ++odd) {
      const int line = threadIdx.x / kPieces * 2 + odd, lines_left = valid > 0 ? lines - line : 0;
      const T* source = corner + line * line_stride + piece * kPerPiece * element_stride;
      const auto target = [&](int pass) {
        return stage + offset(line + pass * kStep, piece * kBytes / 16) + piece * kBytes % 16;
      };
      if (kBytes == 8 || sizeof(T) == 4 || (element_stride == 1 && reinterpret_cast<uintptr_t>(source) % 4 == 0)) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass, source += kStep * line_stride) {
          copy_async<kBytes>(target(pass), source, pass * kStep < lines_left ? valid * sizeof(T) : 0);
        }
      } else {
        uint16_t halves[kPasses][2] = {};
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass, source += kStep * line_stride) {
          if (pass * kStep < lines_left) halves[pass][0] = load_halfword_ahead(source);
          if (pass * kStep < lines_left && valid == 2) halves[pass][1] = load_halfword_ahead(source + element_stride);
        }
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) store_shared(target(pass), halves[pass][0] | halves[pass][1] << 16);
      }
    }
  }

  // Also brings what follows into L2, since the warp waits for each of these loads.
  static TW_DEVICE uint16_t load_halfword_ahead(const T* source) {
    uint16_t halfword;
    asm volatile("ld.global.nc.L2::256B.b16 %0, [%1];" : "=h"(halfword) : "l"(source));
    return halfword;
  }

  const T* next_;
  int64_t line_stride_;
  int64_t element_stride_;
  int outer_;
  int access_bytes_;
};

}  // namespace tilewright::gemm
