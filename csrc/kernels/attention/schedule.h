// The tile scheduler: what each numbered item is, and in what order items add to dQ.
//
// A forward item is one query block, and walks over the key blocks that it sees. A backward item is one key block, and
// walks over the query blocks that see it. An item only ever waits for items with lower numbers, so workers that take
// numbers from a counter always finish, however few of them run.
#pragma once

#include "kernels/attention/attention.h"

namespace tilewright::attention {

struct Tile {
  int queries;
  int keys;
};

// Numbers the blocks in swizzle groups of a few heads, so that L2 holds what the running items share. Within a swizzle
// group the head changes fastest.
struct L2Swizzle {
  int width = 1;          // in heads; the last such group may be narrower
  int closing_width = 0;  // of one more swizzle group after them, or 0

  // Narrows the swizzle groups so that the last of them is not left much narrower.
  void even_out(int heads) {
    const int regular = larger(heads - closing_width, 1);
    width = ceil_div(regular, ceil_div(regular, width));
  }

  struct Place {
    int head;
    int rank;  // how many of the head's blocks come earlier
    bool closing;
  };

  TW_HOST_DEVICE Place place(int number, int heads, int blocks) const {
    const int head_in_order = number / blocks, regular = heads - closing_width;
    const bool closing = head_in_order >= regular;
    const int first = closing ? regular : head_in_order / width * width;
    const int count = closing ? closing_width : smaller(width, regular - first);
    const int within = number - first * blocks;
    return {first + within % count, within / count, closing};
  }
};

struct alignas(16) Item {
  Sequence sequence;
  int sequence_index;
  int head;  // the first query head, or negative after the last item
  int key_head;
  int block;
  int first_partner;  // of the blocks that it walks over
  int partners;
  bool descending : 1;  // whether the head's higher blocks have the lower numbers
  bool walks_down : 1;

  TW_HOST_DEVICE static Item end() {
    Item item{};
    item.head = -1;
    return item;
  }
  TW_HOST_DEVICE bool is_end() const { return head < 0; }

  TW_HOST_DEVICE int partner(int step) const { return first_partner + (walks_down ? partners - 1 - step : step); }

  // How many items add to this query block of dQ before this one does.
  template <class Mask>
  TW_HOST_DEVICE int order(const Mask& mask, Tile tile, int query_block) const {
    const Span adders = mask.key_blocks_of(Span::of_block(query_block, tile.queries, mask.queries), tile.keys);
    return descending ? adders.end - 1 - block : block - adders.begin;
  }
};

// Counts through the blocks and heads of a backward item. Walking down, the head changes fastest, or a shorter item
// would catch up with the one that it follows. Walking up it changes slowest, or the next key block would be further
// ahead than L2 can bridge.
struct Walk {
  int step = 0;
  int head = 0;  // from the item's first

  TW_HOST_DEVICE void advance(bool walks_down, int partners, int heads) {
    if (walks_down) {
      if (++head == heads) head = 0, ++step;
    } else if (++step == partners) {
      step = 0, ++head;
    }
  }
};

// Packed sequences get numbers for their blocks without a prefix sum: sequence i starts at row / size + i, which leaves
// at most one number unused after each.
TW_HOST_DEVICE int first_slot(int row, int size, int index) { return row / size + index; }

TW_HOST_DEVICE int slots_per_head(const Layout& layout, int rows, int size) {
  return layout.packed() ? first_slot(rows, size, layout.sequences) : ceil_div(rows, size);
}

// Where the counter of a query or key block is, among those of all heads.
struct CounterIndex {
  int heads;
  int slots;  // per head
  bool packed;

  static CounterIndex for_queries(const Layout& layout, Tile tile) {
    return {layout.query_heads, slots_per_head(layout, layout.query_rows, tile.queries), layout.packed()};
  }
  static CounterIndex for_keys(const Layout& layout, Tile tile) {
    return {layout.key_heads, slots_per_head(layout, layout.key_rows, tile.keys), layout.packed()};
  }

  TW_HOST_DEVICE int64_t of(const Item& item, int head, int first_row, int size, int block) const {
    const int slot = (packed ? first_slot(first_row, size, item.sequence_index) : 0) + block;
    return (int64_t{item.sequence.batch} * heads + head) * slots + slot;
  }
};

struct Schedule {
  Tile tile;
  bool by_keys = false;
  int heads_per_item = 1;  // divides the group; the swizzle counts such runs of query heads
  L2Swizzle swizzle{};
  // These two are of the blocks outside the closing swizzle group, whose own come longest first under a causal mask.
  bool descending = false;
  // Key blocks that ascend and walk down from the last query block form a chain: each follows the one that it waits
  // for. Those of the closing group do.
  bool walks_down = false;
  int group_items = 0;  // if not 0, each packed sequence gets swizzle groups of about so many
  int items = 0;        // with those that turn out to be empty

  int64_t count_items(const Layout& layout) const {
    const int slots = by_keys ? slots_per_head(layout, layout.key_rows, tile.keys)
                              : slots_per_head(layout, layout.query_rows, tile.queries);
    return int64_t{layout.batch} * (layout.query_heads / heads_per_item) * slots;
  }

  // Whether the number is in use. The layout's bounds must be valid.
  template <bool kExtras = true>
  TW_HOST_DEVICE bool find(const Layout& layout, int number, Item& item) const {
    const int size = by_keys ? tile.keys : tile.queries, heads = layout.query_heads / heads_per_item;
    L2Swizzle::Place place;
    int blocks;
    if (layout.packed()) {
      const int32_t* const starts = by_keys ? layout.key_starts : layout.query_starts;
      const auto slot_of = [&](int index) { return first_slot(starts[index], size, index); };
      const int slot = number / heads;
      int index = 0;
      for (int above = layout.sequences; above - index > 1;) {
        const int middle = (index + above) / 2;
        (slot_of(middle) <= slot ? index : above) = middle;
      }
      blocks = ceil_div(starts[index + 1] - starts[index], size);
      if (slot < slot_of(index) || slot >= slot_of(index) + blocks) return false;
      const L2Swizzle own{group_items ? larger(group_items / blocks, 1) : swizzle.width};
      place = own.place(number - slot_of(index) * heads, heads, blocks);
      item.sequence_index = index;
    } else {
      blocks = ceil_div(by_keys ? layout.key_rows : layout.query_rows, size);
      place = swizzle.place(number, layout.batch * heads, blocks);
      item.sequence_index = place.head / heads;
      place.head %= heads;
    }
    item.sequence = layout.sequence(item.sequence_index);
    item.head = place.head * heads_per_item;
    item.key_head = item.head / layout.group();
    item.descending = place.closing ? !by_keys : descending;
    item.walks_down = place.closing ? by_keys : walks_down;
    item.block = item.descending ? blocks - 1 - place.rank : place.rank;

    const auto mask = layout.mask<kExtras>(item.sequence);
    const Span rows = Span::of_block(item.block, size, by_keys ? mask.keys : mask.queries);
    const Span partners = by_keys ? mask.query_blocks_of(rows, tile.queries) : mask.key_blocks_of(rows, tile.keys);
    item.first_partner = partners.begin;
    item.partners = partners.size();
    return rows.size() > 0;
  }

  // For a layout with runs. Takes the first off `queries`, some of one batch entry's, and makes it the item.
  TW_HOST_DEVICE void cut_run(const Layout& layout, Span& queries, Item& item) const {
    const int64_t row = int64_t{item.sequence.batch} * layout.query_rows;
    const int32_t* const starts = layout.ranges.starts + row;
    const int first = queries.begin, first_key = starts[first];
    int last = starts[queries.end - 1] == first_key ? queries.end - 1 : first;
    for (int above = queries.end; above - last > 1;) {
      const int middle = (last + above) / 2;
      (starts[middle] == first_key ? last : above) = middle;
    }
    queries.begin = last + 1;
    const Span keys{layout.ranges.of_queries[row + first].begin, layout.ranges.of_queries[row + last].end};
    item.sequence = {item.sequence.batch, first, last + 1 - first, first_key, keys.end};
    item.block = 0;
    item.first_partner = keys.blocks(tile.keys).begin;
    item.partners = keys.blocks(tile.keys).size();
  }

  // Calls visit(item) on a forward item, or on each of its runs.
  template <bool kExtras = true, class Visit>
  TW_HOST_DEVICE void for_each_run(const Layout& layout, Item item, Visit&& visit) const {
    const bool cuts = kExtras && layout.has_runs();
    Span queries = Span::of_block(item.block, tile.queries, item.sequence.queries);
    do {
      if (cuts) cut_run(layout, queries, item);
      visit(item);
    } while (cuts && queries.size() > 0);
  }
};

}  // namespace tilewright::attention
