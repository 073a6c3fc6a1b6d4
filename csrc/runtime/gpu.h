// What a kernel's launcher needs from its caller. Includes no GPU header, so the CPU build compiles it too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tilewright {

struct DeviceInfo {
  int capability = 0;  // 90 for compute capability 9.0; 0 on AMD
  int sm_count = 0;
  int shared_bytes = 0;  // per SM
  bool hopper_kernels = false;
  bool amd = false;
  int l2_bytes = 0;
  bool has_pdl = false;
};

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

// Makes the device current for this thread and describes it.
DeviceInfo activate_device(int index);

// Whether the stream's work goes into a CUDA graph.
bool is_capturing(const Gpu& gpu);

}  // namespace tilewright
