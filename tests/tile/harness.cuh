// Exports a kernel to ctypes, for a GPU or the emulation. Every kernel takes the same arguments.
#pragma once

#include "core/tensor_view.h"

#if defined(__CUDACC__)
#define RUN_GRID(kernel, blocks, threads)        \
  kernel<<<blocks, threads, 32 << 10>>>(*views); \
  return cudaDeviceSynchronize() | cudaGetLastError()
#else
#define RUN_GRID(kernel, blocks, threads)                              \
  emulation::run_grid(dim3(blocks), threads, [&] { kernel(*views); }); \
  return 0
#endif

#define EXPORT(name, blocks, threads, ...) \
  extern "C" [[gnu::visibility("default")]] int name(const Views* views) { RUN_GRID((__VA_ARGS__), blocks, threads); }

using namespace tilewright;

struct Views {
  TensorView a, b, out;
};

TW_DEVICE Window whole(const TensorView& view) {
  return {view.data, view.row_stride, view.col_stride, static_cast<int>(view.rows), static_cast<int>(view.cols)};
}
