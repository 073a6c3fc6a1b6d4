#include "runtime/nvrtc_compiler.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <filesystem>
#include <memory>
#include <stdexcept>
#include <vector>

namespace tilewright::nvrtc {
namespace {

#include "embedded_headers.inc"  // kHeaderNames and kHeaderTexts

std::string first_match(const std::string& folder, const std::string& pattern) {
  std::string escaped;
  for (const char letter : folder) escaped += letter == '/' ? "/" : std::string{'\\', letter};
  glob_t found{};
  glob((escaped + pattern).c_str(), 0, nullptr, &found);
  const std::string path = found.gl_pathc ? found.gl_pathv[0] : "";
  globfree(&found);
  return path;
}

// torch's wheels keep NVRTC in a package beside torch. Any other torch has it on the loader's path.
void* open_library() {
  link_map* torch = nullptr;
  if (void* handle = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) dlinfo(handle, RTLD_DI_LINKMAP, &torch);
  const std::string shipped =
      torch ? first_match(std::filesystem::path(torch->l_name).parent_path(), "/../../nvidia/*/lib/libnvrtc.so.*") : "";
  if (!shipped.empty()) {
    // NVRTC opens this by its bare name, which the loader knows only once it is loaded.
    dlopen(first_match(std::filesystem::path(shipped).parent_path(), "/libnvrtc-builtins.so.*").c_str(), RTLD_LAZY);
  }
  for (const char* name : {shipped.c_str(), "libnvrtc.so.13", "libnvrtc.so.12"}) {
    if (void* library = *name ? dlopen(name, RTLD_LAZY) : nullptr) return library;
  }
  throw std::runtime_error("libnvrtc is neither beside torch nor on the loader's path: pip install nvidia-cuda-nvrtc");
}

// Every NVRTC function returns 0 on success.
template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  static void* const library = open_library();
  void* function = dlsym(library, name);
  if (!function) throw std::runtime_error(std::string("this NVRTC lacks ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

std::string read_result(void* program, const char* size_function, const char* function) {
  size_t size = 0;
  call(size_function, program, &size);
  std::string result(size, '\0');
  call(function, program, result.data());
  return result;
}

std::vector<std::string> options_for(int capability) {
  return {"--std=c++20", "--device-as-default-execution-space", "-DTILEWRIGHT_HIP=0",
          "--gpu-architecture=sm_" + std::to_string(capability)};
}

}  // namespace

std::string compile(const std::string& source, int capability) {
  void* program = nullptr;
  const int headers = std::size(kHeaderNames);
  if (call("nvrtcCreateProgram", &program, source.c_str(), "tilewright.cu", headers, kHeaderTexts, kHeaderNames)) {
    throw std::runtime_error("NVRTC could not start a program");
  }
  const std::unique_ptr<void*, void (*)(void**)> owner(&program, [](void** p) { call("nvrtcDestroyProgram", p); });
  const std::vector<std::string> options = options_for(capability);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());
  if (call("nvrtcCompileProgram", program, static_cast<int>(pointers.size()), pointers.data())) {
    const std::string log = read_result(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
    throw std::runtime_error("NVRTC failed for sm_" + std::to_string(capability) + ": " + log.c_str());
  }
  return read_result(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
}

std::string compiler_identity(int capability) {
  int major = 0, minor = 0;
  call("nvrtcVersion", &major, &minor);
  std::string identity = std::to_string(major) + "." + std::to_string(minor);
  for (const std::string& option : options_for(capability)) identity += " " + option;
  for (const char* text : kHeaderTexts) identity += text;
  return identity;
}

}  // namespace tilewright::nvrtc
