// A GPU's threads on one CPU thread. Each has a stack of its own, and runs until it must wait for others.
#pragma once

#include <functional>

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}

  unsigned x;
  unsigned y;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

inline constexpr int kLanes = EMULATED_LANES;

// Runs the blocks one after another. Throws if threads wait for each other in vain.
void run_grid(dim3 blocks, int threads, const std::function<void()>& kernel);

// Waits for the block's threads that have not ended. Returns whether all of them voted true.
bool wait_for_block(bool vote);

// Shows `own` to the warp, and calls `read` with what every lane shows.
void meet_warp(const void* own, const std::function<void(const void* const* lanes)>& read);

}  // namespace emulation
