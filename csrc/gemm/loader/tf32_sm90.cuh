// float32 GEMMs whose operands do not lie as wgmma wants them. It reads a TF32 operand from shared memory only
// along K, and cannot split it. So A goes through registers, and a warpgroup of its own converts B
// from one pipeline into another. All of it works in k-tiles of 32, from TMA tiles of 128-byte lines.
#pragma once

#include "arch/mbarrier_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "gemm/launchers.cuh"

namespace tilewright::gemm {

inline constexpr int kTf32TileK = 32;
inline constexpr int kSquareBytes = kTf32TileK * kTileKBytes;

// A warp's 16 rows of A for one k-tile.
using Fragments = uint32_t[4][4];

// How B lies in its TMA tiles.
enum class Lines {
  kKMajor,
  kMnMajor,
  // The same, with the even ones of every 8 lines summed first, to pair with load_mn_major_fragments.
  kMnMajorEvensFirst,
};

// From K-major lines, starting at the warp's first.
TW_DEVICE void load_k_major_fragments(Fragments& a, uint32_t lines) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < 4; ++step) load_matrices<false>(a[step], lines + swizzled(lane % 16, 2 * step + lane / 16));
}

// From one `half` of the columns of a 32 x 32 square. Taking the even lines first keeps the lanes off each other's
// banks. A thread's two rows of the GEMM are neighbouring columns, which one load fetches.
TW_DEVICE void load_mn_major_fragments(Fragments& a, uint32_t square, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int step = index / 2, odd = index % 2;
    const uint32_t offset = swizzled(lane % 4 * 2 + odd, half * 4 + lane / 8) + lane / 4 % 2 * 8;
    load_shared(square + offset + 8 * step * kTileKBytes, a[step][2 * odd], a[step][2 * odd + 1]);
  }
}

TW_DEVICE void low_terms(Fragments& low, const Fragments& a) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int word = 0; word < 4; ++word) low[step][word] = split_truncated(a[step][word]).low;
    pin_registers<4>(low[step]);
  }
}

// Four values of B. The low terms go `term_bytes` after the high ones.
template <Math kMath>
TW_DEVICE void store_terms(uint32_t address, int term_bytes, const uint32_t (&words)[4]) {
  uint32_t high[4], low[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const Tf32Terms terms = kMath == Math::kFloat32 ? split_rounded(words[word]) : split_truncated(words[word]);
    high[word] = terms.high;
    low[word] = terms.low;
  }
  store_shared(address, high);
  if constexpr (kMath == Math::kFloat32) store_shared(address + term_bytes, low);
}

// A warpgroup's share of kSquares squares of 32 x 32, on their way to being B. A thread moves 4 x 4 of a square.
template <Math kMath, Lines kLines, int kSquares>
class SquareConverter {
 public:
  // address(square) says where each one is.
  template <class Address>
  TW_DEVICE void load(Address address) {
#pragma unroll
    for (int index = 0; index < 2 * kSquares; ++index) {
      const int part = index % 4;
      const int line =
          kLines == Lines::kMnMajorEvensFirst ? block() / 2 * 8 + block() % 2 + 2 * part : 4 * block() + part;
      load_shared(address(square(index)) + swizzled(line, unit()), values_[index / 4][part]);
    }
  }

  template <class Address>
  TW_DEVICE void store(Address address, int term_bytes) const {
    constexpr bool kTranspose = kLines != Lines::kKMajor;
#pragma unroll
    for (int index = 0; index < 2 * kSquares; ++index) {
      const int part = index % 4;
      uint32_t words[4];
#pragma unroll
      for (int word = 0; word < 4; ++word)
        words[word] = kTranspose ? values_[index / 4][word][part] : values_[index / 4][part][word];
      store_terms<kMath>(address(square(index)) +
                             (kTranspose ? swizzled(4 * unit() + part, block()) : swizzled(4 * block() + part, unit())),
                         term_bytes, words);
    }
    fence_for_async_readers();
    __syncwarp();
  }

 private:
  static TW_DEVICE int square(int index) { return threadIdx.x / 64 % 2 + index / 4 * 2; }
  static TW_DEVICE int unit() { return threadIdx.x % 8; }

  // Which four lines. Eight neighbouring threads differ in it so that neither their loads nor their stores share a
  // bank.
  static TW_DEVICE int block() {
    const int skew = kLines == Lines::kKMajor ? 0 : kLines == Lines::kMnMajor ? unit() / 2 : unit() / 4 | (unit() & 2);
    return skew ^ threadIdx.x / 8 % 8;
  }

  uint32_t values_[kSquares / 2][4][4];
};

// accumulator += a @ b over one k-tile, in 16 bits too. In full fp32 the small cross products come first, the high ones
// go on top, and the k-tile joins `accumulator` by a rounded addition.
template <Math kMath, int kCols, bool kMnMajor = false>
TW_DEVICE void multiply_fragments(float (&accumulator)[kCols / 2], const Fragments& a, uint32_t b, int term_bytes) {
  const SharedOperand<kMnMajor> b_high(b), b_low(b + term_bytes);
  const auto add_high_terms = [&](float* target) {
    pin_registers<kCols / 2>(target);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma<ElementOf<kMath>, kCols>(target, a[step], b_high, step, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers<kCols / 2>(target);
  };
  if constexpr (kMath == Math::kFloat32) {
    Fragments a_low;
    low_terms(a_low, a);
    float recent[kCols / 2];
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<float, kCols>(recent, a_low[step], b_high, step, step > 0);
      wgmma<float, kCols>(recent, a[step], b_low, step, true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers<kCols / 2>(recent);
#pragma unroll
    for (float& sum : recent) sum = without_nan(sum);
    add_high_terms(recent);
#pragma unroll
    for (int index = 0; index < kCols / 2; ++index) accumulator[index] += recent[index];
  } else {
    add_high_terms(accumulator);
  }
}

}  // namespace tilewright::gemm
