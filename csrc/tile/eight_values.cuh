// Eight neighbouring elements of a row, as fp32 in one thread's registers.
#pragma once

#include "tile/patch.cuh"

namespace tilewright {

struct EightValues {
  float values[8];

  TW_DEVICE float& operator[](int index) { return values[index]; }
  TW_DEVICE float operator[](int index) const { return values[index]; }
};

// The same as they lie in memory. With kAligned they are contiguous from a multiple of 16 bytes, and all or none are
// there; `count` is how many are.
template <Element kElement>
struct EightElements {
  static constexpr int kBytes = element_bytes(kElement), kPerWord = 4 / kBytes;

  uint32_t words[8 / kPerWord];

  // With zeros for those that are not there.
  template <bool kAligned>
  TW_DEVICE static EightElements load(char* address, int64_t stride, int count) {
    EightElements loaded{};
    if constexpr (kAligned) {
#pragma unroll
      for (int word = 0; word < 8 / kPerWord; word += 4) {
        if (count > 0) load_words<16>(loaded.words + word, address + 4 * word);
      }
    } else if (count > 0) {
      // Past the end it reads the last again, which needs no branch.
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const uint32_t present = (index - count) >> 31;
        loaded.words[index / kPerWord] |= (bits_at<kBytes>(address + smaller(index, count - 1) * stride) & present)
                                          << index % kPerWord * 16;
      }
    }
    return loaded;
  }

  template <bool kAligned>
  TW_DEVICE void store(char* address, int count) const {
    constexpr int kWords = 8 / kPerWord;
    if constexpr (kAligned) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        if (count > 0) store_words<16>(address + 4 * word, words + word);
      }
    } else if (count >= 8) {
#pragma unroll
      for (int index = 0; index < 8; ++index)
        bits_at<kBytes>(address + index * kBytes) = words[index / kPerWord] >> index % kPerWord * 16;
    } else {
      // A condition for each element would take more scalar registers than AMD's chips have.
      EightElements rest = *this;
#pragma unroll 1
      for (; count > 0; --count, address += kBytes) {
        bits_at<kBytes>(address) = rest.words[0];
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          const uint32_t next = rest.words[(word + 1) % kWords];
          rest.words[word] = kBytes == 4 ? next : __funnelshift_r(rest.words[word], next, 16);
        }
      }
    }
  }

  TW_DEVICE static EightElements nearest(const EightValues& values) {
    EightElements rounded;
#pragma unroll
    for (int word = 0; word < 8 / kPerWord; ++word) {
      if constexpr (kBytes == 4) {
        rounded.words[word] = narrow<kElement>(values[word]);
      } else {
        rounded.words[word] = narrow_pair<kElement>(values[2 * word], values[2 * word + 1]);
      }
    }
    return rounded;
  }

  TW_DEVICE EightValues widened() const {
    EightValues values;
#pragma unroll
    for (int index = 0; index < 8; ++index)
      values[index] = widen<kElement>(words[index / kPerWord] >> index % kPerWord * 16);
    return values;
  }
};

}  // namespace tilewright
