// Writes a token's result as the digits of kernels/common/digits.h.
#pragma once

#include "arch/register_hints.cuh"
#include "kernels/hadamard/stages.cuh"

namespace tilewright::hadamard {

// The whole warp calls it, with the columns from `col` on. No kernel on AMD reads digits.
#if defined(__HIP__)
TW_DEVICE void store_digits(const Digits&, ChunkValues, int, bool) {}
#else
TW_DEVICE void store_digits(const Digits& digits, ChunkValues values, int col, bool present) {
  constexpr uint32_t kExponentBits = 0x7f800000, kCarries = 0x00808080;
  const bool long_group = digits.group == 128, one_bit = digits.bits == 1;
  uint32_t largest = 32 << 23;  // which keeps both powers of two within range
  float sum = 0;
#pragma unroll
  for (const float value : values.values)
    largest = max(largest, bit_cast<uint32_t>(value) & kExponentBits), sum += value;
#pragma unroll
  for (int distance = 1; distance < (long_group ? 16 : 8); distance *= 2) {
    largest = max(largest, from_other_lane(largest, distance));
    sum += from_other_lane(sum, distance);
  }
  int run = col % 128 / kLaneCols;
  if (one_bit) {
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      const float taken = from_other_lane(run % 2 ? values[place] : values[4 + place], 1);
      values[place] = run % 2 ? taken : values[place];
      values[4 + place] = run % 2 ? values[4 + place] : taken;
    }
    run = run / 2 + run % 2 * 8;
  }

  uint32_t words[kLaneCols];
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    uint32_t whole[4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int place = 2 * pair + index / 2;
      const float factor = from_bits(((127u + 127 + 29 - place * digits.bits) << 23) - largest);
      whole[index] = (__float2int_rn(math::multiply(values[index % 2 * 4 + place], factor)) + kCarries) ^ kCarries;
    }
#pragma unroll
    for (int digit = 0; digit < 4; ++digit) {
      const uint32_t selector = digit < 2 ? 0x5140 : 0x7362;
      words[2 * digit + pair] = __byte_perm(__byte_perm(whole[0], whole[1], selector),
                                            __byte_perm(whole[2], whole[3], selector), digit % 2 ? 0x7632 : 0x5410);
    }
  }
  char* const slot = digits.data + (col >> (6 + long_group)) * Digits::slot_bytes(digits.group);
  run &= long_group ? 15 : 7;
  for (uint32_t& word : words) word = recomputed(word);  // or a rehearsal would branch past their making
  if (present) store_words<16>(slot + 32 * run, words);
  if (present) store_words<16>(slot + 32 * run + 16, words + 4);
  // A single bit is half of a code. An infinity or a NaN reaches every row through the sum.
  const uint32_t unit = largest - ((29 - one_bit) << 23),
                 scales[] = {unit, 0, unit + (16 << 23), bit_cast<uint32_t>(-sum)};
  if (present && run == 0) store_words<16>(slot + 4 * digits.group, scales);
}
#endif

}  // namespace tilewright::hadamard
