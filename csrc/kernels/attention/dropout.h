// Which weights dropout keeps. Each query and each key of a head hashes to an odd word, and their product decides. So a
// weight costs one multiplication, and every tiling, on any device, draws the same mask.
#pragma once

#include "core/host_device.h"

namespace tilewright::attention {

struct Dropout {
  const int64_t* seed = nullptr;  // null for no dropout
  uint32_t threshold = 0;
  double scale = 1;  // of the weights that stay

  static Dropout of(double rate, const int64_t* seed) {
    return {seed, static_cast<uint32_t>(smaller(rate * 0x1p32, 0x1p32 - 1)), rate < 1 ? 1 / (1 - rate) : 0};
  }

  TW_HOST_DEVICE bool on() const { return seed; }

  // Of the rows of one head of q or k.
  struct Words {
    uint64_t state;

    TW_HOST_DEVICE uint32_t operator[](uint32_t row) const { return split_mix(state, row) >> 32 | 1; }
  };

  TW_HOST_DEVICE Words query_words(int batch, int head) const { return words(batch, 2 * head); }
  TW_HOST_DEVICE Words key_words(int batch, int head) const { return words(batch, 2 * head + 1); }

  TW_HOST_DEVICE bool keeps(uint32_t query_word, uint32_t key_word) const { return query_word * key_word >= threshold; }

 private:
  // SplitMix64's output at `index` from `state`.
  TW_HOST_DEVICE static uint64_t split_mix(uint64_t state, uint64_t index) {
    uint64_t bits = state + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  TW_HOST_DEVICE Words words(uint64_t batch, uint32_t stream) const { return {split_mix(*seed, batch << 32 | stream)}; }
};

}  // namespace tilewright::attention
