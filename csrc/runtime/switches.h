// The environment variables and the switch that operators read on every call, so that a process can change them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtime/gpu.h"

namespace tilewright {

// Of the whole process: see tilewright.batch_invariant.
inline std::atomic<bool> batch_invariant = false;

// The position of the variable's value among `choices`. The first is the default.
inline int read_switch(const char* name, std::initializer_list<std::string_view> choices) {
  const char* value = std::getenv(name);
  if (!value || !*value) return 0;
  if (const auto found = std::ranges::find(choices, value); found != choices.end()) return found - choices.begin();
  std::string message = std::string(name) + " must be";
  for (const std::string_view& choice : choices) {
    (message += &choice == choices.begin() ? " " : &choice + 1 == choices.end() ? " or " : ", ") += choice;
  }
  throw std::runtime_error(message + ", got '" + value + "'");
}

enum class NvrtcUse { kAuto, kWait, kAlways, kNever };

inline NvrtcUse nvrtc_use(const DeviceInfo& device) {
  const NvrtcUse use{read_switch("TILEWRIGHT_NVRTC", {"auto", "wait", "always", "never"})};
  if (device.amd && use == NvrtcUse::kAlways) {
    throw std::runtime_error("TILEWRIGHT_NVRTC must be auto, wait or never on an AMD GPU, got 'always'");
  }
  return device.amd ? NvrtcUse::kNever : use;
}

// Whether to wait for the GPU in order to check arguments that live on it.
inline bool check_device_arguments() { return read_switch("TILEWRIGHT_CHECK", {"0", "1"}); }

inline bool use_pdl() { return !read_switch("TILEWRIGHT_PDL", {"1", "0"}); }

inline bool portable_only() { return read_switch("TILEWRIGHT_KERNELS", {"auto", "portable"}); }

// Whether the build has kernels for this chip alone, and may use them. TILEWRIGHT_BLACKWELL has a bit for each 10.x.
inline bool use_own_kernels(int capability) {
  const bool built =
      capability == 90 ? TILEWRIGHT_HOPPER : capability / 10 == 10 && TILEWRIGHT_BLACKWELL >> capability % 10 & 1;
  return !portable_only() && built;
}

}  // namespace tilewright
