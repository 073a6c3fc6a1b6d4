// Runs of eight elements in contiguous rows that start anywhere, moved in aligned 16-byte accesses and shifted into
// place. Element by element, each access would touch all of a warp's cache lines, and write every sector in parts.
#pragma once

#include "tile/reg_tile.cuh"

namespace tilewright {

// Whether the 16 bytes around each element of the row lie inside the tensor.
TW_DEVICE bool has_room_behind(const TensorView& view, int64_t row) {
  return view.has_contiguous_rows() && view.row_stride >= 16 && row + 1 < view.rows;
}

// Run i starts `step` elements after run i - 1. From the first on, `count` elements are there; the others read as
// zeros.
template <DType kDType, int kRuns>
TW_DEVICE void load_shifted(RegTile<kDType, 1, 8> (&runs)[kRuns], const char* first, int step, int count) {
  constexpr int kBytes = element_bytes(kDType), kUnits = kBytes / 2;
  const int shift = reinterpret_cast<uintptr_t>(first) % 16;
  uint32_t units[kRuns][kUnits + 1][4] = {};
#pragma unroll
  for (int index = 0; index < kRuns * (kUnits + 1); ++index) {
    const int run = index / (kUnits + 1), unit = index % (kUnits + 1), present = min(count - run * step, 8) * kBytes;
    if (present > 0 && 16 * unit < shift + present)
      load_words<16>(units[run][unit], first - shift + run * step * kBytes + 16 * unit);
  }
#pragma unroll
  for (int index = 0; index < kRuns * kUnits; ++index) {
    const int run = index / kUnits, unit = index % kUnits, bits = (min(count - run * step, 8) * kBytes - 16 * unit) * 8;
    uint32_t* const words = runs[run].words[0] + 4 * unit;
    shift_words(words, units[run][unit], units[run][unit + 1], shift);
#pragma unroll
    for (int word = 0; word < 4; ++word) words[word] &= low_bits(min(max(bits - 32 * word, 0), 32));
  }
}

// Each `lanes` neighbouring threads write up to kRuns * lanes runs, of which this one has every lanes-th from its own.
// `first` and `count` are this thread's, as above. The whole block, of up to kThreads, calls it.
template <int kRuns, int kThreads, DType kDType>
TW_DEVICE void store_shifted(const RegTile<kDType, 1, 8>* runs, char* first, int count, int lanes) {
  using Run = RegTile<kDType, 1, 8>;
  constexpr int kBytes = element_bytes(kDType);
  __shared__ Run staged[kRuns * kThreads + 1];
  const int lane = threadIdx.x % lanes;
  Run* const shared = staged + (threadIdx.x - lane) * kRuns;
  __syncthreads();
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    if (run * lanes * 8 < count) shared[run * lanes + lane] = runs[run];
  }
  __syncthreads();

  char *const to = first - lane * sizeof(Run), *const from = reinterpret_cast<char*>(shared);
  const int length = min(max(count + 8 * lane, 0), 8 * kRuns * lanes) * kBytes;
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(to) % kSectorBytes), length);
  const int tail = head + ((length - head) & -kSectorBytes);
#pragma unroll
  for (int step = 0; step < kRuns * kBytes / 2; ++step) {
    const int at = head + 16 * (step * lanes + lane);
    if (at >= tail) break;
    uint32_t low[4], high[4], words[4];
    load_words<16>(low, from + (at & -16));
    load_words<16>(high, from + (at & -16) + 16);
    shift_words(words, low, high, at % 16);
    store_words<16>(to + at, words);
  }
  for (int index = lane * kBytes; index < head + length - tail; index += lanes * kBytes) {
    const int at = index < head ? index : index - head + tail;
    bits_at<kBytes>(to + at) = bits_at<kBytes>(from + at);
  }
}

}  // namespace tilewright
