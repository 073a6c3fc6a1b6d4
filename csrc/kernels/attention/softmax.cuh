// The mask, the softmax and its gradient, on a warp's strip of scores as the matrix units leave it.
#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/mask.h"
#include "kernels/attention/scoring.h"
#include "tile/mma.cuh"

namespace tilewright::attention {

using Lanes = FragmentLayout;

// Replaces what lies outside each row's span in the strip, whose first column is `first_col` of the sequence. `spans`
// is a function of the row, or an array for this lane's own rows.
template <int kCount, class Spans>
TW_DEVICE void hide_outside(float (&values)[kCount], const Spans& spans, int first_col, float hidden) {
  constexpr int kOwnCols = kCount / Lanes::kRows;
  static_assert(kOwnCols <= 32);
  // A bit stands for each of this lane's columns, so each element costs one selection.
  const auto columns_below = [&](int col) {
    const int own = smaller(larger(col - first_col, 0), kOwnCols * Lanes::kPeers) - Lanes::first_col() + Lanes::kPeriod;
    const int count = own / Lanes::kPeriod * Lanes::kRun + smaller(own % Lanes::kPeriod, Lanes::kRun) - Lanes::kRun;
    return low_bits(count);
  };
#pragma unroll
  for (int row = 0; row < Lanes::kRows; ++row) {
    Span span;
    if constexpr (std::is_array_v<Spans>) {
      span = spans[row];
    } else {
      span = spans(Lanes::row(row));
    }
    const uint32_t shown = columns_below(span.end) & ~columns_below(span.begin);
#pragma unroll
    for (int bit = 0; bit < kOwnCols; ++bit) {
      float& value = values[Lanes::index(row, bit)];
      value = shown >> bit & 1 ? value : hidden;
    }
  }
}

// Leaves to the softmax only the factor `outer`.
template <int kCount>
TW_DEVICE void apply_inner(float (&products)[kCount], const Scoring& scoring) {
  if (scoring.capped) {
#pragma unroll
    for (float& product : products) product = scoring.tanh_of(product);
  } else if (scoring.inner != 1) {
    scale_all(products, scoring.inner);
  }
}

// Over the whole warp's strip.
template <int kCount>
TW_DEVICE float largest_in_row(const float (&scores)[kCount], int own_row) {
  float even = scores[Lanes::index(own_row, 0)], odd = scores[Lanes::index(own_row, 1)];
#pragma unroll
  for (int col = 2; col < kCount / Lanes::kRows; col += 2) {
    even = fmaxf(even, scores[Lanes::index(own_row, col)]);
    odd = fmaxf(odd, scores[Lanes::index(own_row, col + 1)]);
  }
  return Lanes::over_row(fmaxf(even, odd), [](float a, float b) { return fmaxf(a, b); });
}

// Weights are 2^(score * scale - reference). The reference follows a row's maximum only when that has outgrown it by
// kHeadroom, so the output seldom needs rescaling. 2^kHeadroom fits a T. No product may be fused with a sum unless it
// says so, since every kernel must give the same bits.
template <class T>
struct RunningSoftmax {
  static constexpr int kHeadroom = std::is_same_v<T, Float16> ? 15 : 24;

  PerRow reference;
  PerRow total = {};  // of this lane's columns

  TW_DEVICE RunningSoftmax() {
#pragma unroll
    for (float& value : reference) value = -INFINITY;
  }

  // Turns scores into weights, and gives what the accumulator must be multiplied by. `scale` is positive.
  template <int kCount>
  TW_DEVICE void absorb(float (&scores)[kCount], float scale, PerRow& rescale) {
    absorb(scores, [&](int row) { return largest_in_row(scores, row); }, scale, rescale);
  }

  template <int kCount, class LargestOf>
  TW_DEVICE void absorb(float (&scores)[kCount], LargestOf&& largest_of, float scale, PerRow& rescale) {
    PerRow offset;
#pragma unroll
    for (int row = 0; row < Lanes::kRows; ++row) {
      const float peak = math::multiply(largest_of(row), scale);
      const bool outgrown = peak > reference[row] + kHeadroom;
      rescale[row] = outgrown ? math::exp2(reference[row] - peak) : 1;
      reference[row] = outgrown ? peak : reference[row];
      offset[row] = reference[row] == -INFINITY ? 0 : -reference[row];
      total[row] = math::multiply(total[row], rescale[row]);
    }
    exponentiate(scores, scale, offset);
  }

  // What absorb() does where no reference moves, without looking for the maxima: the sums show whether a weight was too
  // large. If so it returns false, and the scores are lost. The whole warp calls it.
  template <int kCount, class Vote>
  TW_DEVICE bool try_to_absorb(float (&scores)[kCount], float scale, Vote&& in_all_lanes) {
    const RunningSoftmax before = *this;
    PerRow offset;
#pragma unroll
    for (int row = 0; row < Lanes::kRows; ++row) offset[row] = -reference[row];
    exponentiate(scores, scale, offset);
    bool fits = true;
#pragma unroll
    for (int row = 0; row < Lanes::kRows; ++row) fits &= total[row] - before.total[row] < (1 << (kHeadroom - 1));
    if (in_all_lanes(fits)) return true;
    *this = before;
    return false;
  }

  // The whole warp calls this. A row without keys gets a factor of 0 and an lse of -inf.
  TW_DEVICE void finish(PerRow& factor, PerRow& lse) const {
#pragma unroll
    for (int row = 0; row < Lanes::kRows; ++row) {
      const float sum = Lanes::over_row(total[row], [](float a, float b) { return a + b; });
      factor[row] = sum == 0 ? 0 : math::reciprocal(sum);
      lse[row] = (reference[row] + __log2f(sum)) * (1 / math::kLog2E);
    }
  }

 private:
  template <int kCount>
  TW_DEVICE void exponentiate(float (&scores)[kCount], float scale, const PerRow& offset) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      scores[index] = math::exp2(math::multiply_add(scores[index], scale, offset[Lanes::own_row(index)]));
      total[Lanes::own_row(index)] += scores[index];
    }
  }
};

// Sets each value to change(value, its column's entry in shared memory, which of the lane's rows it is in). In the
// backward pass a strip's rows are keys and its columns queries.
template <int kCount, class Entry, class Change>
TW_DEVICE void with_columns(float (&values)[kCount], const Entry* entries, Change&& change) {
  using Run = Vector<Entry, Lanes::kRun>;
#pragma unroll
  for (int run = 0; run < kCount / Lanes::kRows / Lanes::kRun; ++run) {
    const Run loaded = reinterpret_cast<const Run*>(entries)[Lanes::kPeers * run + Lanes::peer()];
#pragma unroll
    for (int index = 0; index < Lanes::kRows * Lanes::kRun; ++index) {
      float& value = values[Lanes::index(0, run * Lanes::kRun) + index];
      value = change(value, loaded.values[index % Lanes::kRun], Lanes::own_row(index));
    }
  }
}

// Turns scores into the forward pass's weights. `query` and `key` are where the strip starts in its sequence.
template <int kCount, class Mask>
TW_DEVICE void restore_weights(float (&scores)[kCount], const float* log2_totals, float scale, const Mask& mask,
                               int query, int key) {
  with_columns(scores, log2_totals, [&](float score, float log2_total, int) {
    return math::exp2(math::multiply_add(score, scale, -log2_total));
  });
  if (!mask.shows_all({query, query + kCount / Lanes::kValues * kFragment}, {key, key + kFragment})) {
    if constexpr (std::is_base_of_v<RangeMask, Mask>) key = recomputed(key);
    hide_outside(scores, [&](int row) { return mask.queries_of({key + row, key + row + 1}); }, query, 0);
  }
}

// Zeroes what dropout drops. The words are those of the strip's rows and columns, in shared memory.
template <int kCount>
TW_DEVICE void drop(float (&values)[kCount], const Dropout& dropout, const uint32_t* row_words,
                    const uint32_t* col_words) {
  with_columns(values, col_words, [&](float value, uint32_t col_word, int own_row) {
    return dropout.keeps(row_words[Lanes::row(own_row)], col_word) ? value : 0;
  });
}

template <int kCount>
TW_DEVICE void subtract_deltas(float (&grads)[kCount], const float* deltas) {
  with_columns(grads, deltas, [](float grad, float delta, int) { return grad - delta; });
}

// Applies the cap, and multiplies `grads` by its slope.
template <int kCount>
TW_DEVICE void cap_with_slopes(float (&products)[kCount], float (&grads)[kCount], const Scoring& scoring) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const float capped = products[index] = scoring.tanh_of(products[index]);
    grads[index] *= math::multiply_add(capped, -capped, 1);
  }
}

template <int kCount>
TW_DEVICE void multiply_each(float (&values)[kCount], const float (&factors)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= factors[index];
}

}  // namespace tilewright::attention
