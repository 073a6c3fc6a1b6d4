// The signs of a lane's eight columns, from an aligned row.
#pragma once

#include "device/eight_values.cuh"
#include "kernels/hadamard/hadamard.h"

namespace tilewright::hadamard {

// Flips by the top bit of `sign`.
TW_DEVICE void flip(float& value, uint32_t sign) { value = from_bits(to_bits(value) ^ (sign & ~kMagnitudeBits)); }

template <int kBytes>
class EightSigns {
 public:
  TW_DEVICE EightSigns(const Signs& signs, int64_t col) : signs_(signs) {
#pragma unroll
    for (int word = 0; word < 2 * kBytes; word += 4) {
      load_words<kBytes == 1 ? 8 : 16>(words_ + word, signs.data + col * kBytes + 4 * word);
    }
  }

  TW_DEVICE void apply(EightValues& factors) const {
#pragma unroll
    for (int col = 0; col < 8; ++col) {
      const int top_byte = (col + 1) * kBytes - 1;
      flip(factors[col], words_[top_byte / 4] << (24 - top_byte % 4 * 8));
    }
  }

  // Compares by the word, each sign with the value that its top bit calls for.
  TW_DEVICE bool any_bad() const {
    constexpr bool kTwoWords = kBytes == 8;
    constexpr int kBits = kTwoWords ? 32 : 8 * kBytes;
    constexpr uint32_t kLowestBits = kBytes == 1 ? 0x01010101 : kBytes == 2 ? 0x00010001 : 1;
    uint32_t differences = 0;
#pragma unroll
    for (int word = 0; word < 2 * kBytes; ++word) {
      const int half = kTwoWords ? word % 2 * 32 : 0;
      const uint32_t plus = signs_.plus >> half, to_minus = (signs_.plus ^ signs_.minus) >> half;
      const uint32_t negative = words_[word | kTwoWords] >> (kBits - 1) & kLowestBits;
      differences |= words_[word] ^ plus * kLowestBits ^ negative * to_minus;
    }
    return differences;
  }

 private:
  const Signs& signs_;
  uint32_t words_[2 * kBytes];
};

// Whether any thread of the block has a bad sign among its eight from `col`. The kernels that wait for latency or are
// short of registers ask this after their stores, and then store NaN over their results.
TW_DEVICE bool block_has_bad_sign(const Signs& signs, int64_t col) {
  if (!signs.data) return false;
  const bool bad = signs.bytes == 2   ? EightSigns<2>(signs, col).any_bad()
                   : signs.bytes == 1 ? EightSigns<1>(signs, col).any_bad()
                   : signs.bytes == 4 ? EightSigns<4>(signs, col).any_bad()
                                      : EightSigns<8>(signs, col).any_bad();
  return max_over_threads(bad, blockDim.x);
}

}  // namespace tilewright::hadamard
