// The space of tile kernels: which geometries there are, and which instances the library holds.
#pragma once

#include <array>
#include <cstdio>
#include <string>

#include "kernels/fp8/layout.h"
#include "runtime/nvrtc_compiler.h"

namespace tilewright::fp8 {

inline constexpr Geometry kSmall{4, 8, 16, 8};    // 64 x 64
inline constexpr Geometry kWide{4, 8, 16, 16};    // 64 x 128
inline constexpr Geometry kTall{4, 8, 32, 8};     // 128 x 64
inline constexpr Geometry kSquare{4, 8, 32, 16};  // 128 x 128
inline constexpr Geometry kDense{8, 8, 16, 16};   // 128 x 128, in half the threads
inline constexpr Geometry kFlat{1, 16, 1, 256};   // 1 x 4096

inline constexpr Geometry kGeometries[] = {kSmall, kWide, kTall, kSquare, kDense, kFlat};

// The bits of a column sum depend on how the rows are shared out, so every kernel shares them as this does.
inline constexpr Geometry kSumming = kSquare;

// With the widest accesses that rows of this alignment allow.
constexpr TileSpec make_spec(Mode mode, DType input, bool batched, Geometry geometry, Widths alignment, Halo halo,
                             int format = TileSpec::kAnyFormat) {
  constexpr int kWidest = 16;
  TileSpec spec{mode, input, batched, geometry, {}, halo, format};
  spec.widths.load = smaller(alignment.load, smaller(geometry.patch_cols * element_bytes(input), kWidest));
  // A patch's row that left in pieces would write parts of sectors, so it goes through shared memory.
  const int patch_row = smaller(geometry.patch_cols * spec.output_bytes(), kWidest);
  spec.widths.store = alignment.store >= patch_row && !halo.right ? patch_row : 1;
  spec.widths.store_t = !spec.transposes() ? kWidest : halo.below ? 1 : smaller(alignment.store_t, kWidest);
  return spec;
}

// Whether the kernel fits a block's registers and shared memory, in whole warps.
constexpr bool is_possible(const TileSpec& spec) {
  const Geometry& geometry = spec.geometry;
  if (spec.patch_bytes() > 256 || geometry.rows() * geometry.cols() * spec.output_bytes() > 32768) return false;
  return spec.halo == Halo{} || (spec.mode != Mode::kBlocks && geometry != kFlat && spec.threads() % 32 == 0);
}

struct BuiltIns {
  std::array<TileSpec, 64> specs{};
  int count = 0;

  constexpr void aligned(Mode mode, DType input, Geometry geometry, bool batched = false) {
    specs[count++] = make_spec(mode, input, batched, geometry, {16, 16, 16}, {});
  }

  constexpr void any_layout(Mode mode, DType input, Geometry geometry, Halo halo = {}, bool batched = false) {
    specs[count++] = make_spec(mode, input, batched, geometry, {1, 1, 1}, halo);
  }
};

// Each operator has an instance for aligned rows and one for any layout, at least.
inline constexpr BuiltIns kBuiltIns = [] {
  constexpr Halo kBoth{true, true}, kBelow{false, true};
  BuiltIns list;
  for (const DType input : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const bool batched : {false, true}) {
      list.aligned(Mode::kScale, input, kWide, batched);
      list.any_layout(Mode::kScale, input, kWide, kBoth, batched);
    }
    list.aligned(Mode::kScale, input, kSmall);
    list.any_layout(Mode::kScale, input, kTall);
    list.aligned(Mode::kScale, input, kFlat);
    list.any_layout(Mode::kScale, input, kFlat);
    list.aligned(Mode::kBlocks, input, kWide);
    list.aligned(Mode::kBlocks, input, kSquare);
    list.any_layout(Mode::kBlocks, input, kSquare);
    for (const Mode mode : {Mode::kSums, Mode::kActivationSums}) {
      list.aligned(mode, input, kTall);
      list.any_layout(mode, input, kTall, kBoth);
    }
  }
  list.aligned(Mode::kMove, DType::kByte, kSmall);
  list.aligned(Mode::kMove, DType::kByte, kWide);
  list.any_layout(Mode::kMove, DType::kByte, kSquare, kBelow);
  list.aligned(Mode::kMove, DType::kBFloat16, kSquare);
  list.any_layout(Mode::kMove, DType::kBFloat16, kSquare, kBelow);
  list.aligned(Mode::kMove, DType::kFloat32, kSmall);
  list.any_layout(Mode::kMove, DType::kFloat32, kWide, kBelow);
  return list;
}();

// What NVRTC compiles for any other instance.
inline std::string source_of(const TileSpec& spec) {
  const auto& [mode, input, batched, geometry, widths, halo, format] = spec;
  char text[512];
  std::snprintf(text, sizeof text, R"(#include "kernels/fp8/tile_kernel.cuh"
using namespace tilewright;
using namespace fp8;
constexpr TileSpec kSpec{Mode(%d), DType(%d), %d, {%d, %d, %d, %d}, {%d, %d, %d}, {%d, %d}, %d};
extern "C" __global__ void __launch_bounds__(%d, %d) %s(const __grid_constant__ %s job) { run_tile<kSpec>(job); }
)",
                static_cast<int>(mode), static_cast<int>(input), batched, geometry.patch_rows, geometry.patch_cols,
                geometry.groups, geometry.lanes, widths.load, widths.store, widths.store_t, halo.right, halo.below,
                format, spec.threads(), spec.resident_blocks(), nvrtc::kKernelName, batched ? "BatchJob" : "TileJob");
  return text;
}

}  // namespace tilewright::fp8
