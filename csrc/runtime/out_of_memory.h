// Raises torch.OutOfMemoryError, which programs catch in order to try a smaller batch.
#pragma once

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tilewright {

inline constexpr const char* kOutOfMemoryClass = "N3c1016OutOfMemoryErrorE";

// The stable ABI drops torch's exceptions and has no way to throw one. So the class is looked up by its mangled names,
// which also fix the constructor's signature. A torch without them still loads the library, and gets a RuntimeError.
[[noreturn]] inline void throw_out_of_memory(const std::string& message) {
  struct SourceLocation {
    const char* function;
    const char* file;
    uint32_t line;
  };
  constexpr size_t kRoomForError = 1024;  // c10::Error has under 200 bytes
  const auto construct = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      dlsym(RTLD_DEFAULT, "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  const auto* const base = static_cast<const abi::__class_type_info*>(dlsym(RTLD_DEFAULT, "_ZTIN3c105ErrorE"));
  if (!construct || !base) throw std::runtime_error(message);

  // The subclass adds only its name, by which a `catch` finds it.
  static abi::__si_class_type_info type(kOutOfMemoryClass, base);
  void* const error = abi::__cxa_allocate_exception(kRoomForError);
  construct(error, {"allocate", "tilewright", 0}, message);
  abi::__cxa_throw(error, &type, [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

// Inside a `catch`.
inline bool is_handling_out_of_memory() {
  return abi::__cxa_current_exception_type()->name() == std::string_view(kOutOfMemoryClass);
}

}  // namespace tilewright
