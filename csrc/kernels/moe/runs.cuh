// How the passes over rows share out a matrix: a thread takes runs of neighbouring elements, of 16 bytes where the
// addresses allow it and else of one element.
#pragma once

#include <initializer_list>

#include "arch/conversions.cuh"
#include "kernels/common/launchers.cuh"
#include "kernels/moe/config.h"
#include "kernels/moe/numbers.h"
#include "tile/patch.cuh"

namespace tilewright::moe {

// A matrix from some element on, as far as 32-bit offsets reach, which take a third of the instructions.
struct NearbyRows {
  char* corner;
  uint32_t row_bytes;
  uint32_t cols;  // of the whole

  TW_DEVICE NearbyRows(const Matrix& matrix, int row, int col, int bytes)
      : corner(as_base_address(matrix.data + (row * matrix.row_stride + col) * bytes)),
        row_bytes(matrix.row_stride * bytes),
        cols(matrix.cols) {}
};

template <class N, int kCount>
struct Run {
  static constexpr int kLength = kCount;
  using Real = typename N::Real;
  using Stored = Vector<typename N::Stored, kLength>;
  struct Values {
    Real values[kLength];

    TW_DEVICE Real& operator[](int index) { return values[index]; }
    TW_DEVICE Real operator[](int index) const { return values[index]; }
  };

  TW_DEVICE static Stored& at(const Matrix& matrix, int64_t row, int64_t col) {
    return *reinterpret_cast<Stored*>(N::at(matrix, row) + col);
  }

  TW_DEVICE static Stored& at(const NearbyRows& rows, uint32_t row, uint32_t col) {
    return *reinterpret_cast<Stored*>(rows.corner +
                                      (row * rows.row_bytes + col * uint32_t{sizeof(typename N::Stored)}));
  }

  TW_DEVICE static Values widened(Stored stored) {
    Values values;
#pragma unroll
    for (int index = 0; index < kLength; ++index) values[index] = N::value(stored.values[index]);
    return values;
  }

  TW_DEVICE static Stored nearest(const Values& values) {
    Stored stored;
    if constexpr (N::kHalf && kLength > 1) {
      Words<16> pairs;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        pairs.words[pair] = narrow_pair<N::kElement>(values[2 * pair], values[2 * pair + 1]);
      __builtin_memcpy(&stored, &pairs, 16);
    } else {
#pragma unroll
      for (int index = 0; index < kLength; ++index) stored.values[index] = N::nearest(values[index]);
    }
    return stored;
  }
};

// Calls body(Run{}) with the longest run that suits the matrices, which have one dtype.
template <class Body>
void with_run(std::initializer_list<Matrix> matrices, Body&& body) {
  with_number(matrices.begin()->dtype, [&]<class N>(N) {
    constexpr int kLength = 16 / sizeof(typename N::Stored);
    const auto suits = [](const Matrix& matrix) { return matrix.rows_aligned(16) && matrix.cols % kLength == 0; };
    std::ranges::all_of(matrices, suits) ? body(Run<N, kLength>{}) : body(Run<N, 1>{});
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
  static Spans of(const Matrix& matrix, int run_length, int runs, int most_lanes = 32) {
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

// Gives each run of kLanes lanes its sum.
template <int kLanes>
TW_DEVICE double sum_over_lanes(double value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    Words<8> halves;
    __builtin_memcpy(&halves, &value, 8);
    for (uint32_t& half : halves.words) half = from_other_lane(half, distance);
    double other;
    __builtin_memcpy(&other, &halves, 8);
    value += other;
  }
  return value;
}

using tilewright::sum_over_lanes;

}  // namespace tilewright::moe
