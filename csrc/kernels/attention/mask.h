// Which queries of a sequence see which of its keys.
#pragma once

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
};

}  // namespace tilewright::attention
