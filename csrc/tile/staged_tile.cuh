// A tile on its way out through shared memory, where the threads' register tiles, or patches, become whole rows.
#pragma once

#include "tile/reg_tile.cuh"

namespace tilewright {

// Each row may go on for kHaloCols, a sector's worth, into the next tile.
template <int kRows, int kCols, int kHaloCols, int kBytes, int kPatchRows>
class alignas(16) StagedTile {
 public:
  template <DType kDType, int kPatchCols>
  TW_DEVICE void put(const RegTile<kDType, kPatchRows, kPatchCols>& patch, int row, int col) {
    static_assert(element_bytes(kDType) == kBytes);
    constexpr int kPatchBytes = kPatchCols * kBytes, kWidth = smaller(kPatchBytes, 16);
    char* corner = row_start(row) + col * kBytes;
#pragma unroll
    for (int below = 0; below < kPatchRows; ++below) {
#pragma unroll
      for (int byte = 0; byte < kPatchBytes; byte += kWidth) {
        store_words<kWidth>(corner + below * kPitch + byte, &patch.words[below][byte / 4]);
      }
    }
  }

  // The first kThreads threads write the tile. The window's columns run to the end of the matrix.
  template <int kWidth, int kThreads>
  TW_DEVICE void store(const Window& window, bool starts_rows) {
    if constexpr (kWidth != kAnyAlignment) {
      for_each_slot<kRowBytes / kWidth, kThreads, 8>(window, [&](char* to, char* from, int slot) {
        uint32_t words[kWidth / 4];
        load_words<kWidth>(words, from + slot * kWidth);
        if (slot * (kWidth / kBytes) < window.cols) store_words<kWidth>(to + slot * kWidth, words);
      });
    } else if (window.col_stride == kBytes) {
      store_shifted<kThreads>(window, starts_rows);
    } else {
      for_each_slot<kCols, kThreads, 1>(window, [&](char* to, char* from, int col) {
        if (col < window.cols) bits_at<kBytes>(to + col * window.col_stride) = bits_at<kBytes>(from + col * kBytes);
      });
    }
  }

 private:
  static constexpr int kRowBytes = kCols * kBytes, kPitch = kRowBytes + kHaloCols * kBytes;
  static constexpr int kSkew = 16;  // after each patch's rows, so that patches above one another use other banks
  static constexpr int kPiece = 16, kAlignment = kHaloCols ? kSectorBytes : kPiece;

  TW_DEVICE static int head_of(char* row) { return -reinterpret_cast<uintptr_t>(row) % kAlignment; }

  TW_DEVICE static unsigned offset_of(unsigned row) { return row * kPitch + row / kPatchRows * kSkew; }
  TW_DEVICE char* row_start(unsigned row) { return bytes_ + offset_of(row); }

  // Shares out kSlots calls of body(row in the window, row in this tile, slot) for each row of the window.
  template <int kSlots, int kThreads, int kUnroll, class Body>
  TW_DEVICE void for_each_slot(const Window& window, Body&& body) {
    const int own_row = threadIdx.x / kSlots;
    const Window below = window.from(own_row, 0);
#pragma unroll kUnroll
    for (unsigned first = 0; first < kRows * kSlots; first += kThreads) {
      const int row = first / kSlots, slot = first % kSlots + threadIdx.x % kSlots;
      if (row < below.rows) body(below.at(row, 0), row_start(own_row + row), slot);
    }
  }

  // From a row's first aligned address on, its bytes are shifted into aligned 16-byte pieces. The head before them and
  // the tail after them go element by element. With a halo, only the ends of the matrix's rows have either.
  template <int kThreads>
  TW_DEVICE void store_shifted(const Window& window, bool starts_rows) {
    const int length = min(window.cols, kCols + kHaloCols) * kBytes;
    for_each_slot<kRowBytes / kPiece, kThreads, 4>(window, [&](char* to, char* from, int slot) {
      const int offset = head_of(to) + kPiece * slot;
      if (offset + kPiece > length) return;
      char* covering = from + (offset & -4);
      uint32_t words[kPiece / 4];
#pragma unroll
      for (int word = 0; word < kPiece / 4; ++word) {
        words[word] = __funnelshift_r(bits_at<4>(covering + 4 * word), bits_at<4>(covering + 4 * word + 4), 8 * offset);
      }
      store_words<kPiece>(to + offset, words);
    });

    // Rows a period apart have heads of one length, so a thread works out its share once for all of them.
    constexpr int kPeriod = larger(kAlignment / kBytes, kThreads * kBytes / kPiece), kLanes = kThreads / kPeriod;
    const int own_row = threadIdx.x / kLanes, own_byte = threadIdx.x % kLanes * kBytes;
    const Window below = window.from(own_row, 0);
    const auto store_elements = [&]<int kLongest>(int begin, int end) {
      char* const from = row_start(own_row) + begin + own_byte;
      char* to = below.corner + begin + own_byte;
#pragma unroll
      for (int row = 0; row < kRows; row += kPeriod, to += kPeriod * window.row_stride) {
        to = as_base_address(to);
#pragma unroll
        for (int byte = 0; byte < kLongest; byte += kLanes * kBytes) {
          const int rows = byte < end - begin - own_byte ? below.rows : 0;
          if (row < rows) bits_at<kBytes>(to + byte) = bits_at<kBytes>(from + offset_of(row) + byte);
        }
      }
    };
    const int head = head_of(below.corner), tail = head + ((length - head) & -kPiece);
    if (!kHaloCols || starts_rows) store_elements.template operator()<kAlignment>(0, min(head, length));
    if (tail >= head && tail < head + kRowBytes) store_elements.template operator()<kPiece>(tail, length);
  }

  char bytes_[kRows * kPitch + kRows / kPatchRows * kSkew];
};

}  // namespace tilewright
