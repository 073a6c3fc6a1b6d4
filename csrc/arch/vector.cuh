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

}  // namespace tilewright
