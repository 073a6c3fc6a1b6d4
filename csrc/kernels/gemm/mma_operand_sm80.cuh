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
    access_bytes_ = lines.rows_aligned(16) ? 16 : sizeof(T) == 4 || lines.rows_aligned(4) ? 4 : 2;
    next_ = &element<T>(lines, first_line(), unit() * kPerUnit);
  }

  // Starts copying the next chunk of depth, padded with zeros past `depth_left` and past the outer extent.
  TW_DEVICE void copy_chunk(uint32_t stage, int64_t depth_left) {
    const int depth = at_most(depth_left, kDepth);
    const int lines = kTransposed ? depth : outer_;
    const int valid = min(max((kTransposed ? outer_ : depth) - unit() * kPerUnit, 0), kPerUnit);
    const T* source = next_;
    if (access_bytes_ == 16) {
#pragma unroll
      for (int pass = 0; pass < kLines / kLineStep; ++pass, source += kLineStep * line_stride_) {
        const int line = first_line() + pass * kLineStep;
        copy_async<16>(stage + offset(line, unit()), source, line < lines ? valid * sizeof(T) : 0);
      }
    } else {
      copy_in_words(stage, source, line_stride_, element_stride_, lines, valid, access_bytes_);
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
  static __device__ __noinline__ void copy_in_words(uint32_t stage, const T* source, int64_t line_stride,
                                                    int64_t element_stride, int lines, int valid_in_line,
                                                    int access_bytes) {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll 1
    for (int line = first_line(); line < kLines; line += kLineStep, source += kLineStep * line_stride) {
      const uint32_t address = stage + offset(line, unit());
      const int valid = line < lines ? valid_in_line : 0;
      if (element_stride == 0 && valid == kPerUnit) {  // a broadcast, such as the gradient of a sum
        const uint32_t word = sizeof(T) == 4 ? __ldg(reinterpret_cast<const uint32_t*>(source))
                                             : __ldg(reinterpret_cast<const uint16_t*>(source)) * 0x10001u;
        store_shared(address, {word, word, word, word});
      } else if (sizeof(T) == 4 || access_bytes == 4) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          copy_async<4>(address + 4 * word, source + word * kPerWord * element_stride,
                        min(max(valid - word * kPerWord, 0), kPerWord) * sizeof(T));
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

  const T* next_;
  int64_t line_stride_;
  int64_t element_stride_;
  int outer_;
  int access_bytes_;
};

}  // namespace tilewright::gemm
