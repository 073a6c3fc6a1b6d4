// Loads the kernels that NVRTC builds, once per process.
#include <map>
#include <mutex>
#include <string>

#include "runtime/launch.cuh"
#include "runtime/nvrtc_compiler.h"

namespace tilewright {
namespace {

struct Loaded {
  const void* kernel = nullptr;
  std::string error;
};

// The library is never unloaded: a CUDA graph may hold its kernel.
const void* load_kernel(const std::string& cubin) {
  // Loading touches no stream, so it is safe while one is being captured.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  cudaError_t status = cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (status == cudaSuccess) status = cudaLibraryGetKernel(&kernel, library, nvrtc::kKernelName);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check_cuda(status, "loading a kernel from NVRTC");
  return kernel;
}

}  // namespace

const void* nvrtc_kernel(Gpu& gpu, const std::string& source, bool required) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Loaded> kernels;
  static bool warned = false;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = kernels.try_emplace({gpu.info.capability, source});
  Loaded& loaded = entry->second;
  if (is_new) {
    try {
      loaded.kernel = load_kernel(nvrtc::compile_cached(source, gpu.info.capability));
    } catch (const std::exception& error) {
      loaded.error = error.what();
    }
  }
  if (loaded.kernel) return loaded.kernel;
  if (required) throw std::runtime_error("TILEWRIGHT_NVRTC is always, but " + loaded.error);
  if (!std::exchange(warned, true)) {
    gpu.warn("tilewright uses its built-in kernels, which give the same bits but can be slower, because " +
             loaded.error);
  }
  return nullptr;
}

}  // namespace tilewright
