// Checks what says where an attention call's sequences and keys lie, and puts it in the layout.
#pragma once

#include "kernels/attention/attention.h"
#include "ops/call.h"

namespace tilewright::ops {

class AttentionBounds : Checks {
 public:
  AttentionBounds(Call& call, const Argument& q, attention::Layout& layout)
      : Checks(call), executor_(call.executor), q_(q), layout_(layout) {}

  void key_ranges(const OptionalTensor& key_start, const OptionalTensor& key_end) {
    given_sequences_ = layout_.batch;
    const OptionalTensor& model = key_start ? key_start : key_end;
    const bool per_query = model && model->dim() > 1;
    const Sizes sizes = per_query ? Sizes{layout_.batch, layout_.query_rows} : Sizes{layout_.batch};
    const auto read = [&](const char* name, const OptionalTensor& tensor) {
      if (!tensor) return Entries{};
      const Entries entries = checked({name, *tensor}, sizes, per_query ? "[B, Sq]" : "[B]");
      for (int64_t index = 0; index < entries.readable; ++index) {
        require_within(entries, index, layout_.key_rows);
        if (index % entries.width) require_no_decrease(entries, index);
      }
      return entries;
    };
    const Entries starts = read("key_start", key_start), ends = read("key_end", key_end);
    for (int64_t index = 0; index < smaller(starts.readable, ends.readable); ++index) {
      if (ends[index] < starts[index])
        fail(ends.label(index), " must be at least key_start's, ", starts[index], ", got ", ends[index]);
    }
    (per_query ? layout_.ranges.starts : layout_.key_starts) = key_start ? placed({"key_start", *key_start}) : nullptr;
    (per_query ? layout_.ranges.ends : layout_.key_ends) = key_end ? placed({"key_end", *key_end}) : nullptr;
  }

  void packed(const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k) {
    const int64_t sequences = pack_queries(cu_seqlens_q, max_seqlen_q);
    layout_.key_starts =
        offsets({"cu_seqlens_k", cu_seqlens_k}, sequences, "max_seqlen_k", max_seqlen_k, layout_.key_rows);
    layout_.key_ends = layout_.key_starts + 1;
    layout_.max_keys = sequences ? at_most(max_seqlen_k, layout_.key_rows) : 0;
  }

  // After the other bounds. Any values will do.
  void key_offsets(const OptionalTensor& key_offset) {
    if (!key_offset) return;
    if (layout_.ranged()) fail("key_offset must be None beside a range for each query, got a tensor");
    checked({"key_offset", *key_offset}, {given_sequences_}, "[B]");
    if (batch_invariant && given_sequences_ > 0) layout_.key_offsets = placed({"key_offset", *key_offset});
  }

  void paged(const Tensor& k_cache, const Tensor& block_table, const Tensor& cu_seqlens_q, const Tensor& cache_seqlens,
             int64_t max_seqlen_q) {
    const Argument table{"block_table", block_table}, lengths{"cache_seqlens", cache_seqlens};
    const int64_t sequences = pack_queries(cu_seqlens_q, max_seqlen_q);
    rank(table, 2, "[B, most pages]");
    const int64_t count = k_cache.size(0), size = k_cache.size(1), width = block_table.size(1);
    if (width > 1 && (size == 0 || size % attention::kPageMultiple))
      fail("k_cache's page size must be a positive multiple of ", attention::kPageMultiple, ", got ", size);
    if (width > attention::kMaxTokens / larger<int64_t>(size, 1))
      fail("block_table must give a sequence at most 2^29 keys, got ", width, " pages of ", size);
    layout_.max_keys = layout_.key_rows = sequences ? width * size : 0;

    const Entries pages = checked(table, {sequences, width}, "[B, most pages]");
    const Entries keys = checked(lengths, {sequences}, "[B]");
    for (int64_t sequence = 0; sequence < keys.readable; ++sequence) {
      require_within(keys, sequence, layout_.key_rows);
      for (int64_t page = 0; pages.readable && page * size < keys[sequence]; ++page)
        require_within(pages, sequence * width + page, count - 1);
    }
    layout_.pages = {placed(table), static_cast<int>(width), static_cast<int>(size), static_cast<int>(count)};
    layout_.key_ends = placed(lengths);
  }

 private:
  // None is readable if that would mean waiting for a GPU, unless the user has agreed to that.
  struct Entries {
    const char* name = nullptr;
    const int32_t* values = nullptr;
    int64_t readable = 0;
    int64_t width = 1;  // of a matrix's rows
    bool matrix = false;

    int operator[](int64_t index) const { return values[index]; }
    std::string label(int64_t index) const {
      return name + shape_text(matrix ? Sizes{index / width, index % width} : Sizes{index});
    }
  };

  Entries checked(const Argument& argument, const Sizes& sizes, const char* dims) {
    dense(argument);
    dtype(argument, ScalarType::Int);
    shape(argument, sizes, dims);
    if (!argument.tensor.is_cpu()) device(argument, q_);
    const OptionalTensor readable = values_to_check(argument.tensor);
    if (!readable) return {};
    const bool matrix = sizes.size() == 2;
    return {argument.name, data_of<int32_t>(kept_.emplace_back(as_contiguous(*readable))), readable->numel(),
            matrix ? sizes[1] : 1, matrix};
  }

  void require_within(const Entries& entries, int64_t index, int most) const {
    if (entries[index] < 0 || entries[index] > most)
      fail(entries.label(index), " must be within 0..", most, ", got ", entries[index]);
  }

  void require_no_decrease(const Entries& entries, int64_t index) const {
    if (entries[index] < entries[index - 1])
      fail(entries.label(index), " must be at least the entry before it, ", entries[index - 1], ", got ",
           entries[index]);
  }

  // Where the kernels can read it.
  const int32_t* placed(const Argument& argument) {
    const Tensor& entries = kept_.emplace_back(as_contiguous(argument.tensor));
    const void* data = data_of(entries);
    if (executor_.on_gpu() && entries.is_cpu() && entries.numel() > 0)
      data = executor_.upload_argument(argument.name, data, entries.numel() * sizeof(int32_t));
    return static_cast<const int32_t*>(data);
  }

  // Returns the number of sequences.
  int64_t pack_queries(const Tensor& cu_seqlens_q, int64_t max_seqlen_q) {
    const Argument argument{"cu_seqlens_q", cu_seqlens_q};
    rank(argument, 1, "[B + 1]");
    const int64_t sequences = cu_seqlens_q.size(0) - 1;
    if (sequences < 0 || sequences >= attention::kMaxTokens)
      fail("cu_seqlens_q must have from 1 to 2^29 entries, got ", sequences + 1);
    layout_.sequences = larger<int64_t>(given_sequences_ = sequences, 1);
    layout_.query_starts = offsets(argument, sequences, "max_seqlen_q", max_seqlen_q, layout_.query_rows);
    layout_.max_queries = sequences ? at_most(max_seqlen_q, layout_.query_rows) : 0;
    return sequences;
  }

  const int32_t* offsets(const Argument& argument, int64_t sequences, const char* limit_name, int64_t limit, int rows) {
    if (limit < 0) fail(limit_name, " must not be negative, got ", limit);
    const Entries entries = checked(argument, {sequences + 1}, "[B + 1]");
    for (int64_t index = 0; index < entries.readable; ++index) require_within(entries, index, rows);
    if (entries.readable && entries[0] != 0) fail(entries.label(0), " must be 0, got ", entries[0]);
    for (int64_t index = 1; index < entries.readable; ++index) {
      require_no_decrease(entries, index);
      if (const int length = entries[index] - entries[index - 1]; length > limit)
        fail(limit_name, " must be at least the length of sequence ", index - 1, ", ", length, ", got ", limit);
    }
    // A lone entry must be 0 too. The kernels check it as the end of one sequence, which may hold no token.
    return sequences ? placed(argument) : placed({argument.name, torch::stable::pad(argument.tensor, {1, 0})});
  }

  Executor& executor_;
  Argument q_;
  attention::Layout& layout_;
  int64_t given_sequences_ = 0;
  Tensors kept_;
};

}  // namespace tilewright::ops
