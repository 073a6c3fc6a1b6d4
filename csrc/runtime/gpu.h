// What a kernel's launcher needs from its caller. Includes no GPU header, so the CPU build compiles it too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tilewright {

// Choices that tests and benchmarks make in a planner's place. -1 leaves each to the planner.
struct Overrides {
  int fp8_candidate = -1;    // the cast's kernel, by its place among the candidates
  int row_tile = -1;         // the ternary mat-vec takes the largest up to this one
  int descending = -1;       // the order of every head's key blocks in attention's backward pass
  int swizzle_heads = -1;    // the heads of its L2 swizzle groups
  int shared_mainloop = -1;  // 1 leaves out the GEMM kernels that have a mainloop of their own
  int cutlass = -1;          // 0 leaves out CUTLASS's GEMMs, and 1 gives them all that they can take
  int shared_bytes = -1;     // at most so many of an SM's, as on a smaller chip
};

struct DeviceInfo {
  int capability = 0;  // 90 for compute capability 9.0; 0 on AMD
  int sm_count = 0;
  int shared_bytes = 0;  // per SM
  bool hopper_kernels = false;
  bool amd = false;
  int l2_bytes = 0;
  bool has_pdl = false;
  bool blackwell_kernels = false;
  Overrides overrides = {};
  bool batch_invariant = false;
};

// The base of a problem that only one of Hopper's kernels solves. Operators pose it only where a planner allows.
struct HopperOnly {};

// One operator call on one GPU. Its memory comes from torch's allocator and is ordered on `stream`.
class Gpu {
 public:
  virtual void* scratch(size_t bytes) = 0;
  // Copies host memory to the GPU without waiting for the stream.
  virtual void* upload(const void* data, size_t bytes) = 0;
  virtual void warn(const std::string& message) = 0;

  int index = 0;
  void* stream = nullptr;
  DeviceInfo info;

 protected:
  ~Gpu() = default;
};

// Whether the device is current for this thread, which has activated it before.
bool is_active(int index);

void activate_device(int index);

// Of the device that this thread has last activated.
DeviceInfo active_device();

// Whether the stream's work goes into a CUDA graph.
bool is_capturing(const Gpu& gpu);

}  // namespace tilewright
