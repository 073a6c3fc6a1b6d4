// Neighbouring values in a thread's registers, which move in one access of up to 16 bytes.
#pragma once

#include "core/host_device.h"

namespace tilewright {

template <class T, int kCount = 16 / sizeof(T)>
struct alignas(smaller<int>(sizeof(T) * kCount, 16)) Vector {
  T values[kCount];

  TW_DEVICE T& operator[](int index) { return values[index]; }
  TW_DEVICE const T& operator[](int index) const { return values[index]; }
};

template <int kBytes>
TW_DEVICE void load_words(uint32_t* words, const char* address) {
  const auto access = *reinterpret_cast<const Vector<uint32_t, kBytes / 4>*>(address);
#pragma unroll
  for (int word = 0; word < kBytes / 4; ++word) words[word] = access[word];
}

template <int kBytes>
TW_DEVICE void store_words(char* address, const uint32_t* words) {
  Vector<uint32_t, kBytes / 4> access;
#pragma unroll
  for (int word = 0; word < kBytes / 4; ++word) access[word] = words[word];
  *reinterpret_cast<decltype(access)*>(address) = access;
}

// The 16 bytes that start `shift` bytes into `low`, from 0 to 15, and run on into `high`.
TW_DEVICE void shift_words(uint32_t* words, const uint32_t* low, const uint32_t* high, int shift) {
  uint32_t all[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  // By masks, since AMD's compiler would turn a choice between two elements into an index, and move the array to
  // memory.
  const uint32_t by_two = -(shift >> 3 & 1), by_one = -(shift >> 2 & 1);
#pragma unroll
  for (int word = 0; word < 6; ++word) all[word] = (all[word + 2] & by_two) | (all[word] & ~by_two);
#pragma unroll
  for (int word = 0; word < 5; ++word) all[word] = (all[word + 1] & by_one) | (all[word] & ~by_one);
#pragma unroll
  for (int word = 0; word < 4; ++word) words[word] = __funnelshift_r(all[word], all[word + 1], 8 * shift);
}

}  // namespace tilewright
