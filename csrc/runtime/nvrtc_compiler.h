// Compiles kernels at run time. Needs no GPU and no toolkit: NVRTC is the copy that torch ships.
// Not named after NVRTC's own header, since hipify rewrites that name in any path.
#pragma once

#include <string>

namespace tilewright::nvrtc {

// The name of the one kernel in a compiled source.
inline constexpr const char* kKernelName = "tilewright_kernel";

// The cubin of `source`, which may include the headers that the build embeds. Throws if there is none to be had.
// `capability` is 90 for sm_90.
std::string compile(const std::string& source, int capability);

// The same, through the cache on disk.
std::string compile_cached(const std::string& source, int capability);

// What decides a cubin apart from its source: NVRTC's version, the options and the embedded headers.
std::string compiler_identity(int capability);

}  // namespace tilewright::nvrtc
