// Attention on the CPU, in float32 or float64 tiles whose GEMMs are ATen's. Threads take the GPU scheduler's items
// and follow its dQ semaphores, so the order of every sum is the same for any number of them.
#include "kernels/common/cpu.h"

#include <atomic>
#include <limits>
#include <thread>

#include "core/activation.h"
#include "kernels/attention/ranges.h"
#include "kernels/attention/schedule.h"

namespace tilewright::attention {
namespace {

constexpr Tile kForwardTile{256, 512}, kBackwardTile{256, 256};

template <class Real>
constexpr DType kDType = dtype_of_size(sizeof(Real));
template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real>
TW_VECTORISED void read_row(char* from, DType dtype, int count, Real* to) {
  with_real_dtype(dtype, [=]<DType kStored>() {
    for (int col = 0; col < count; ++col) to[col] = load_element<kStored>(from + col * element_bytes(kStored));
  });
}

template <class Real>
TW_VECTORISED void write_row(const Real* from, Real factor, int count, DType dtype, char* to) {
  with_real_dtype(dtype, [=]<DType kStored>() {
    for (int col = 0; col < count; ++col) store_element<kStored>(to + col * element_bytes(kStored), from[col] * factor);
  });
}

template <class Real>
TW_VECTORISED void drop_in_row(Real* row, Dropout dropout, uint32_t query_word,
                               const std::vector<uint32_t>& key_words) {
  const Real scale = dropout.scale;
  for (size_t col = 0; col < key_words.size(); ++col) row[col] *= dropout.keeps(query_word, key_words[col]) ? scale : 0;
}

// A dense matrix whose shape changes from tile to tile.
template <class Real>
class Buffer {
 public:
  Real* row(int index) { return values_.data() + int64_t{index} * matrix_.cols; }
  const TensorView& matrix() const { return matrix_; }

  const TensorView& reshape(int rows, int cols) {
    values_.resize(larger<size_t>(values_.size(), rows * cols));
    return matrix_ = TensorView::dense(values_.data(), kDType<Real>, rows, cols);
  }

  void zeros(int rows, int cols) {
    reshape(rows, cols);
    std::fill_n(row(0), rows * cols, 0);
  }

  void read(const Heads& tensor, DType dtype, const HeadRows& rows, int most, int cols) {
    reshape(smaller(rows.count, most), cols);
    for (int index = 0; index < matrix_.rows; ++index)
      read_row(tensor.at(rows.batch, rows.first + index, rows.head), dtype, cols, row(index));
  }

  // Of an item's K or V.
  void read_keys(const Heads& tensor, const Layout& layout, const Item& item, int key, int most, int cols) {
    const HeadRows rows = key_rows(item.sequence, item.key_head, key);
    if (!layout.paged()) return read(tensor, layout.dtype, rows, most, cols);
    reshape(smaller(rows.count, most), cols);
    for (int index = 0; index < matrix_.rows; ++index) {
      const Pages::Place place = layout.pages.place(item.sequence_index, key + index);
      read_row(tensor.at(place.page, place.row, rows.head), layout.dtype, cols, row(index));
    }
  }

  void write(const Heads& tensor, DType dtype, const HeadRows& rows, Real factor) {
    for (int index = 0; index < matrix_.rows; ++index)
      write_row(row(index), factor, matrix_.cols, dtype, tensor.at(rows.batch, rows.first + index, rows.head));
  }

  // Applies dropout to a tile of queries by keys.
  void drop(const Dropout& dropout, const HeadRows& queries, const HeadRows& keys) {
    if (!dropout.on()) return;
    std::vector<uint32_t> words(matrix_.cols);
    const Dropout::Words of_keys = dropout.key_words(keys.batch, keys.head);
    const Dropout::Words of_queries = dropout.query_words(queries.batch, queries.head);
    for (int col = 0; col < matrix_.cols; ++col) words[col] = of_keys[keys.first + col];
    for (int index = 0; index < matrix_.rows; ++index)
      drop_in_row(row(index), dropout, of_queries[queries.first + index], words);
  }

  // this = a @ b.T
  void multiply_rows(const Buffer& a, const Buffer& b) {
    cpu::gemm(a.matrix_, b.matrix_.transposed(), {}, reshape(a.matrix_.rows, b.matrix_.rows));
  }

  void add_gemm(const TensorView& a, const Buffer& b) { cpu::gemm(a, b.matrix_, matrix_, matrix_); }

 private:
  std::vector<Real> values_;
  TensorView matrix_;
};

// In independent lanes, so as to be vectorised.
template <class Real, class Combine>
Real fold(const Real* values, int count, Real initial, Combine combine) {
  constexpr int kLanes = 16;
  Real lanes[kLanes];
  std::fill_n(lanes, kLanes, initial);
  int col = 0;
  for (; col + kLanes <= count; col += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], values[col + lane]);
  }
  for (; col < count; ++col) initial = combine(initial, values[col]);
  for (const Real lane : lanes) initial = combine(initial, lane);
  return initial;
}

float exponential(float value) { return math::exp2(value * math::kLog2E); }
double exponential(double value) { return std::exp(value); }

// Zeroes the columns of a tile's row that its query does not see, and returns the others.
template <class Real>
Span keep_visible(Real* row, int cols, const RangeMask& mask, int query, int first_key) {
  const Span keys = mask.keys_of({query, query + 1});
  const int begin = std::clamp(keys.begin - first_key, 0, cols), end = std::clamp(keys.end - first_key, begin, cols);
  std::fill(row, row + begin, 0);
  std::fill(row + end, row + cols, 0);
  return {begin, end};
}

template <class Real>
void turn_into_scores(Real* products, int count, const Inputs& problem) {
  const Real scale = problem.scale, cap = problem.softcap;
  for (int col = 0; col < count; ++col) products[col] *= scale;
  for (int col = 0; cap > 0 && col < count; ++col) products[col] = cap * std::tanh(products[col] / cap);
}

template <class Real>
struct RunningRow {
  Real peak = -kInfinity<Real>;
  Real total = 0;
};

// Turns products into weights, and rescales the row's accumulator to go with them.
template <class Real>
TW_VECTORISED void absorb(Real* values, int count, const Inputs& problem, RunningRow<Real>& row, Real* accumulator) {
  turn_into_scores(values, count, problem);
  const Real peak = fold(values, count, row.peak, [](Real a, Real b) { return b > a ? b : a; });
  const Real offset = peak == -kInfinity<Real> ? 0 : peak, rescale = exponential(row.peak - offset);
  for (int col = 0; col < count; ++col) values[col] = exponential(values[col] - offset);
  row = {peak, row.total * rescale + fold(values, count, Real{0}, std::plus<Real>())};
  for (int col = 0, dim = problem.layout.value_dim; col < dim; ++col) accumulator[col] *= rescale;
}

// Turns products into weights, and the weights' gradients into those of the products, short of the scale.
template <class Real>
TW_VECTORISED void differentiate(Real* values, Real* grads, int count, const Inputs& problem, Real lse, Real delta) {
  turn_into_scores(values, count, problem);
  const Real cap = problem.softcap;
  for (int col = 0; col < count; ++col) grads[col] -= delta;
  for (int col = 0; cap > 0 && col < count; ++col) grads[col] *= 1 - (values[col] / cap) * (values[col] / cap);
  for (int col = 0; col < count; ++col) values[col] = exponential(values[col] - lse);
  for (int col = 0; col < count; ++col) grads[col] *= values[col];
}

// Each thread makes a Worker, and runs it on the items that it claims.
template <class Worker, class... Arguments>
void run_items(const Layout& layout, Schedule schedule, std::atomic<bool>& failed, Arguments&... arguments) {
  const int64_t items = schedule.count_items(layout);
  check_tile_count(items);
  schedule.swizzle.width = cpu::thread_count();
  std::atomic<int64_t> claimed = 0;
  cpu::parallel_for(smaller<int64_t>(items, cpu::thread_count()), 1, [&](int64_t, int64_t) {
    try {
      Worker worker{arguments...};
      Item item;
      for (int64_t number; !failed && (number = claimed++) < items;) {
        if (schedule.find(layout, number, item)) worker.run(item);
      }
    } catch (...) {
      failed = true;
      throw;
    }
  });
}

// Under batch invariance each row's products are its own, in key blocks that begin where a GPU's would.
template <class Real>
struct ForwardWorker {
  static constexpr int kInvariantKeys = 128;

  const Forward& problem;
  Buffer<Real> q{}, k{}, v{}, weights{}, accumulator{};

  void run(const Item& item) {
    Schedule{kForwardTile}.for_each_run(problem.layout, item, [&](const Item& run) { attend(run); });
  }

  void attend(const Item& item) {
    const Layout& layout = problem.layout;
    const RangeMask mask = layout.mask(item.sequence);
    const int query = item.block * kForwardTile.queries;
    const HeadRows rows = query_rows(item.sequence, item.head, query);
    q.read(problem.q, layout.dtype, rows, kForwardTile.queries, layout.dim);
    const int count = q.matrix().rows, step = layout.invariant ? kInvariantKeys : kForwardTile.keys;
    accumulator.zeros(count, layout.value_dim);
    RunningRow<Real> running[kForwardTile.queries];

    Span seen = mask.keys_of({query, query + count});
    if (layout.invariant) seen = layout.from_block_start(item.sequence_index, seen, step);
    for (int start = seen.begin; start < seen.end; start += step) {
      const int key = larger(start, 0), keys = smaller(start + step, seen.end) - key;
      k.read_keys(problem.k, layout, item, key, keys, layout.dim);
      v.read_keys(problem.v, layout, item, key, keys, layout.value_dim);
      layout.invariant ? void(weights.reshape(count, keys)) : weights.multiply_rows(q, k);
      for (int row = 0; row < count; ++row) {
        const Span cols = keep_visible(weights.row(row), keys, mask, query + row, key);
        if (layout.invariant) {
          add_keys_alone(row, cols, running[row]);
        } else {
          absorb(weights.row(row) + cols.begin, cols.size(), problem, running[row], accumulator.row(row));
        }
      }
      weights.drop(layout.dropout, rows, key_rows(item.sequence, item.key_head, key));
      if (!layout.invariant) accumulator.add_gemm(weights.matrix(), v);
    }

    Real* const lse = static_cast<Real*>(problem.lse) + layout.statistic_index(rows.batch, rows.first, rows.head);
    for (int row = 0; row < count; ++row) {
      const Real total = running[row].total;
      lse[row] = running[row].peak + std::log(total);
      write_row(accumulator.row(row), total == 0 ? 0 : 1 / total, layout.value_dim, layout.dtype,
                problem.out.at(rows.batch, rows.first + row, rows.head));
    }
  }

  TW_VECTORISED void add_keys_alone(int row, Span keys, RunningRow<Real>& running) {
    const int dim = problem.layout.dim, value_dim = problem.layout.value_dim;
    Real own[kInvariantKeys], products[kMaxDim], *const __restrict sums = accumulator.row(row);
    for (int index = 0; index < keys.size(); ++index) {
      const Real *const left = q.row(row), *const right = k.row(keys.begin + index);
      for (int col = 0; col < dim; ++col) products[col] = left[col] * right[col];
      own[index] = fold(products, dim, Real{0}, std::plus<Real>());
    }
    if (keys.size() > 0) absorb(own, keys.size(), problem, running, sums);
    for (int index = 0; index < keys.size(); ++index) {
      const Real* const values = v.row(keys.begin + index);
      for (int col = 0; col < value_dim; ++col) sums[col] += own[index] * values[col];
    }
  }
};

// What the backward pass's threads share. `deltas` and `dq_accumulator` are laid out as lse is.
template <class Real>
struct Totals {
  std::vector<Real> deltas;
  std::vector<Real> dq_accumulator;
  CounterIndex counters;
  std::vector<std::atomic<int>> semaphores;
  std::atomic<bool> failed = false;
};

template <class Real>
struct BackwardWorker {
  const Backward& problem;
  Totals<Real>& totals;
  Buffer<Real> q{}, k{}, v{}, grad_out{}, weights{}, grads{}, grad_k{}, grad_v{};

  void run(const Item& item) {
    const Layout& layout = problem.layout;
    const HeadRows rows = key_rows(item.sequence, item.key_head, item.block * kBackwardTile.keys);
    k.read(problem.k, layout.dtype, rows, kBackwardTile.keys, layout.dim);
    v.read(problem.v, layout.dtype, rows, kBackwardTile.keys, layout.value_dim);
    grad_k.zeros(k.matrix().rows, layout.dim);
    grad_v.zeros(k.matrix().rows, layout.value_dim);
    for (int step = 0; step < item.partners; ++step) {
      for (int head = item.head; head < item.head + layout.group(); ++head) add_tile(item, item.partner(step), head);
    }
    grad_k.write(problem.grad_k, layout.dtype, rows, problem.scale);
    grad_v.write(problem.grad_v, layout.dtype, rows, 1);
  }

  void add_tile(const Item& item, int block, int head) {
    const Layout& layout = problem.layout;
    const RangeMask mask = layout.mask(item.sequence);
    const int query = block * kBackwardTile.queries, key = item.block * kBackwardTile.keys;
    const HeadRows rows = query_rows(item.sequence, head, query);
    q.read(problem.q, layout.dtype, rows, kBackwardTile.queries, layout.dim);
    grad_out.read(problem.grad_out, layout.dtype, rows, kBackwardTile.queries, layout.value_dim);
    weights.multiply_rows(q, k);
    grads.multiply_rows(grad_out, v);
    grads.drop(layout.dropout, rows, key_rows(item.sequence, item.key_head, key));
    const int count = q.matrix().rows, keys = k.matrix().rows;
    const int64_t first = layout.statistic_index(rows.batch, rows.first, head);
    for (int row = 0; row < count; ++row) {
      const Span cols = keep_visible(weights.row(row), keys, mask, query + row, key);
      keep_visible(grads.row(row), keys, mask, query + row, key);
      differentiate(weights.row(row) + cols.begin, grads.row(row) + cols.begin, cols.size(), problem,
                    static_cast<const Real*>(problem.lse)[first + row], totals.deltas[first + row]);
    }
    weights.drop(layout.dropout, rows, key_rows(item.sequence, item.key_head, key));
    grad_v.add_gemm(weights.matrix().transposed(), grad_out);
    grad_k.add_gemm(grads.matrix().transposed(), q);

    auto& counter =
        totals.semaphores[totals.counters.of(item, head, item.sequence.query_begin, kBackwardTile.queries, block)];
    for (const int order = item.order(mask, kBackwardTile, block); counter < order; std::this_thread::yield()) {
      if (totals.failed) return;
    }
    const TensorView accumulator =
        TensorView::dense(&totals.dq_accumulator[first * layout.dim], kDType<Real>, count, layout.dim);
    cpu::gemm(grads.matrix(), k.matrix(), accumulator, accumulator);
    ++counter;
  }
};

// Calls body(batch entry, row, head, index in lse).
template <class Body>
void for_each_query_row(const Layout& layout, Body&& body) {
  const int64_t rows = int64_t{layout.batch} * layout.query_heads * layout.query_rows;
  cpu::parallel_for(rows, kElementsPerTask / layout.dim, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t head = index / layout.query_rows;
      body(head / layout.query_heads, index % layout.query_rows, head % layout.query_heads, index);
    }
  });
}

// For the rows that belong to no sequence.
void clear_all(const Heads& tensor, const Layout& layout, int rows, int heads, int dim) {
  std::memset(tensor.data, 0, int64_t{layout.batch} * rows * heads * dim * element_bytes(layout.dtype));
}

template <class Real>
void forward(const Forward& problem) {
  const Layout& layout = problem.layout;
  if (layout.packed()) {
    clear_all(problem.out, layout, layout.query_rows, layout.query_heads, layout.value_dim);
    std::fill_n(static_cast<Real*>(problem.lse), int64_t{layout.query_heads} * layout.query_rows, -kInfinity<Real>);
  }
  std::atomic<bool> failed = false;
  run_items<ForwardWorker<Real>>(layout, {.tile = kForwardTile, .descending = true}, failed, problem);
}

template <class Real>
void backward(const Backward& problem) {
  const Layout& layout = problem.layout;
  if (layout.has_bounds()) {
    clear_all(problem.grad_k, layout, layout.key_rows, layout.key_heads, layout.dim);
    clear_all(problem.grad_v, layout, layout.key_rows, layout.key_heads, layout.value_dim);
  }
  const int64_t heads = int64_t{layout.batch} * layout.query_heads, rows = heads * layout.query_rows;
  const CounterIndex counters = CounterIndex::for_queries(layout, kBackwardTile);
  Totals<Real> totals{std::vector<Real>(rows), std::vector<Real>(rows * layout.dim), counters,
                      std::vector<std::atomic<int>>(heads * counters.slots)};

  for_each_query_row(layout, [&](int entry, int row, int head, int64_t index) {
    Real out[kMaxDim], grad[kMaxDim];
    read_row(problem.out.at(entry, row, head), layout.dtype, layout.value_dim, out);
    read_row(problem.grad_out.at(entry, row, head), layout.dtype, layout.value_dim, grad);
    double delta = problem.grad_lse ? -static_cast<const Real*>(problem.grad_lse)[index] : 0;
    for (int col = 0; col < layout.value_dim; ++col) delta += double{out[col]} * grad[col];
    totals.deltas[index] = delta;
  });
  const Schedule schedule{.tile = kBackwardTile, .by_keys = true, .heads_per_item = layout.group(), .descending = true};
  run_items<BackwardWorker<Real>>(layout, schedule, totals.failed, problem, totals);
  for_each_query_row(layout, [&](int entry, int row, int head, int64_t index) {
    write_row<Real>(&totals.dq_accumulator[index * layout.dim], problem.scale, layout.dim, layout.dtype,
                    problem.grad_q.at(entry, row, head));
  });
}

}  // namespace

void run_on_cpu(Forward problem) {
  const std::vector<Span> tables = tabulate_ranges(problem.layout, false);
  problem.layout.dtype == DType::kFloat64 ? forward<double>(problem) : forward<float>(problem);
}

void run_on_cpu(Backward problem) {
  const std::vector<Span> tables = tabulate_ranges(problem.layout, true);
  problem.layout.dtype == DType::kFloat64 ? backward<double>(problem) : backward<float>(problem);
}

}  // namespace tilewright::attention
