// Where a producer or a consumer stands in a pipeline.
#pragma once

#include "core/host_device.h"

namespace tilewright {

// A position in a pipeline. The producer waits on a stage's `empty` barrier with phase ^ 1, which passes at once
// on the first lap; consumers wait on its `full` barrier with `phase`.
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  TW_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

}  // namespace tilewright
