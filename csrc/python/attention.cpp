#include "kernels/attention/config.h"
#include "python/bindings.h"

namespace tilewright {
namespace {

namespace py = pybind11;
using namespace py::literals;
using namespace attention;

using Entries = std::vector<int32_t>;

// A layout with its own bounds: cu_seqlens, key ranges with no `query_starts`, or none.
struct OwnLayout {
  Layout sizes;
  Entries query_starts, key_starts, key_ends;

  Layout view() const {
    const auto entries = [](const Entries& values) { return values.empty() ? nullptr : values.data(); };
    Layout layout = sizes;
    layout.query_starts = entries(query_starts);
    layout.key_starts = entries(key_starts);
    layout.key_ends = layout.packed() ? layout.key_starts + 1 : entries(key_ends);
    return layout;
  }
};

// For each number in use: its sequence, first head and block, and each block that it walks over, with its place in the
// order and its counter for the first head.
py::list list_items(const Schedule& schedule, const OwnLayout& own) {
  const Layout layout = own.view();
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

py::dict describe(const Plan& plan, int64_t workspace_bytes) {
  const Schedule& schedule = plan.schedule;
  const char* const kernels[] = {"sm90", "portable", "decoding"};
  return py::dict("kernel"_a = kernels[static_cast<int>(plan.kernel)], "splits"_a = plan.splits,
                  "schedule"_a = schedule, "tile"_a = py::make_tuple(schedule.tile.queries, schedule.tile.keys),
                  "blocks"_a = plan.blocks, "workspace_bytes"_a = workspace_bytes,
                  "heads_per_item"_a = schedule.heads_per_item, "swizzle_width"_a = schedule.swizzle.width);
}

}  // namespace

void bind_attention(py::module_ module) {
  py::class_<OwnLayout>(module, "Layout")
      .def(py::init([](DType dtype, std::array<int, 9> sizes, bool causal, std::array<int64_t, 2> window,
                       Entries query_starts, Entries key_starts, Entries key_ends) {
        const auto [batch, query_rows, key_rows, query_heads, key_heads, dim, sequences, max_queries, max_keys] = sizes;
        return OwnLayout{{dtype, batch, query_rows, key_rows, query_heads, key_heads, dim, sequences, max_queries,
                          max_keys, Reach::of(causal, window[0], window[1])},
                         query_starts,
                         key_starts,
                         key_ends};
      }));

  py::class_<Schedule>(module, "Schedule")
      .def(py::init(
          [](std::array<int, 2> tile, bool by_keys, int heads_per_item, int width, int closing_width, bool descending) {
            return Schedule{{tile[0], tile[1]}, by_keys, heads_per_item, {width, closing_width}, descending};
          }))
      .def("items", &list_items);

  module.def("plan", [](const OwnLayout& own, bool deterministic, std::optional<bool> descending, int section_heads,
                        const DeviceInfo& device) {
    const Layout layout = own.view();
    require_half_precision(layout);
    const Plan forward = forward_plan(layout, device);
    const BackwardPlan backward = backward_plan(layout, {deterministic, descending, section_heads}, device);
    return py::make_tuple(describe(forward, forward_workspace_bytes(layout, forward)),
                          describe(backward, backward.workspace_bytes()));
  });
}

}  // namespace tilewright
