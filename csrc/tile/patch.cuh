// A patch is the small block of a matrix that one thread holds in registers, packed in words.
#pragma once

#include "arch/pdl.cuh"
#include "arch/shuffle.cuh"
#include "core/element.h"
#include "core/plane.h"

namespace tilewright {

// An access width that suits any address and strides. With any other, rows are contiguous, and their addresses and
// lengths are multiples of it.
inline constexpr int kAnyAlignment = 1;

template <int kBytes>
struct alignas(kBytes) Words {
  uint32_t words[kBytes / 4];
};

template <int kBytes>
TW_DEVICE void load_words(uint32_t* words, const char* address) {
  const auto access = *reinterpret_cast<const Words<kBytes>*>(address);
#pragma unroll
  for (int word = 0; word < kBytes / 4; ++word) words[word] = access.words[word];
}

template <int kBytes>
TW_DEVICE void store_words(char* address, const uint32_t* words) {
  Words<kBytes> access;
#pragma unroll
  for (int word = 0; word < kBytes / 4; ++word) access.words[word] = words[word];
  *reinterpret_cast<Words<kBytes>*>(address) = access;
}

template <int kRows, int kCols, int kBytes>
struct Patch {
  static constexpr int kWords = kCols * kBytes / 4;
  static constexpr int kPerWord = 4 / kBytes;

  uint32_t words[kRows][kWords];

  // Starts `window` on its way to L2. One request serves the 64 bytes from a multiple of that in the tile's row.
  TW_DEVICE static void prefetch(const Window& window, int col_in_tile) {
    if (window.cols <= 0 || col_in_tile * kBytes % (2 * kSectorBytes)) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < window.rows) prefetch_to_l2(window.at(row, 0));
    }
  }

  // Reads the top left of `window`, with zeros beyond it.
  template <int kWidth>
  TW_DEVICE void load(const Window& window) {
    if constexpr (kWidth == kAnyAlignment) {
      load_anywhere(window);
    } else {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int word = 0; word < kWords; ++word) words[row][word] = 0;
#pragma unroll
        for (int word = 0; word < kWords; word += kWidth / 4) {
          if (row < window.rows && word * kPerWord < window.cols) {
            load_words<kWidth>(&words[row][word], window.at(row, 0) + 4 * word);
          }
        }
      }
    }
  }

  // Writes what lies inside `window`.
  template <int kWidth>
  TW_DEVICE void store(const Window& window) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int word = 0; word < kWords; word += kWidth / 4) {
        if (row < window.rows && word * kPerWord < window.cols) {
          store_words<kWidth>(window.at(row, 0) + 4 * word, &words[row][word]);
        }
      }
    }
  }

  template <Element kElement>
  TW_DEVICE float value(int row, int col) const {
    return widen<kElement>(words[row][col / kPerWord] >> col % kPerWord * 8 * kBytes);
  }

  // An exponent of all ones, and no other, carries into the sign's place. That bit then sets the mantissa's lowest.
  template <Element kElement>
  TW_DEVICE void turn_infinities_into_nan() {
    constexpr uint32_t kLowestBits = kBytes == 4 ? 1 : 0x00010001;
    constexpr uint32_t kExponents = kElement == Element::kFloat32   ? kInfinityBits
                                    : kElement == Element::kFloat16 ? 0x7c007c00
                                                                    : 0x7f807f80;
    constexpr uint32_t kExponentSteps = kExponents & ~(kExponents << 1);
#pragma unroll
    for (int index = 0; index < kRows * kWords; ++index) {
      uint32_t& word = words[index / kWords][index % kWords];
      word |= ((word & kExponents) + kExponentSteps) >> (8 * kBytes - 1) & kLowestBits;
    }
  }

  // Between two uses of all the values. The compiler would otherwise keep each in a register of its own.
  TW_DEVICE void forget_widened() {
#if defined(__CUDA_ARCH__)
#pragma unroll
    for (int word = 0; word < kRows * kWords; ++word) asm volatile("" : "+r"(words[word / kWords][word % kWords]));
#endif
  }

  // The largest magnitude of a row or a column, as the bits of an element.
  TW_DEVICE uint32_t row_magnitude(int row) const {
    uint32_t largest = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) largest = larger_magnitudes(largest, words[row][word]);
    return kBytes == 4 ? largest : max(largest & 0xffff, largest >> 16);
  }

  TW_DEVICE uint32_t column_magnitude(int col) const {
    uint32_t largest = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) largest = larger_magnitudes(largest, words[row][col / kPerWord]);
    return kBytes == 4 ? largest : largest >> col % 2 * 16 & 0xffff;
  }

  // The same for every row, or every column, side by side.
  TW_DEVICE Patch<1, kRows, kBytes> row_magnitudes() const {
    Patch<1, kRows, kBytes> result{};
#pragma unroll
    for (int row = 0; row < kRows; ++row) result.words[0][row / kPerWord] |= row_magnitude(row) << row % kPerWord * 16;
    return result;
  }

  TW_DEVICE Patch<1, kCols, kBytes> column_magnitudes() const {
    Patch<1, kCols, kBytes> result{};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        result.words[0][word] = larger_magnitudes(result.words[0][word], words[row][word]);
    }
    return result;
  }

  // For a row of magnitudes: each becomes the larger of itself and another lane's.
  TW_DEVICE void raise_to_other_lane(int distance) {
#pragma unroll
    for (uint32_t& word : words[0]) word = larger_elements(word, from_other_lane(word, distance));
  }

  TW_DEVICE Patch<kCols, kRows, kBytes> transposed() const {
    Patch<kCols, kRows, kBytes> result;
#pragma unroll
    for (int col = 0; col < kCols; ++col) {
#pragma unroll
      for (int row = 0; row < kRows; row += kPerWord) {
        const auto word = [&](int below) { return words[row + below][col / kPerWord]; };
        const uint32_t halves = col % 2 ? 0x7632 : 0x5410, interleave = col % 4 / 2 ? 0x7362 : 0x5140;
        uint32_t& gathered = result.words[col][row / kPerWord];
        if constexpr (kBytes == 4) {
          gathered = word(0);
        } else if constexpr (kBytes == 2) {
          gathered = __byte_perm(word(0), word(1), halves);
        } else {
          gathered =
              __byte_perm(__byte_perm(word(0), word(1), interleave), __byte_perm(word(2), word(3), interleave), halves);
        }
      }
    }
    return result;
  }

 private:
  TW_DEVICE static uint32_t larger_elements(uint32_t a, uint32_t b) {
    return kBytes == 4 ? max(a, b) : max_halves(a, b);
  }

  TW_DEVICE static uint32_t larger_magnitudes(uint32_t largest, uint32_t word) {
    return larger_elements(largest, word & (kBytes == 4 ? kMagnitudeBits : 0x7fff7fff));
  }

  // Reads the aligned words around each row and shifts them into place. Where those would pass the end of the row,
  // or the row has gaps, reads elements. All loads are issued before the first shift waits for one.
  TW_DEVICE void load_anywhere(const Window& window) {
    constexpr int kCovering = kWords + (kBytes < 4);
    const bool by_words = window.col_stride == kBytes && window.cols >= kCols + kPerWord - 1;
    const auto misalignment = [&](int row) -> int {
      return kBytes < 4 && by_words ? reinterpret_cast<uintptr_t>(window.at(row, 0)) % 4 : 0;
    };
    uint32_t covering[kRows][kWords + 1] = {};
    if (by_words) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        char* first = as_base_address(window.at(row, 0) - misalignment(row));
#pragma unroll
        for (int word = 0; word < kCovering; ++word) {
          if (row < window.rows && (word < kWords || misalignment(row))) {
            covering[row][word] = bits_at<4>(first + 4 * word);
          }
        }
      }
    } else if (window.cols > 0) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int cols = row < window.rows ? window.cols : 0;
        char* address = window.at(row, 0);
#pragma unroll
        for (int col = 0; col < kCols; ++col, address += window.col_stride) {
          address = as_base_address(address);
          covering[row][col / kPerWord] |= (col < cols ? bits_at<kBytes>(address) : 0u) << col % kPerWord * 8 * kBytes;
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        words[row][word] = __funnelshift_r(covering[row][word], covering[row][word + 1], 8 * misalignment(row));
      }
    }
  }
};

}  // namespace tilewright
