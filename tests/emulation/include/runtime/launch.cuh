// Stands in for csrc/runtime/launch.cuh.
#pragma once

#include <cstring>
#include <type_traits>

#include "runtime/gpu.h"
#include "threads.h"

namespace tilewright {

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  bool pdl = false;
  bool beside_large_blocks = false;
};

template <class... Parameters>
void launch_typed(const Gpu&, const LaunchShape& shape, void (*kernel)(Parameters...),
                  const std::type_identity_t<Parameters>&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "AMD's limit");
  emulation::run_grid(shape.blocks, shape.threads, [&] { kernel(arguments...); });
}

template <auto kKernel, class... Arguments>
void launch(const Gpu& gpu, const LaunchShape& shape, const Arguments&... arguments) {
  launch_typed(gpu, shape, kKernel, arguments...);
}

inline void clear(const Gpu&, void* data, size_t bytes) { std::memset(data, 0, bytes); }

}  // namespace tilewright
