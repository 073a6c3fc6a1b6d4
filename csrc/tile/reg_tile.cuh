// The small block of a matrix that one thread holds in registers, packed in words as it lies in memory.
#pragma once

#include "arch/pdl.cuh"
#include "arch/shuffle.cuh"
#include "arch/vector.cuh"
#include "core/tensor_view.h"

namespace tilewright {

// An access width that suits any address and strides. With any other, rows are contiguous, and their addresses and
// lengths are multiples of it.
inline constexpr int kAnyAlignment = 1;

template <DType kDType, int kTileRows, int kTileCols>
struct alignas(smaller(kTileCols* element_bytes(kDType), 16)) RegTile {
  static constexpr int kRows = kTileRows, kCols = kTileCols, kBytes = element_bytes(kDType);
  using Word = Bits<smaller(larger(kBytes, 4), kCols* kBytes)>;
  using Real = RealOf<kDType>;
  using Values = Vector<Real, kCols>;
  static constexpr int kPerWord = sizeof(Word) / kBytes, kWords = kCols / kPerWord;

  Word words[kRows][kWords];

  TW_DEVICE Real value(int row, int col) const {
    return widen<kDType>(words[row][col / kPerWord] >> col % kPerWord * 8 * kBytes);
  }

  // ---- A tile of one row is a run.

  TW_DEVICE Values widened() const {
    Values values;
#pragma unroll
    for (int col = 0; col < kCols; ++col) values[col] = value(0, col);
    return values;
  }

  TW_DEVICE static RegTile nearest(const Values& values) {
    RegTile run;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (kPerWord == 2) {
        run.words[0][word] = narrow_pair<kDType>(values[2 * word], values[2 * word + 1]);
      } else {
        run.words[0][word] = narrow<kDType>(values[word]);
      }
    }
    return run;
  }

  // The run in memory, in rows that are contiguous and aligned to it.
  template <class Rows>
  TW_DEVICE static RegTile& at(const Rows& rows, int64_t row, int64_t col) {
    return *reinterpret_cast<RegTile*>(rows.byte_in_row(row, col * kBytes));
  }

  // `count` elements are there, and the others read as zeros. With kAligned they are contiguous from a multiple of 16
  // bytes, and any count above 0 means all.
  template <bool kAligned>
  TW_DEVICE static RegTile load_run(char* address, int64_t stride, int count) {
    RegTile run{};
    if constexpr (kAligned) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        if (count > 0) load_words<16>(run.words[0] + word, address + 4 * word);
      }
    } else if (count > 0) {
      // Past the end it reads the last again, which needs no branch.
#pragma unroll
      for (int col = 0; col < kCols; ++col) {
        const uint32_t present = (col - count) >> 31;
        run.words[0][col / kPerWord] |= (bits_at<kBytes>(address + smaller(col, count - 1) * stride) & present)
                                        << col % kPerWord * 16;
      }
    }
    return run;
  }

  template <bool kAligned>
  TW_DEVICE void store_run(char* address, int count) const {
    if constexpr (kAligned) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        if (count > 0) store_words<16>(address + 4 * word, words[0] + word);
      }
    } else if (count >= kCols) {
#pragma unroll
      for (int col = 0; col < kCols; ++col)
        bits_at<kBytes>(address + col * kBytes) = words[0][col / kPerWord] >> col % kPerWord * 16;
    } else {
      // A condition for each element would take more scalar registers than AMD's chips have.
      RegTile copy = *this;
      Word(&rest)[kWords] = copy.words[0];
#pragma unroll 1
      for (; count > 0; --count, address += kBytes) {
        bits_at<kBytes>(address) = rest[0];
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          const uint32_t next = rest[(word + 1) % kWords];
          rest[word] = kBytes == 4 ? next : __funnelshift_r(rest[word], next, 16);
        }
      }
    }
  }

  // ---- Tiles of any height, of elements of up to 4 bytes.

  // Starts `window` on its way to L2. One request serves the 64 bytes from a multiple of that in the tile's row.
  TW_DEVICE static void prefetch(const Window& window, int col_in_tile) {
    if (window.cols <= 0 || col_in_tile * kBytes % (2 * kSectorBytes)) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < window.rows) prefetch_to_l2(window.at(row, 0));
    }
  }

  // Reads the top left of `window`, with zeros beyond it. With kAnyAlignment it reads aligned units of kUnitBytes, 4 or
  // 16: the larger ones spare L1 four passes over each cache line, and cost three registers a row.
  template <int kWidth, int kUnitBytes = 4>
  TW_DEVICE void load(const Window& window) {
    if constexpr (kWidth == kAnyAlignment) {
      load_anywhere<kUnitBytes>(window);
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

  // An exponent of all ones, and no other, carries into the sign's place. That bit then sets the mantissa's lowest.
  TW_DEVICE void turn_infinities_into_nan() {
    constexpr uint32_t kLowestBits = kBytes == 4 ? 1 : 0x00010001;
    constexpr uint32_t kExponents = kDType == DType::kFloat32   ? kInfinityBits
                                    : kDType == DType::kFloat16 ? 0x7c007c00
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
  TW_DEVICE RegTile<kDType, 1, kRows> row_magnitudes() const {
    RegTile<kDType, 1, kRows> result{};
#pragma unroll
    for (int row = 0; row < kRows; ++row) result.words[0][row / kPerWord] |= row_magnitude(row) << row % kPerWord * 16;
    return result;
  }

  TW_DEVICE RegTile<kDType, 1, kCols> column_magnitudes() const {
    RegTile<kDType, 1, kCols> result{};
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

  TW_DEVICE RegTile<kDType, kCols, kRows> transposed() const {
    RegTile<kDType, kCols, kRows> result;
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

  // Reads the aligned units around each row and shifts them into place. Where those would pass the end of the window,
  // or the row has gaps, reads elements. All loads are issued before the first shift waits for one.
  template <int kUnitBytes>
  TW_DEVICE void load_anywhere(const Window& window) {
    constexpr int kUnitWords = kUnitBytes / 4;
    const bool by_units = window.col_stride == kBytes && window.cols >= kCols + kUnitBytes / kBytes - 1;
    const auto misalignment = [&](int row) -> int {
      return kBytes < kUnitBytes && by_units ? reinterpret_cast<uintptr_t>(window.at(row, 0)) % kUnitBytes : 0;
    };
    uint32_t covering[kRows][kWords + kUnitWords] = {};
    if (by_units) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        char* first = as_base_address(window.at(row, 0) - misalignment(row));
#pragma unroll
        for (int word = 0; word <= kWords; word += kUnitWords) {
          if (row < window.rows && (word < kWords || misalignment(row)))
            load_words<kUnitBytes>(covering[row] + word, first + 4 * word);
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
      for (int word = 0; word < kWords; word += kUnitWords) {
        const uint32_t* const low = covering[row] + word;
        if constexpr (kUnitWords == 4) {
          shift_words(words[row] + word, low, low + 4, misalignment(row));
        } else {
          words[row][word] = __funnelshift_r(low[0], low[1], 8 * misalignment(row));
        }
      }
    }
  }
};

}  // namespace tilewright
