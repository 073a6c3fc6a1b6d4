// Instantiates kBuiltIns. Each input type has a file of its own, so that they compile side by side.
#pragma once

#include "kernels/fp8/launchers.cuh"
#include "kernels/fp8/tile_kernel.cuh"

namespace tilewright::fp8 {

template <int kIndex>
struct BuiltIn {
  static constexpr TileSpec kSpec = kBuiltIns.specs[kIndex];
  static constexpr int kThreads = kSpec.threads(), kBlocks = kSpec.resident_blocks();
  using Job = std::conditional_t<kSpec.batched, BatchJob, TileJob>;
};

template <class Instance>
__global__ void TW_LAUNCH_BOUNDS(Instance::kThreads, Instance::kBlocks)
    tile_kernel(const __grid_constant__ typename Instance::Job job) {
  run_tile<Instance::kSpec>(job);
}

template <DType kInput, int kIndex>
const void* kernel_if_input_is() {
  if constexpr (kBuiltIns.specs[kIndex].input == kInput) {
    return reinterpret_cast<const void*>(tile_kernel<BuiltIn<kIndex>>);
  } else {
    return nullptr;
  }
}

template <DType kInput, int... kIndices>
const void* select_kernel(int index, std::integer_sequence<int, kIndices...>) {
  static const void* const kernels[] = {kernel_if_input_is<kInput, kIndices>()...};
  return kernels[index];
}

template <DType kInput>
const void* built_in_kernel(int index) {
  return select_kernel<kInput>(index, std::make_integer_sequence<int, kBuiltIns.count>{});
}

}  // namespace tilewright::fp8
