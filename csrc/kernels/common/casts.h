// What the memory-bound families share on the host.
#pragma once

#include <string>

#include "core/dtype.h"
#include "core/tensor_view.h"
#include "core/with_constant.h"

namespace tilewright {

inline void check_tile_count(int64_t tiles) {
  if (tiles > INT32_MAX) {
    throw std::runtime_error("tilewright: a call may have up to 2^31 - 1 tiles, got " + std::to_string(tiles));
  }
}

}  // namespace tilewright
