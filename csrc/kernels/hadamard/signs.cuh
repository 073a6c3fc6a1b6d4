// The signs of a lane's eight columns, from an aligned row.
#pragma once

#include "arch/register_hints.cuh"
#include "kernels/hadamard/butterflies.cuh"

namespace tilewright::hadamard {

template <int kBytes>
TW_DEVICE void load_signs(uint32_t* words, const char* address) {
#pragma unroll
  for (int word = 0; word < 2 * kBytes; word += 4) load_words<kBytes == 1 ? 8 : 16>(words + word, address + 4 * word);
}

// Makes all eight factors NaN if a sign is bad. The signs are checked by the word, each against the value that its top
// bit calls for.
template <int kBytes>
TW_DEVICE void apply_signs(ChunkValues& factors, const uint32_t* words, const Signs& signs) {
  constexpr bool kTwoWords = kBytes == 8;
  constexpr int kBits = kTwoWords ? 32 : 8 * kBytes;
  constexpr uint32_t kLowestBits = kBytes == 1 ? 0x01010101 : kBytes == 2 ? 0x00010001 : 1;
  uint32_t differences = 0;
#pragma unroll
  for (int word = 0; word < 2 * kBytes; ++word) {
    const int half = kTwoWords ? word % 2 * 32 : 0;
    const uint32_t plus = signs.plus >> half, to_minus = (signs.plus ^ signs.minus) >> half;
    const uint32_t negative = words[word | kTwoWords] >> (kBits - 1) & kLowestBits;
    differences = not_hoisted(differences | (words[word] ^ plus * kLowestBits ^ negative * to_minus));
  }
#pragma unroll
  for (int col = 0; col < 8; ++col) {
    const int top_byte = (col + 1) * kBytes - 1;
    const uint32_t sign = words[top_byte / 4] << (24 - top_byte % 4 * 8) & ~kMagnitudeBits;
    factors[col] = from_bits((differences ? kMagnitudeBits : to_bits(factors[col])) ^ sign);
  }
}

template <int kBytes>
TW_DEVICE void load_and_apply_signs(ChunkValues& factors, const char* address, const Signs& signs) {
  uint32_t words[2 * kBytes];
  load_signs<kBytes>(words, address);
  apply_signs<kBytes>(factors, words, signs);
}

}  // namespace tilewright::hadamard
