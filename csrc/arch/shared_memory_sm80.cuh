// Shared memory by 32-bit address: the 128-byte swizzle, ld.shared, st.shared and ldmatrix.
#pragma once

#include "core/host_device.h"

namespace tilewright {

TW_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The byte offset of 16-byte unit `unit` of 128-byte line `line`, in the layout that TMA and
// wgmma call the 128-byte swizzle. The same unit of eight consecutive lines covers every bank.
TW_DEVICE uint32_t swizzled(int line, int unit) { return line * 128 + ((unit ^ (line & 7)) << 4); }

TW_DEVICE uint16_t load_shared_halfword(uint32_t address) {
  uint16_t halfword;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(halfword) : "r"(address));
  return halfword;
}

TW_DEVICE void load_shared(uint32_t address, uint32_t& word) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
}

TW_DEVICE void load_shared(uint32_t address, uint32_t& first, uint32_t& second) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(first), "=r"(second) : "r"(address));
}

TW_DEVICE void load_shared(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

TW_DEVICE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

TW_DEVICE void store_shared(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

TW_DEVICE void store_shared(uint32_t address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

// Four matrices of 8 lines by 16 bytes. Lane i gives the address of line i % 8 of matrix i / 8.
template <bool kTransposed>
TW_DEVICE void load_matrices(uint32_t (&words)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  }
}

// The first two of those, from the addresses of lanes 0 to 15.
TW_DEVICE void load_matrices(uint32_t (&words)[2], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.x2.m8n8.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(address));
}

// The first alone, from lanes 0 to 7.
TW_DEVICE void load_matrix(uint32_t& word, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.x1.m8n8.shared.b16 {%0}, [%1];" : "=r"(word) : "r"(address));
}

}  // namespace tilewright
