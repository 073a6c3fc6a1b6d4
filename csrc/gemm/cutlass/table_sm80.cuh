// The table of problems that every one of CUTLASS's grouped GEMMs reads, and their launchers.
#pragma once

#include "gemm/launchers.cuh"

namespace tilewright::gemm {

// An array for each field, in one piece of memory. Strides are in elements. A problem of no rows is skipped.
struct CutlassTable {
  enum Field { kA, kB, kBias, kOut, kAStride, kBStride, kBiasStride, kOutStride, kShape };

  char* data;
  int count;
  Layout layout;
  bool has_bias;

  static size_t bytes(int count) { return count * (kShape * sizeof(int64_t) + sizeof(int3)); }

  template <class T>
  TW_HOST_DEVICE T* field(Field which) const {
    return reinterpret_cast<T*>(data + which * sizeof(int64_t) * count);
  }

  TW_HOST_DEVICE void set(int index, const Gemm& gemm) const {
    const auto& [a, b, bias, out] = gemm;
    field<char*>(kA)[index] = a.data;
    field<char*>(kB)[index] = b.data;
    field<char*>(kBias)[index] = bias.data;
    field<char*>(kOut)[index] = out.data;
    field<int64_t>(kAStride)[index] = (layout == Layout::kTransposedA ? a.col_stride : a.row_stride) / a.bytes();
    field<int64_t>(kBStride)[index] = (layout == Layout::kTransposedB ? b.col_stride : b.row_stride) / a.bytes();
    field<int64_t>(kBiasStride)[index] = 0;
    field<int64_t>(kOutStride)[index] = out.row_stride / a.bytes();
    field<int3>(kShape)[index] = {static_cast<int>(out.rows), static_cast<int>(out.cols), static_cast<int>(a.cols)};
  }
};

template <class Body>
void with_layout(Layout layout, Body&& body) {
  with_constant<Layout::kRowMajor, Layout::kTransposedB, Layout::kTransposedA>(layout, body);
}

// Each is instantiated in a file of its own, since it is slow to compile.
template <Kernel kKernel, Math kMath>
void launch_cutlass(const CutlassTable& table, const Plan& plan, Gpu& gpu);

}  // namespace tilewright::gemm
