// Which queries of a sequence see which of its keys.
#pragma once

#include <type_traits>

#include "core/host_device.h"

namespace tilewright::attention {

// The most rows of q or k. Sums of three positions then fit an int, and a side this long bounds nothing.
inline constexpr int kMaxTokens = 1 << 29;

struct Span {
  int begin;
  int end;

  TW_HOST_DEVICE static Span of_block(int block, int size, int rows) {
    return {block * size, smaller(block * size + size, rows)};
  }

  TW_HOST_DEVICE int size() const { return larger(end - begin, 0); }
  TW_HOST_DEVICE bool contains(int position) const { return position >= begin && position < end; }
  TW_HOST_DEVICE bool covers(Span other) const { return other.begin >= begin && other.end <= end; }

  // The blocks that hold any of it.
  TW_HOST_DEVICE Span blocks(int size) const {
    return begin < end ? Span{begin / size, ceil_div(end, size)} : Span{0, 0};
  }
};

// How far a query sees on either side of its own key. The last query's own key is the last key.
struct Reach {
  int left = kMaxTokens;
  int right = kMaxTokens;

  static Reach of(bool causal, int64_t left, int64_t right) {
    const auto side = [](int64_t keys) { return keys < 0 ? kMaxTokens : at_most(keys, kMaxTokens); };
    return {side(left), causal ? 0 : side(right)};
  }
};

struct Mask {
  int queries;
  int keys;
  Reach reach;

  // The keys that any of these queries sees.
  TW_HOST_DEVICE Span keys_of(Span rows) const {
    const int offset = keys - queries;
    return {larger(rows.begin + offset - reach.left, 0), smaller(rows.end + offset + reach.right, keys)};
  }

  // The queries that see any of these keys. Keys past the last have none.
  TW_HOST_DEVICE Span queries_of(Span rows) const {
    const int offset = keys - queries;
    return {larger(rows.begin - offset - reach.right, 0),
            rows.begin < keys ? smaller(rows.end - offset + reach.left, queries) : 0};
  }

  // Whether each of these queries sees each of these keys, so that their tile needs no mask.
  TW_HOST_DEVICE bool shows_all(Span query_rows, Span key_rows) const {
    const int offset = keys - queries;
    return key_rows.end <= smaller(query_rows.begin + 1 + offset + reach.right, keys) &&
           key_rows.begin >= query_rows.end - 1 + offset - reach.left;
  }

  // The blocks of the other side that a block's item walks over.
  TW_HOST_DEVICE Span key_blocks_of(Span query_rows, int size) const { return keys_of(query_rows).blocks(size); }
  TW_HOST_DEVICE Span query_blocks_of(Span key_rows, int size) const { return queries_of(key_rows).blocks(size); }
};

// A Mask that the tables of ranges.h replace, unless they are null. No end decreases along a table.
struct RangeMask : Mask {
  const Span* of_queries;
  const Span* of_keys;

  TW_HOST_DEVICE Span keys_of(Span rows) const {
    return of_queries ? Span{of_query(rows.begin).begin, of_query(rows.end - 1).end} : Mask::keys_of(rows);
  }

  TW_HOST_DEVICE Span queries_of(Span rows) const {
    if (!of_keys) return Mask::queries_of(rows);
    return rows.begin < keys ? Span{of_keys[rows.begin].begin, of_keys[smaller(rows.end, keys) - 1].end} : Span{0, 0};
  }

  // The queries that see each of these keys.
  TW_HOST_DEVICE Span queries_of_all(Span rows) const { return queries_of({rows.end - 1, rows.begin + 1}); }

  TW_HOST_DEVICE bool shows_all(Span query_rows, Span key_rows) const {
    return keys_of({query_rows.end - 1, query_rows.begin + 1}).covers(key_rows);
  }

  TW_HOST_DEVICE Span key_blocks_of(Span rows, int size) const {
    return of_queries ? blocks_around(keys_of(rows), size) : Mask::key_blocks_of(rows, size);
  }
  TW_HOST_DEVICE Span query_blocks_of(Span rows, int size) const {
    return of_keys ? blocks_around(queries_of(rows), size) : Mask::query_blocks_of(rows, size);
  }

 private:
  TW_HOST_DEVICE const Span& of_query(int query) const { return of_queries[smaller(query, queries - 1)]; }

  // An empty span keeps the block that it lies in. A key block that no query sees can lie between two that a query
  // block does see, and the dQ semaphore would wait for it.
  TW_HOST_DEVICE static Span blocks_around(Span span, int size) {
    return {span.begin / size, ceil_div(span.end, size)};
  }
};

// Ranges, pages and dropout are the extras. One more instance of a kernel serves them, so other calls pay nothing.
template <bool kExtras>
using MaskOf = std::conditional_t<kExtras, RangeMask, Mask>;

}  // namespace tilewright::attention
