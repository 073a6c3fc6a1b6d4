// The environment variables that operators read. They are read on every call, so a process can change them.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tilewright {

inline bool read_switch(const char* name, std::string_view off, std::string_view on) {
  const char* value = std::getenv(name);
  if (!value || !*value || value == off) return false;
  if (value == on) return true;
  throw std::runtime_error(std::string(name) + " must be " + std::string(off) + " or " + std::string(on) + ", got '" +
                           value + "'");
}

// Whether to wait for the GPU in order to check arguments that live on it.
inline bool check_device_arguments() { return read_switch("TILEWRIGHT_CHECK", "0", "1"); }

inline bool use_hopper_kernels(int capability) {
  return !read_switch("TILEWRIGHT_KERNELS", "auto", "portable") && TILEWRIGHT_HOPPER && capability == 90;
}

}  // namespace tilewright
