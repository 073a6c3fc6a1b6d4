// From a range of keys for each query to what the kernels read.
//
// An entry's keys are cut to those from its first start to its last end, which are then a sequence like any other. One
// table has each query's keys in that sequence, within the window. For the backward pass another has each key's
// queries.
#pragma once

#include <vector>

#include "kernels/attention/attention.h"

namespace tilewright::attention {

class RangeTables {
 public:
  static int64_t bytes(const Layout& layout, bool by_keys) {
    if (!layout.ranged()) return 0;
    return int64_t{layout.batch} * (1 + layout.query_rows + (by_keys ? layout.key_rows : 0)) * sizeof(Span);
  }

  RangeTables() = default;

  // Points `layout` at tables in `memory`, which write() must fill before a kernel runs.
  RangeTables(Layout& layout, bool by_keys, void* memory) : key_starts_(static_cast<int32_t*>(memory)) {
    layout.key_starts = key_starts_;
    layout.key_ends = key_starts_ + layout.batch;
    layout.ranges.of_queries = static_cast<Span*>(memory) + layout.batch;
    if (by_keys) layout.ranges.of_keys = layout.ranges.of_queries + int64_t{layout.batch} * layout.query_rows;
  }

  TW_HOST_DEVICE static int rows(const Layout& layout) {
    return layout.ranges.of_keys ? larger(layout.query_rows, layout.key_rows) : layout.query_rows;
  }

  // Returns whether the range of the query in that row is valid. Bad ranges give tables that mean nothing.
  TW_HOST_DEVICE bool write(const Layout& layout, int entry, int row) const {
    const Entry ranges(layout, entry);
    if (row == 0) key_starts_[entry] = ranges.outer.begin, key_starts_[layout.batch + entry] = ranges.outer.end;
    if (layout.ranges.of_keys && row < layout.key_rows)
      layout.ranges.of_keys[int64_t{entry} * layout.key_rows + row] = ranges.queries_of(row);
    if (row >= layout.query_rows) return true;
    layout.ranges.of_queries[int64_t{entry} * layout.query_rows + row] = ranges.keys_of(row);
    const Span own = ranges.given(row), before = ranges.given(larger(row - 1, 0));
    return Span{larger(before.begin, 0), layout.key_rows}.covers(own) && own.end >= larger(own.begin, before.end);
  }

 private:
  struct Entry {
    const Layout& layout;
    int64_t first;
    Span outer;

    TW_HOST_DEVICE Entry(const Layout& layout, int entry)
        : layout(layout),
          first(int64_t{entry} * layout.query_rows),
          outer{given(0).begin, given(layout.query_rows - 1).end} {}

    TW_HOST_DEVICE Span given(int query) const {
      const Ranges& ranges = layout.ranges;
      return {ranges.starts ? ranges.starts[first + query] : 0,
              ranges.ends ? ranges.ends[first + query] : layout.key_rows};
    }

    TW_HOST_DEVICE Span keys_of(int query) const {
      const Span own = given(query);
      const Span window = Mask{layout.query_rows, layout.key_rows, layout.reach}.keys_of({query, query + 1});
      const int origin = layout.invariant ? own.begin : outer.begin;
      const auto counted = [&](int key) {
        return static_cast<int>(int64_t{smaller(larger(key, origin), outer.end)} - origin);
      };
      return {counted(larger(own.begin, window.begin)), counted(smaller(own.end, window.end))};
    }

    // From the first query whose keys end after this one, to the first whose keys begin after it.
    TW_HOST_DEVICE Span queries_of(int key) const {
      Span found{0, 0};
      int step = 1;
      while (2 * step <= layout.query_rows) step *= 2;
      for (; step > 0; step /= 2) {
        if (found.begin + step <= layout.query_rows && keys_of(found.begin + step - 1).end <= key) found.begin += step;
        if (found.end + step <= layout.query_rows && keys_of(found.end + step - 1).begin <= key) found.end += step;
      }
      return found;
    }
  };

  int32_t* key_starts_ = nullptr;  // and after them the ends
};

// Makes a layout's tables on the CPU, if it has ranges. The result holds them.
inline std::vector<Span> tabulate_ranges(Layout& layout, bool by_keys) {
  if (!layout.ranged()) return {};
  std::vector<Span> memory(RangeTables::bytes(layout, by_keys) / sizeof(Span));
  const RangeTables tables(layout, by_keys, memory.data());
  for (int entry = 0; entry < layout.batch; ++entry) {
    for (int row = 0; row < RangeTables::rows(layout); ++row) tables.write(layout, entry, row);
  }
  return memory;
}

}  // namespace tilewright::attention
