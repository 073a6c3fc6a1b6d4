// Attention and its gradients. Packed sequences are a batch of one. Outputs are contiguous, and nothing is empty.
#pragma once

#include "core/tensor_view.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/mask.h"
#include "kernels/attention/pages.h"
#include "runtime/gpu.h"

namespace tilewright::attention {

inline constexpr int kMaxDim = 256;

// [B, S, H, D], with contiguous features. Strides are in bytes, and on a GPU multiples of 16, as the address is.
struct Heads {
  char* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  TW_HOST_DEVICE int64_t offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
  TW_HOST_DEVICE char* at(int batch, int row, int head) const { return data + offset(batch, row, head); }
};

// Where one sequence lies in the tensors.
struct Sequence {
  int batch;
  int query_begin;
  int queries;
  int key_begin;
  int keys;
};

// Some rows of one head of one sequence, up to its end.
struct HeadRows {
  int batch;
  int head;
  int first;
  int count;
};

TW_HOST_DEVICE HeadRows query_rows(const Sequence& sequence, int head, int from) {
  return {sequence.batch, head, sequence.query_begin + from, sequence.queries - from};
}

TW_HOST_DEVICE HeadRows key_rows(const Sequence& sequence, int head, int from) {
  return {sequence.batch, head, sequence.key_begin + from, sequence.keys - from};
}

// A range of keys for each query: [B, Sq] as the caller gives it, either of which may be null, and then as ranges.h
// tabulates it, [B, Sq] and [B, Sk].
struct Ranges {
  const int32_t* starts = nullptr;
  const int32_t* ends = nullptr;
  Span* of_queries = nullptr;
  Span* of_keys = nullptr;
};

// The tensors' sizes, the sequences in them, and which weights count. With pages, key_rows is a sequence's capacity.
struct Layout {
  DType dtype;
  int batch;
  int query_rows;
  int key_rows;
  int query_heads;
  int key_heads;
  int dim;        // of q and k
  int value_dim;  // of v and the output
  int sequences;
  int max_queries;
  int max_keys;
  Reach reach;
  // Each has an entry for each sequence, or is null. cu_seqlens gives both the starts and, one entry on, the ends.
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
  const int32_t* key_ends = nullptr;
  Ranges ranges = {};
  Pages pages = {};
  Dropout dropout = {};
  // Only for the forward pass. Each query's keys then count from its own first, which in a sequence's key blocks has
  // the place that `key_offsets` gives it, if they are there.
  bool invariant = false;
  const int32_t* key_offsets = nullptr;

  TW_HOST_DEVICE bool ranged() const { return ranges.starts || ranges.ends; }
  TW_HOST_DEVICE bool paged() const { return pages.table; }
  TW_HOST_DEVICE bool has_extras() const { return ranged() || paged() || dropout.on(); }
  // Of queries with one first key, each of which is a sequence of its own: see Schedule::cut_run.
  TW_HOST_DEVICE bool has_runs() const { return invariant && ranges.starts; }
  TW_HOST_DEVICE bool packed() const { return query_starts; }
  TW_HOST_DEVICE bool has_bounds() const { return key_starts || key_ends; }
  TW_HOST_DEVICE int group() const { return query_heads / key_heads; }

  template <bool kExtras = true>
  TW_HOST_DEVICE MaskOf<kExtras> mask(const Sequence& sequence) const {
    const Mask window{sequence.queries, sequence.keys, reach};
    if constexpr (kExtras) {
      const auto row_of = [&](const Span* table, int64_t rows, int first) {
        return table ? table + sequence.batch * rows + first : table;
      };
      return {window, row_of(ranges.of_queries, query_rows, sequence.query_begin), row_of(ranges.of_keys, key_rows, 0)};
    } else {
      return window;
    }
  }

  // These keys of a sequence, from the start of the first one's block, which may lie before the sequence. `size` is a
  // power of two.
  TW_HOST_DEVICE Span from_block_start(int index, Span keys, int size) const {
    const int phase = key_offsets ? key_offsets[index] & (size - 1) : 0;
    return keys.size() > 0 ? Span{((keys.begin + phase) & -size) - phase, keys.end} : Span{0, 0};
  }

  TW_HOST_DEVICE Span query_span(int index) const {
    return packed() ? Span{query_starts[index], query_starts[index + 1]} : Span{0, query_rows};
  }
  TW_HOST_DEVICE Span key_span(int index) const {
    return {key_starts ? key_starts[index] : 0, key_ends ? key_ends[index] : key_rows};
  }

  TW_HOST_DEVICE bool valid(int index) const {
    const auto fits = [](Span span, int rows, int longest) {
      return span.begin >= 0 && span.begin <= span.end && span.end <= rows && span.end - span.begin <= longest;
    };
    if (packed() && index == 0 && (query_starts[0] != 0 || key_span(0).begin != 0)) return false;
    return fits(query_span(index), query_rows, max_queries) && fits(key_span(index), key_rows, max_keys);
  }

  // Of every `step`th sequence.
  TW_HOST_DEVICE bool valid_from(int first, int step) const {
    bool all = true;
    for (int index = first; index < sequences; index += step) all &= valid(index);
    return all;
  }

  TW_HOST_DEVICE Sequence sequence(int index) const {
    const Span queries = query_span(index), keys = key_span(index);
    return {packed() ? 0 : index, queries.begin, queries.size(), keys.begin, keys.size()};
  }

  // The rows of one batch entry that belong to a sequence.
  TW_HOST_DEVICE Span used_rows(int entry, bool of_keys) const {
    const int first = packed() ? 0 : entry, last = packed() ? sequences - 1 : entry;
    return of_keys ? Span{key_span(first).begin, key_span(last).end}
                   : Span{query_span(first).begin, query_span(last).end};
  }

  TW_HOST_DEVICE int64_t statistics() const { return int64_t{batch} * query_heads * query_rows; }

  // In lse, which is [B, H, Sq].
  TW_HOST_DEVICE int64_t statistic_index(int entry, int row, int head) const {
    return (int64_t{entry} * query_heads + head) * query_rows + row;
  }
};

struct Inputs {
  Layout layout;
  Heads q;
  Heads k;
  Heads v;
  double scale;
  double softcap;  // 0 for none
};

// lse and its gradient are float32, or float64 beside float64 inputs.
struct Forward : Inputs {
  Heads out;
  void* lse;  // a forward pass on a GPU can do without
  // Of a model's decoding step. One of our kernels wrote the bounds, the cache may be far from full, and the next
  // projection is waiting to load its weights.
  bool in_step = false;
};

struct Backward : Forward {
  Heads grad_out;
  const void* grad_lse;  // or null
  Heads grad_q;
  Heads grad_k;
  Heads grad_v;
  bool deterministic;
};

// The CPU's bounds have been checked. A GPU checks its own, and answers bad ones with NaN.
void run_on_cpu(Forward problem);
void run_on_cpu(Backward problem);
void run_on_gpu(Forward problem, Gpu& gpu);
void run_on_gpu(Backward problem, Gpu& gpu);

}  // namespace tilewright::attention
