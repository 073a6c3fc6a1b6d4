// Byte permutations with a selector that is known only at run time.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// Only the low 16 bits of `selector` count. __byte_perm would spend an instruction on masking it.
TW_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

}  // namespace tilewright
