// The kernels that NVRTC builds: compiled on a thread of their own, and loaded once per process.
#include <unistd.h>

#include <future>
#include <map>
#include <mutex>
#include <string>

#include "runtime/launch.cuh"
#include "runtime/nvrtc_compiler.h"
#include "runtime/switches.h"

namespace tilewright {
namespace {

using Cubin = std::shared_future<std::string>;

bool is_compiling(const Cubin& cubin) {
  return cubin.valid() && cubin.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

struct Kernel {
  Cubin cubin;  // until it is loaded
  const void* function = nullptr;
  std::string error;

  bool is_settled() const { return function || !error.empty(); }
};

struct Compiles {
  std::mutex mutex;
  std::map<std::pair<int, std::string>, Kernel> kernels;
  Cubin latest;
  std::atomic<pid_t> process = 0;  // the one that has its thread
  bool warned = false;
};

Compiles& compiles = *new Compiles;  // never destroyed, as a forked child would wait for its parent's thread

// An exit must not destroy NVRTC's globals under a compile. A thread's objects go before any global does.
struct FinishesCompile {
  ~FinishesCompile() {
    if (compiles.process != getpid()) return;
    const std::lock_guard lock(compiles.mutex);
    compiles.latest.wait();
  }
};
thread_local FinishesCompile at_exit;
[[gnu::used, maybe_unused]] const void* const kOnTheLoadingThread = &at_exit;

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

// One compile runs at a time and none is queued: a kernel that is still needed will be asked for again.
void advance(Kernel& kernel, const std::string& source, int capability, bool wait) {
  if (!kernel.cubin.valid()) {
    if (!wait && is_compiling(compiles.latest)) return;
    if (compiles.latest.valid()) compiles.latest.wait();
    compiles.latest = kernel.cubin = std::async(std::launch::async, nvrtc::compile_cached, source, capability);
    compiles.process = getpid();
  }
  if (wait || !is_compiling(kernel.cubin)) kernel.function = load_kernel(std::exchange(kernel.cubin, {}).get());
}

}  // namespace

const void* nvrtc_kernel(Gpu& gpu, const std::string& source, NvrtcUse use) {
  const std::lock_guard lock(compiles.mutex);
  Kernel& kernel = compiles.kernels[{gpu.info.capability, source}];
  try {
    if (!kernel.is_settled()) advance(kernel, source, gpu.info.capability, use != NvrtcUse::kAuto);
  } catch (const std::exception& error) {
    kernel.error = error.what();
  }
  if (kernel.error.empty()) return kernel.function;
  if (use == NvrtcUse::kAlways) throw std::runtime_error("TILEWRIGHT_NVRTC is always, but " + kernel.error);
  if (!std::exchange(compiles.warned, true)) {
    gpu.warn("tilewright uses its built-in kernels, which give the same bits but can be slower, because " +
             kernel.error);
  }
  return nullptr;
}

}  // namespace tilewright
