// How the passes over rows share out a matrix: a thread takes runs of neighbouring elements, of 16 bytes where the
// addresses allow it and else of one element.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/common/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright {

inline constexpr int kPassThreads = 256;

// Calls body(RegTile{}) with the longest run that suits the matrices, which have one dtype.
template <class Body>
void with_run(std::initializer_list<TensorView> matrices, Body&& body) {
  with_real_dtype(matrices.begin()->dtype, [&]<DType kDType>() {
    const bool aligned = std::ranges::all_of(matrices, [](const TensorView& view) { return view.alignment() >= 16; });
    aligned ? body(RegTile<kDType, 1, 16 / element_bytes(kDType)>{}) : body(RegTile<kDType, 1, 1>{});
  });
}

// Each span of a row goes to `lanes` neighbouring threads.
struct Spans {
  int64_t rows;
  int lanes;  // a power of two
  uint32_t per_row;
  uint32_t per_block;

  Spans(int64_t rows, int64_t spans, int lanes)
      : rows(rows), lanes(lanes), per_row(spans), per_block(kPassThreads / lanes) {
    check_tile_count(rows * spans);
  }

  // For threads that each take `runs` runs, `lanes` runs apart.
  static Spans of(const TensorView& matrix, int run_length, int runs, int most_lanes = 32) {
    const int64_t threads = ceil_div(matrix.cols, run_length * runs);
    const int lanes = std::bit_ceil<unsigned>(at_most(threads, most_lanes));
    return {matrix.rows, ceil_div(threads, lanes), lanes};
  }

  LaunchShape launch_shape() const { return pdl_launch(ceil_div(rows * per_row, per_block), kPassThreads); }

  struct Place {
    int64_t row;  // which may lie past the end
    int64_t span;
    int lane;
  };

  // Also waits for the kernel before. With kBySpan, every row's first span comes before any second one.
  template <bool kBySpan = false>
  TW_DEVICE Place begin() const {
    const uint32_t index = blockIdx.x * per_block + threadIdx.x * per_block / kPassThreads;
    Place place{index / per_row, index % per_row, static_cast<int>(threadIdx.x & (lanes - 1))};
    if (kBySpan && place.row < rows) {
      place.row = index % static_cast<uint32_t>(rows);
      place.span = index / static_cast<uint32_t>(rows);
    }
    pdl_wait();
    pdl_launch_dependents();
    return place;
  }
};

}  // namespace tilewright
