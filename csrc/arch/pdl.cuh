// Programmatic dependent launch (PDL): a kernel starts while the one before it on the stream still runs. Does nothing
// before Hopper.
#pragma once

#include "arch/register_hints.cuh"

namespace tilewright {

// The next kernel, if it is launched with `pdl`, may start once every block has come here.
TW_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until the kernel before has finished and its writes are visible.
TW_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Waits, and calls body(1). A kernel of a few microseconds spends a good part of them waiting for its own instructions,
// so one that `rehearses` first calls body(0), which must touch no global memory that may change.
template <class Body>
TW_DEVICE void pdl_wait_and_run([[maybe_unused]] bool rehearses, Body&& body) {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
  for (int live = !rehearses;; live = recomputed(1)) {
    if (live) pdl_wait(), pdl_launch_dependents();
    body(live);
    if (live) return;
    __syncthreads();
  }
#else
  body(1);
#endif
}

// Safe before the wait: L2 is coherent, so a value that the kernel before still changes is not read stale.
TW_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace tilewright
