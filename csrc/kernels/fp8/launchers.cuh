// What dispatch.cu calls in the other files.
#pragma once

#include "kernels/common/launchers.cuh"
#include "kernels/fp8/config.h"

namespace tilewright::fp8 {

// The kernel of kBuiltIns.specs[index], whose input is `kInput`.
template <DType kInput>
const void* built_in_kernel(int index);

void launch_rows(const TileJob& job, const RowPlan& plan, Gpu& gpu);

}  // namespace tilewright::fp8
