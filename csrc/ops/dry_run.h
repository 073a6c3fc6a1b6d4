// What this thread's operators do in place of their work, for `explain`, and what overrides their planners.
#pragma once

#include <optional>

#include "runtime/gpu.h"
#include "runtime/report.h"

namespace tilewright::ops {

// Operators then take meta tensors. They check and allocate as ever, and describe each kernel that they would launch.
struct DryRun {
  std::optional<DeviceInfo> gpu;  // none for the CPU
  Report report;
};

inline thread_local DryRun* dry_run = nullptr;
inline thread_local Overrides overrides;

}  // namespace tilewright::ops
