// How rows are shared out between blocks. Everything is derived from `ptr` by whoever runs it, so no kernel
// needs a planning pass or a copy of `ptr` on the host. All of it takes a valid `ptr`.
#pragma once

#include "gemm/problem.h"

namespace tilewright::gemm {

// The host's half of a RowRanges.
struct Partition {
  int64_t ranges = 1;
  int group_cost = 1;     // what starting a group costs, in rows; at least 1
  int alignment = 1;      // groups are cut at multiples of this from their first row; a power of two
  int waves = 1;          // divides `ranges`; see RowRanges
  bool by_group = false;  // range i is group i, whole
};

// The rows that one group has in one range.
struct Piece {
  int group;
  int64_t begin;
  int64_t rows;
  int slot;  // where its partial sum goes, or -1 if the piece is the whole group
};

// Lays the groups end to end on a line, each as its rows and then `group_cost` more, and cuts the line into ranges.
// An empty group is a piece too, of exactly one range.
//
// The ranges come in waves, each of equal ranges. The first wave covers half the line, the next a quarter, and the
// last what is left. Blocks that claim them in order finish together, with few cuts.
class RowRanges {
 public:
  TW_HOST_DEVICE RowRanges(const Offsets& ptr, const Partition& partition)
      : ptr_(ptr), partition_(partition), origin_(ptr[0]), wave_ranges_(partition.ranges / partition.waves) {
    const int64_t even = ceil_div(position(ptr.groups()), wave_ranges_ << (partition.waves - 1));
    shortest_ = even > partition.alignment ? even : partition.alignment;
  }

  template <class Visit>
  TW_HOST_DEVICE void for_each_piece(int64_t range, Visit&& visit) const {
    const bool whole = partition_.by_group;
    const int64_t low = start_of(range), high = start_of(range + 1);
    const int stop = whole ? static_cast<int>(range) + 1 : ptr_.groups();
    for (int group = whole ? static_cast<int>(range) : group_at(low); group < stop; ++group) {
      const int64_t start = position(group), first_row = ptr_[group], rows = ptr_[group + 1] - first_row;
      if (!whole && start >= high) break;
      const bool starts_here = whole || start >= low;
      const int64_t begin = starts_here ? 0 : cut(low - start, rows);
      const int64_t end = whole ? rows : cut(high - start, rows);
      if (!starts_here && begin == rows) continue;
      const int slot = !starts_here ? head_slot(range) : end < rows ? tail_slot(range) : -1;
      visit(Piece{group, first_row + begin, end - begin, slot});
    }
  }

  // A group that is cut sums the tail slot of its first range and the head slots of the ranges after it.
  struct CutGroup {
    int group = -1;
    int first_range = 0;
    int last_range = 0;
  };

  // The group, if any, that runs on into `range` from an earlier one.
  TW_HOST_DEVICE CutGroup cut_group(int64_t range) const {
    const int64_t low = start_of(range);
    const int group = group_at(low);
    const int64_t start = position(group), rows = ptr_[group + 1] - ptr_[group];
    if (start >= low || cut(low - start, rows) == rows) return {};
    const int64_t last_cut = (rows - 1) & -int64_t{partition_.alignment};
    return {group, range_at(start), range_at(start + last_cut)};
  }

  TW_HOST_DEVICE static int head_slot(int64_t range) { return static_cast<int>(2 * range); }
  TW_HOST_DEVICE static int tail_slot(int64_t range) { return static_cast<int>(2 * range + 1); }

 private:
  TW_HOST_DEVICE int64_t position(int group) const {
    return ptr_[group] - origin_ + int64_t{partition_.group_cost} * group;
  }

  TW_HOST_DEVICE int64_t length_in(int wave) const {
    return wave + 2 < partition_.waves ? shortest_ << (partition_.waves - 2 - wave) : shortest_;
  }

  TW_HOST_DEVICE int64_t start_of(int64_t range) const {
    int64_t start = 0;
    int wave = 0;
    for (; range > wave_ranges_; range -= wave_ranges_) start += wave_ranges_ * length_in(wave++);
    return start + range * length_in(wave);
  }

  TW_HOST_DEVICE int range_at(int64_t point) const {
    int wave = 0;
    while (point >= wave_ranges_ * length_in(wave)) point -= wave_ranges_ * length_in(wave++);
    return static_cast<int>(wave * wave_ranges_ + point / length_in(wave));
  }

  // The last group that starts at or before `point`.
  TW_HOST_DEVICE int group_at(int64_t point) const {
    int low = 0, high = ptr_.groups();
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (position(middle) <= point) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  TW_HOST_DEVICE int64_t cut(int64_t offset, int64_t rows) const {
    const int64_t aligned = (offset + partition_.alignment - 1) & -int64_t{partition_.alignment};
    return aligned < rows ? aligned : rows;
  }

  const Offsets& ptr_;
  const Partition& partition_;
  int64_t origin_;
  int64_t wave_ranges_;
  int64_t shortest_;
};

template <class Index>
struct TileIndex {
  Index row;
  Index col;
};

// Walks a grid of tiles in bands of at most kMaxBand rows, down each column of a band before the next. Tiles that
// run at the same time then form a near-square, whose operands stay in L2.
template <class Index, int kMaxBand = 16>
TW_HOST_DEVICE TileIndex<Index> banded_tile(Index index, Index rows, Index cols) {
  const Index band = ceil_div(rows, ceil_div(rows, kMaxBand));
  const Index first_row = index / (band * cols) * band;
  const Index height = rows - first_row < band ? rows - first_row : band;
  const Index within = index - first_row * cols;
  return {first_row + within % height, within / height};
}

// Numbers the output tiles of a segment GEMM, group after group. A group's rows are split evenly over as
// few tiles as can hold them, so no tile is mostly padding. Lookups must come in increasing order.
class EvenTiles {
 public:
  static constexpr int kMaxRows = 256;
  static constexpr int kRowStep = 16;

  struct Tile {
    int group;  // -1 past the last tile
    int begin;
    int rows;
    int col;
  };

  // A tile's rows are a multiple of `row_step`, except at a group's end.
  TW_HOST_DEVICE EvenTiles(const Offsets& ptr, int cols, int row_step = kRowStep, int max_rows = kMaxRows)
      : ptr_(ptr), cols_(cols), row_step_(row_step), max_rows_(max_rows) {}

  TW_HOST_DEVICE Tile find(uint32_t index) {
    for (; group_ < ptr_.groups(); ++group_) {
      const auto begin = static_cast<uint32_t>(ptr_[group_]);
      const auto rows = static_cast<uint32_t>(ptr_[group_ + 1]) - begin;
      if (rows == 0) {
        go_to_last_empty_group(begin);
        continue;
      }
      const uint32_t row_tiles = ceil_div(rows, max_rows_);
      if (index - first_ < row_tiles * cols_) {
        const auto [row, col] = banded_tile(index - first_, row_tiles, cols_);
        const uint32_t steps = ceil_div(rows, row_step_), each = steps / row_tiles, longer = steps % row_tiles;
        const uint32_t offset = (row * each + (row < longer ? row : longer)) * row_step_;
        return {group_, static_cast<int>(begin + offset), at_most(rows - offset, (each + (row < longer)) * row_step_),
                static_cast<int>(col)};
      }
      first_ += row_tiles * cols_;
    }
    return {-1, 0, 0, 0};
  }

 private:
  // In decoding most experts have no rows, and one thread's walk over them would outlast the GEMM.
  TW_HOST_DEVICE void go_to_last_empty_group(uint32_t row) {
    for (int stride = 16; stride > 0;) {
      const bool empty = stride < ptr_.groups() - group_ && ptr_[group_ + stride + 1] == row;
      empty ? group_ += stride : stride /= 4;
    }
  }

  const Offsets& ptr_;
  uint32_t cols_;
  uint32_t row_step_;
  uint32_t max_rows_;
  int group_ = 0;
  uint32_t first_ = 0;  // the index of group_'s first tile
};

}  // namespace tilewright::gemm
