// A warp's 16 rows of wgmma's accumulator on their way to rows that start anywhere.
//
// Eight at a time are staged as far into 16 bytes as they lie in global memory. Whole sectors then leave in 16-byte
// stores, and only each row's head and tail go element by element.
#pragma once

#include "arch/conversions.cuh"

namespace tilewright::gemm {

class UnalignedOutput {
 public:
  // `out` is the warp's part, and may have no rows. With kOnePhase they are a multiple of 16 bytes apart.
  template <class Out, int kCols, bool kOnePhase = false>
  TW_DEVICE void store(const float (&accumulator)[kCols / 2], const TensorView& out) {
    static_assert(kCols * sizeof(Out) <= kMostBytes);
    const int lane = threadIdx.x % 32, rows = at_most(out.rows, 16), bytes = at_most(out.cols, kCols) * sizeof(Out);
    // Rows two apart then start equally far into a sector.
    constexpr int kPeriod = kOnePhase ? 2 : 8;
    const auto start = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(out.data)),
               step = static_cast<uint32_t>(out.row_stride);
    const auto phase = [&](int row) -> int { return (start + row * step) % kSectorBytes; };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      const int first = kOnePhase ? 0 : 8 * half;
      char* const own = lines_[lane / 4] + phase(kOnePhase ? 0 : first + lane / 4) % 16;
      if (kOnePhase && start % (2 * sizeof(Out)) == 0) {
        stage<Out, kCols, true>(accumulator + 2 * half, own);
      } else {
        stage<Out, kCols, false>(accumulator + 2 * half, own);
      }
      __syncwarp();
#pragma unroll
      for (int line = 0; line < kPeriod; ++line) {
        write_lines<sizeof(Out), 8 / kPeriod>(out.at(8 * half + line, 0), kPeriod * out.row_stride, line,
                                              phase(first + line), rows - 8 * half, bytes);
      }
      __syncwarp();
    }
  }

 private:
  // The last 16 bytes hold the shift, and keep the lines off each other's banks.
  static constexpr int kMostBytes = 32 * 16, kPitch = kMostBytes + 16;

  // This thread's pairs of one row.
  template <class Out, int kCols, bool kAligned>
  TW_DEVICE static void stage(const float* accumulator, char* line) {
    Out* const own = reinterpret_cast<Out*>(line) + threadIdx.x % 4 * 2;
#pragma unroll
    for (int col = 0; col < kCols; col += 8) {
      const float* const pair = accumulator + col / 2;
      Vector<Out, 2> values;
      if constexpr (sizeof(Out) == 2) {
        values = bit_cast<Vector<Out, 2>>(narrow_pair<kDTypeOf<Out>>(pair[0], pair[1]));
      } else {
        values = {pair[0], pair[1]};
      }
      if constexpr (kAligned) {
        *reinterpret_cast<Vector<Out, 2>*>(own + col) = values;
      } else {
        own[col] = values[0];
        own[col + 1] = values[1];
      }
    }
  }

  // kCount lines of one phase, evenly spaced from `first_line`, as far as they are below `lines`.
  template <int kBytes, int kCount>
  TW_DEVICE void write_lines(char* row, int64_t stride, int first_line, int phase, int lines, int bytes) {
    constexpr int kStep = 8 / kCount;
    const int lane = threadIdx.x % 32;
    const int head = min(-phase & (kSectorBytes - 1), bytes), tail = head + ((bytes - head) & -kSectorBytes);
    // Half the lanes take the head, and half the tail.
    const uint32_t unit = head + 16 * lane, edge = (lane < 16 ? 0 : tail) + lane % 16 * kBytes;
    const int unit_lines = unit < tail ? lines - first_line : 0,
              edge_lines = edge < (lane < 16 ? head : bytes) ? lines - first_line : 0;
    char* const from = lines_[first_line] + phase % 16;
    uint4 units[kCount] = {};
    Bits<kBytes> edges[kCount] = {};
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (unit_lines > 0) units[index] = *reinterpret_cast<uint4*>(from + unit + index * kStep * kPitch);
      if (edge_lines > 0) edges[index] = bits_at<kBytes>(from + edge + index * kStep * kPitch);
    }
    char *unit_to = as_base_address(row + unit), *edge_to = as_base_address(row + edge);
#pragma unroll
    for (int index = 0; index < kCount; ++index, unit_to += stride, edge_to += stride) {
      if (index * kStep < unit_lines) *reinterpret_cast<uint4*>(unit_to) = units[index];
      if (index * kStep < edge_lines) bits_at<kBytes>(edge_to) = edges[index];
    }
  }

  alignas(16) char lines_[8][kPitch];
};

}  // namespace tilewright::gemm
