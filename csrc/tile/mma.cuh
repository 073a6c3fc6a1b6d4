// A warp's GEMMs of 16-bit matrices, in fragments of 16 x 16 that stay in registers. NVIDIA's tensor cores and AMD's
// matrix cores spread a fragment over the lanes differently, and code that follows FragmentLayout serves both.
#pragma once

#include "arch/conversions.cuh"
#include "arch/register_hints.cuh"
#include "tile/reg_tile.cuh"
#if defined(__HIP__)
#include "arch/mfma.cuh"
#else
#include "arch/mma_sm80.cuh"
#endif

namespace tilewright {

inline constexpr int kFragment = 16;

// A lane holds kRows rows, 8 apart, and of each a run of kRun columns in every kPeriod. Fragments side by side make a
// strip, which a lane keeps in one array. wgmma leaves a warp's accumulator as such a strip.
struct FragmentLayout {
  static constexpr int kValues = kFragment * kFragment / kWarpLanes, kWords = kValues / 2;
#if defined(__HIP__)
  static constexpr int kRows = 1, kRun = kValues, kPeriod = 16;
  static constexpr int kPeerStride = 16;  // between the lanes that share a row
#else
  static constexpr int kRows = 2, kRun = 2, kPeriod = 8;
  static constexpr int kPeerStride = 1;
#endif
  static constexpr int kPeers = kPeriod / kRun;

  TW_DEVICE static int peer() { return threadIdx.x / kPeerStride % kPeers; }
  TW_DEVICE static int first_col() { return peer() * kRun; }
  TW_DEVICE static int row(int own_row) {
    return (kPeerStride == 1 ? threadIdx.x % kWarpLanes / kPeers : threadIdx.x % kPeerStride) + 8 * own_row;
  }

  // Between a place in a strip's array, and the lane's own rows and columns.
  TW_DEVICE static constexpr int index(int own_row, int own_col) {
    return (own_col / kRun * kRows + own_row) * kRun + own_col % kRun;
  }
  TW_DEVICE static constexpr int own_row(int index) { return index / kRun % kRows; }

  // Combines the values of the lanes that share a row, with the same bits in each.
  template <class Combine>
  TW_DEVICE static float over_row(float value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kPeers; distance *= 2)
      value = combine(value, from_other_lane(value, distance * kPeerStride));
    return value;
  }
};

// A lane's share of a strip of so many columns, and of a fragment that has been rounded to 16 bits.
template <int kCols>
using Strip = float[kCols / kFragment * FragmentLayout::kValues];
using Rounded = uint32_t[FragmentLayout::kWords];
using PerRow = float[FragmentLayout::kRows];

// Rounds a GEMM's result into the left operand of the next.
template <class T, int kSteps>
TW_DEVICE void round_to_fragments(const float* accumulator, Rounded (&fragments)[kSteps]) {
  constexpr int kWords = FragmentLayout::kWords;
#pragma unroll
  for (int word = 0; word < kWords * kSteps; ++word)
    fragments[word / kWords][word % kWords] =
        narrow_pair<kDTypeOf<T>>(accumulator[2 * word], accumulator[2 * word + 1]);
}

template <int kCount>
TW_DEVICE void scale_rows(float (&values)[kCount], const PerRow& factor) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= factor[FragmentLayout::own_row(index)];
}

template <int kCount>
TW_DEVICE void scale_all(float (&values)[kCount], float factor) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= factor;
}

// Calls body(col, values) for each run of one of this lane's rows, where `col` leaves out first_col(). Skips the runs
// from column `cols` on, which is a multiple of 8.
template <int kCount, class Body>
TW_DEVICE void for_each_run(const float (&values)[kCount], int own_row, int cols, Body&& body) {
  using Lanes = FragmentLayout;
  if (Lanes::kPeriod > 8) cols -= Lanes::first_col();
#pragma unroll
  for (int run = 0; run < kCount / Lanes::kRows / Lanes::kRun; ++run) {
    if (run * Lanes::kPeriod < cols) body(run * Lanes::kPeriod, values + Lanes::index(own_row, run * Lanes::kRun));
  }
}

// Stores one of this lane's rows as T, to a row of `cols` elements.
template <class T, int kCount>
TW_DEVICE void store_row(const float (&values)[kCount], int own_row, char* row, int cols) {
  constexpr int kRun = FragmentLayout::kRun;
  T* const first = reinterpret_cast<T*>(row) + FragmentLayout::first_col();
  for_each_run(values, own_row, cols, [&](int col, const float* run) {
    constexpr int kWords = kRun * sizeof(T) / 4;
    Vector<uint32_t, kWords> words;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      words.values[word] =
          sizeof(T) == 4 ? to_bits(run[word]) : narrow_pair<kDTypeOf<T>>(run[2 * word], run[2 * word + 1]);
    }
    *reinterpret_cast<decltype(words)*>(first + col) = words;
  });
}

// In each Mma, add() does accumulator[i][j] += dot(line i of left, line j of right).
#if !defined(__HIP__)

struct Mma {
  using Operand = Vector<uint32_t>;

  TW_DEVICE static Operand left(const Rounded& words) { return {words[0], words[1], words[2], words[3]}; }

  template <class T>
  TW_DEVICE static void add(float* accumulator, const Operand& left, const Operand& right) {
    auto* const halves = reinterpret_cast<float (*)[4]>(accumulator);
    warp_mma<T>(halves[0], left.values, right[0], right[1]);
    warp_mma<T>(halves[1], left.values, right[2], right[3]);
  }
};

#else

// The matrix cores give a lane part of a column. They get the operands swapped, which makes that part of a row.
struct Mma {
#if defined(TW_MFMA)
  static constexpr int kHeld = 4;
#else
  static constexpr int kHeld = kFragment;
#endif
  using Operand = Vector<uint32_t, kHeld / 2>;

  // A lane holds kHeld elements of one line of the right operand. gfx11's halves take alternate results.
  TW_DEVICE static int right_k() { return kHeld == kFragment ? 0 : FragmentLayout::first_col(); }
  TW_DEVICE static int right_line() {
    const int line = FragmentLayout::row(0);
#if defined(__GFX11__)
    return line % 2 * 8 + line / 2;
#else
    return line;
#endif
  }

  TW_DEVICE static Operand left(const Rounded& words) {
    constexpr int kWords = FragmentLayout::kWords;
    Operand operand;
#pragma unroll
    for (int word = 0; word < kHeld / 2; ++word) {
      const int distance = (FragmentLayout::peer() ^ word / kWords) * FragmentLayout::kPeerStride;
      operand[word] = kHeld == kFragment ? from_other_lane(words[word % kWords], distance) : words[word % kWords];
    }
    return operand;
  }

  template <class T>
  TW_DEVICE static void add(float* accumulator, const Operand& left, const Operand& right) {
    Accumulator totals;
#pragma unroll
    for (int index = 0; index < FragmentLayout::kValues; ++index) totals.values[index] = accumulator[index];
    totals = multiply_add<T>(totals, left, right);
    // gfx11 has half the registers, and would put its MMAs off until all their operands had been loaded.
#pragma unroll
    for (int index = 0; index < FragmentLayout::kValues; ++index)
      accumulator[index] = kHeld == kFragment ? not_hoisted(totals.values[index]) : totals.values[index];
  }

 private:
  using Accumulator = Vector<float, FragmentLayout::kValues>;

#if defined(TW_MFMA) || defined(__GFX11__)
  template <class T>
  TW_DEVICE static Accumulator multiply_add(Accumulator accumulator, Operand left, Operand right) {
    using Cores = MatrixCoreMma<T>;
    Cores::add(accumulator, __builtin_bit_cast(typename Cores::A, right), __builtin_bit_cast(typename Cores::B, left));
    return accumulator;
  }
#else
  // For chips without matrix cores that we know. It is too long to repeat at every use.
  template <class T>
  __device__ __attribute__((noinline)) static Accumulator multiply_add(Accumulator accumulator, Operand left,
                                                                       Operand right) {
#pragma unroll
    for (int index = 0; index < FragmentLayout::kValues * kHeld / 2; ++index) {
      const int col = index % FragmentLayout::kValues, word = index / FragmentLayout::kValues;
      const uint32_t pair = from_other_lane(right[word], right_line() ^ (FragmentLayout::first_col() + col));
      for (const int shift : {0, 16}) {
        accumulator.values[col] = std::fma(widen<kDTypeOf<T>>(left[word] >> shift), widen<kDTypeOf<T>>(pair >> shift),
                                           accumulator.values[col]);
      }
    }
    return accumulator;
  }
#endif
};

#endif

// A left operand that is already in registers.
template <int kDown, int kSteps>
struct RoundedStrips {
  Rounded fragments[kDown][kSteps];

  TW_DEVICE Mma::Operand at(int strip, int step) const { return Mma::left(fragments[strip][step]); }
};

// accumulator += left @ right.T over kTileK. Each operand gives its fragments with at(strip, step).
template <class T, int kTileK, int kDown, int kCount, class Left, class Right>
TW_DEVICE void warp_gemm(float (&accumulator)[kDown][kCount], const Left& left, const Right& right) {
#pragma unroll
  for (int step = 0; step < kTileK / kFragment; ++step) {
    Mma::Operand lefts[kDown];
#pragma unroll
    for (int down = 0; down < kDown; ++down) lefts[down] = left.at(down, step);
#pragma unroll
    for (int across = 0; across < kCount / FragmentLayout::kValues; ++across) {
      const Mma::Operand operand = right.at(across, step);
#pragma unroll
      for (int down = 0; down < kDown; ++down)
        Mma::add<T>(accumulator[down] + across * FragmentLayout::kValues, lefts[down], operand);
      end_lookahead();
    }
  }
}

}  // namespace tilewright
