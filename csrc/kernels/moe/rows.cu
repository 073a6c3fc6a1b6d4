// Between the order of the tokens and that of the experts. Each result has one writer, so nothing needs an atomic.
#include "kernels/common/spans.cuh"
#include "kernels/moe/config.h"

namespace tilewright::moe {
namespace {

// Loads that a thread has in flight together.
constexpr int kAtOnce = 4;

template <class R>
__global__ void __launch_bounds__(kPassThreads) gather(Gather call, Spans spans) {
  using Real = typename R::Real;
  // One span of every token stays in L2, where all of them would be read from memory k times.
  const auto [row, span, lane] = spans.begin<true>();
  if (row >= spans.rows) return;
  const int token = call.sources.tokens[row], step = spans.lanes * R::kCols;
  const int64_t first = span * kAtOnce * step + lane * R::kCols;
  R runs[kAtOnce] = {};
#pragma unroll
  for (int run = 0; run < kAtOnce; ++run) {
    if (token >= 0 && first + run * step < call.out.cols) runs[run] = R::at(call.values, token, first + run * step);
  }
  if (token == Sources::kSeveral || (token >= 0 && call.sources.weights.data)) {
    const Real weight = token < 0 ? NAN : element<Real>(call.sources.weights, row, 0);
#pragma unroll
    for (auto& run : runs) {
      auto values = run.widened();
#pragma unroll
      for (Real& value : values.values) value *= weight;
      run = R::nearest(values);
    }
  }
#pragma unroll
  for (int run = 0; run < kAtOnce; ++run) {
    if (first + run * step < call.out.cols) R::at(call.out, row, first + run * step) = runs[run];
  }
}

template <class R>
__global__ void __launch_bounds__(kPassThreads) combine(Combine call, Spans spans) {
  using Real = typename R::Real;
  const auto [token, span, lane] = spans.begin();
  const int64_t col = (span * spans.lanes + lane) * R::kCols;
  if (token >= spans.rows || col >= call.out.cols) return;
  typename R::Values sums{};
  for (int first = 0; first < call.positions.cols; first += kAtOnce) {
    int rows[kAtOnce];
    R runs[kAtOnce] = {};
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      const bool chosen = first + index < call.positions.cols;
      rows[index] = chosen ? call.positions.below(call.rows.rows, token, first + index) : IndexView::kNone;
    }
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      if (rows[index] >= 0) runs[index] = R::at(call.rows, rows[index], col);
    }
#pragma unroll
    for (int index = 0; index < kAtOnce; ++index) {
      const Real absent = rows[index] == IndexView::kBad ? NAN : 0;
      const Real weight = rows[index] >= 0 ? weight_at<Real>(call.weights, token, first + index) : absent;
      const auto values = runs[index].widened();
#pragma unroll
      for (int at = 0; at < R::kCols; ++at) sums[at] = std::fma(weight, values[at], sums[at]);
    }
  }
  R::at(call.out, token, col) = R::nearest(sums);
}

template <class R, int kLanes>
__global__ void __launch_bounds__(kPassThreads) slot_dots(SlotDots call, Spans spans) {
  using Real = typename R::Real;
  const auto place = spans.begin();
  const bool exists = place.row < spans.rows;
  const int token = static_cast<int>(place.row) / call.positions.cols;
  const int choice = static_cast<int>(place.row) % call.positions.cols;
  const int row = exists ? call.positions.below(call.dots.rows, token, choice) : -1;
  const int entry = exists ? call.entries.below(call.table.rows, token, choice) : -1;
  Real sum = 0;
  for (int64_t part = place.lane; row >= 0 && part < call.dots.cols; part += kLanes)
    sum += element<Real>(call.dots, row, part);
  if (entry >= 0) {
#pragma unroll kAtOnce
    for (int64_t col = place.lane * R::kCols; col < call.table.cols; col += kLanes * R::kCols) {
      const auto grads = R::at(call.grad, token, col).widened(), values = R::at(call.table, entry, col).widened();
#pragma unroll
      for (int at = 0; at < R::kCols; ++at) sum = std::fma(grads[at], values[at], sum);
    }
  }
  sum = sum_over_lanes<kLanes>(sum);
  if (exists && place.lane == 0) set_weight(call.out, token, choice, sum);
}

}  // namespace

void run_on_gpu(const Gather& problem, Gpu& gpu) {
  with_run({problem.out, problem.values}, [&]<class R>(R) {
    const Spans spans = Spans::of(problem.out, R::kCols, kAtOnce, 16);
    launch<gather<R>>(gpu, spans.launch_shape(), problem, spans);
  });
}

void run_on_gpu(const Combine& problem, Gpu& gpu) {
  with_run({problem.out, problem.rows}, [&]<class R>(R) {
    const Spans spans = Spans::of(problem.out, R::kCols, 1);
    launch<combine<R>>(gpu, spans.launch_shape(), problem, spans);
  });
}

void run_on_gpu(const SlotDots& problem, Gpu& gpu) {
  constexpr int kLanes = 16;
  with_run({problem.grad, problem.table.data ? problem.table : problem.grad}, [&]<class R>(R) {
    const Spans spans(problem.positions.size(), 1, kLanes);
    launch<slot_dots<R, kLanes>>(gpu, spans.launch_shape(), problem, spans);
  });
}

}  // namespace tilewright::moe
