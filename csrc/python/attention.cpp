#include "kernels/attention/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace attention;

using Entries = std::vector<int32_t>;

// A layout with its own bounds: cu_seqlens, key ranges with no `query_starts`, or none. Ranges may be for each query.
struct OwnLayout {
  Layout sizes;
  Entries query_starts, key_starts, key_ends;
  bool per_query;

  Layout view() const {
    const auto entries = [](const Entries& values) { return values.empty() ? nullptr : values.data(); };
    Layout layout = sizes;
    if (per_query) {
      layout.ranges = {entries(key_starts), entries(key_ends)};
      return layout;
    }
    layout.query_starts = entries(query_starts);
    layout.key_starts = entries(key_starts);
    layout.key_ends = layout.packed() ? layout.key_starts + 1 : entries(key_ends);
    return layout;
  }
};

// For each number in use: its sequence, first head and block, and each block that it walks over, with its place in the
// order and its counter for the first head.
py::list list_items(const Schedule& schedule, const OwnLayout& own) {
  Layout layout = own.view();
  const std::vector<Span> tables = tabulate_ranges(layout, schedule.by_keys);
  const CounterIndex counters = CounterIndex::for_queries(layout, schedule.tile);
  py::list items;
  for (int64_t number = 0, count = schedule.count_items(layout); number < count; ++number) {
    Item item;
    if (!schedule.find(layout, number, item)) continue;
    py::list steps;
    for (int step = 0; step < item.partners; ++step) {
      const int block = item.partner(step);
      const int order = schedule.by_keys ? item.order(layout.mask(item.sequence), schedule.tile, block) : 0;
      const int64_t counter =
          schedule.by_keys ? counters.of(item, item.head, item.sequence.query_begin, schedule.tile.queries, block) : 0;
      steps.append(py::make_tuple(block, order, counter));
    }
    items.append(py::make_tuple(item.sequence_index, item.head, item.block, steps));
  }
  return items;
}

}  // namespace

void bind_attention(py::module_ module) {
  py::class_<OwnLayout>(module, "Layout")
      .def(py::init([](std::array<int, 9> sizes, bool causal, std::array<int64_t, 2> window, Entries query_starts,
                       Entries key_starts, Entries key_ends, bool per_query) {
        const auto [batch, query_rows, key_rows, query_heads, key_heads, dim, sequences, max_queries, max_keys] = sizes;
        return OwnLayout{{DType::kBFloat16, batch, query_rows, key_rows, query_heads, key_heads, dim, dim, sequences,
                          max_queries, max_keys, Reach::of(causal, window[0], window[1])},
                         query_starts,
                         key_starts,
                         key_ends,
                         per_query};
      }));

  py::class_<Schedule>(module, "Schedule")
      .def(py::init(
          [](std::array<int, 2> tile, bool by_keys, int heads_per_item, int width, int closing_width, bool descending) {
            return Schedule{{tile[0], tile[1]}, by_keys, heads_per_item, {width, closing_width}, descending};
          }))
      .def_readonly("heads_per_item", &Schedule::heads_per_item)
      .def_readwrite("walks_down", &Schedule::walks_down)
      .def_readwrite("group_items", &Schedule::group_items)
      .def("items", &list_items);

  // Of the forward and the backward pass, on Hopper's kernels.
  module.def("schedules", [](const OwnLayout& own, int sm_count, int l2_bytes, int descending) {
    const DeviceInfo device{.capability = 90,
                            .sm_count = sm_count,
                            .hopper_kernels = true,
                            .l2_bytes = l2_bytes,
                            .overrides = {.descending = descending}};
    return py::make_tuple(forward_plan(own.view(), device).schedule,
                          backward_plan(own.view(), true, false, device).schedule);
  });
}

}  // namespace tilewright
