// A panel of one group's weights in shared memory, as wgmma's B operand: per 128 bytes of K, one line for
// each column. Threads put it there themselves, since on the way it is transposed, reordered and, for full
// fp32, split.
#pragma once

#include "arch/mbarrier_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "gemm/launchers.cuh"

namespace tilewright::gemm {

template <Math kMath, int kCols, int kThreads>
struct ResidentWeights {
  using T = ElementOf<kMath>;
  static constexpr int kPerUnit = 16 / sizeof(T);
  static constexpr int kTermBytes = kCols * kTileKBytes;
  static constexpr int kTileStride = resident_weight_bytes(kMath, 1, kCols);

  uint32_t address;

  TW_DEVICE SharedOperand<false> operand(int k_tile, int first_col = 0, int term = 0) const {
    return SharedOperand<false>(address + k_tile * kTileStride + term * kTermBytes + first_col * kTileKBytes);
  }

  // `panel` is [K, at most kCols]. Each thread moves square blocks of 16 bytes a side.
  TW_DEVICE void load(const TensorView& panel, int k_tiles, int thread) const {
    constexpr int kColBlocks = kCols / kPerUnit, kBatch = sizeof(T) == 4 ? 4 : 2;
    const bool k_major = panel.is_transposed();
    const int blocks = k_tiles * 8 * kColBlocks;
    const int64_t line_stride = k_major ? panel.col_stride : panel.row_stride;
    for (int first = thread; first < blocks; first += kBatch * kThreads) {
      uint32_t lines[kBatch][kPerUnit][4];
      int units[kBatch], cols[kBatch];
#pragma unroll
      for (int batch = 0; batch < kBatch; ++batch) {
        // Neighbouring lanes read neighbouring memory.
        const int block = first + batch * kThreads;
        units[batch] = k_major ? block / (8 * kColBlocks) * 8 + block % 8 : block / kColBlocks;
        cols[batch] = (k_major ? block / 8 : block) % kColBlocks * kPerUnit;
        const bool inside = units[batch] * kPerUnit < panel.rows && cols[batch] < panel.cols;
        const char* source = panel.at(units[batch] * kPerUnit, cols[batch]);
#pragma unroll
        for (int line = 0; line < kPerUnit; ++line) {
          const uint4 words = inside ? __ldg(reinterpret_cast<const uint4*>(source + line * line_stride)) : uint4{};
          memcpy(lines[batch][line], &words, sizeof(words));
        }
      }
#pragma unroll
      for (int batch = 0; batch < kBatch; ++batch) {
        if (first + batch * kThreads >= blocks) break;
#pragma unroll
        for (int col = 0; col < kPerUnit; ++col) {
          uint32_t words[4];
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            words[word] = k_major ? lines[batch][col][word] : transposed_word(lines[batch], col, word);
          }
          store_unit(words, cols[batch] + col, units[batch]);
        }
      }
    }
  }

 private:
  static TW_DEVICE uint32_t transposed_word(const uint32_t (&lines)[kPerUnit][4], int col, int word) {
    if constexpr (sizeof(T) == 4) {
      return lines[word][col];
    } else {
      return __byte_perm(lines[2 * word][col / 2], lines[2 * word + 1][col / 2], col % 2 ? 0x7632 : 0x5410);
    }
  }

  // wgmma deals columns to four lanes in pairs. In this order a lane's pairs add up to 16 consecutive bytes
  // of the output, which it stores straight from its registers.
  static TW_DEVICE int line_of(int col) {
    const int within = col % (4 * kPerUnit);
    return col - within + within % kPerUnit / 2 * 8 + within / kPerUnit * 2 + within % 2;
  }

  TW_DEVICE void store_unit(uint32_t (&words)[4], int col, int unit) const {
    const uint32_t destination = address + unit / 8 * kTileStride + swizzled(line_of(col), unit % 8);
    if constexpr (sizeof(T) == 4) {
      uint32_t low[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const Tf32Terms terms = split_rounded(words[word]);
        words[word] = terms.high;
        low[word] = terms.low;
      }
      if constexpr (kMath == Math::kFloat32) store_shared(destination + kTermBytes, low);
    }
    store_shared(destination, words);
  }
};

}  // namespace tilewright::gemm
