#include "gemm/scheduler.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace gemm;

Offsets offsets_of(const std::vector<int64_t>& ptr) { return {{ptr.data(), true, 1, std::ssize(ptr)}}; }

// Per range: its pieces as (group, begin, rows, slot), and its cut group as (group, first range, last range).
py::list row_ranges(const std::vector<int64_t>& ptr, int64_t count, int group_cost, int alignment, int waves,
                    bool by_group) {
  const Offsets offsets = offsets_of(ptr);
  const Partition partition{count, group_cost, alignment, waves, by_group};
  const RowRanges ranges(offsets, partition);
  py::list result;
  for (int64_t range = 0; range < count; ++range) {
    py::list pieces;
    ranges.for_each_piece(range, [&](const Piece& piece) {
      pieces.append(py::make_tuple(piece.group, piece.begin, piece.rows, piece.slot));
    });
    const auto cut = by_group ? RowRanges::CutGroup{} : ranges.cut_group(range);
    result.append(py::make_tuple(pieces, py::make_tuple(cut.group, cut.first_range, cut.last_range)));
  }
  return result;
}

// Every tile in order, as (group, begin, rows, column tile).
py::list even_tiles(const std::vector<int64_t>& ptr, int cols) {
  const Offsets offsets = offsets_of(ptr);
  EvenTiles tiles(offsets, cols);
  py::list result;
  for (EvenTiles::Tile tile; (tile = tiles.find(result.size())).group >= 0;) {
    result.append(py::make_tuple(tile.group, tile.begin, tile.rows, tile.col));
  }
  return result;
}

}  // namespace

void bind_gemm(py::module_ module) {
  module.def("row_ranges", &row_ranges);
  module.def("even_tiles", &even_tiles);
}

}  // namespace tilewright
