// Sums of gathered rows, in a fixed order. One node of a real graph can have a large share of the edges, so the entries
// are cut into chunks: a first kernel sums each chunk that lies within one segment, and a second sums each segment from
// its loose ends and those chunks.
#include "kernels/common/spans.cuh"
#include "kernels/graph/graph.h"

namespace tilewright::graph {
namespace {

constexpr int kChunk = 64;
// Loads that a thread has in flight together.
constexpr int kAtOnce = 4;

template <class R>
struct Summing : GatherSum {
  using Real = typename R::Real;
  using Values = typename R::Values;

  Values* chunk_sums;  // [chunks, runs_per_row]
  int64_t runs_per_row;

  TW_DEVICE static void poison(Values& sums) {
#pragma unroll
    for (Real& sum : sums.values) sum = NAN;
  }

  TW_DEVICE void add_entries(Values& sums, int begin, int end, int64_t run) const {
    for (int first = begin; first < end; first += kAtOnce) {
      int rows[kAtOnce];
      R runs[kAtOnce] = {};
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step)
        rows[step] = first + step < end ? index.below(values.rows, first + step, 0) : -1;
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (rows[step] >= 0) runs[step] = R::at(values, rows[step], run * R::kCols);
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (first + step >= end) break;
        const Real weight = rows[step] >= 0 ? weight_at<Real>(weights, 0, first + step) : NAN;
        const Values terms = runs[step].widened();
#pragma unroll
        for (int at = 0; at < R::kCols; ++at) sums[at] = std::fma(weight, terms[at], sums[at]);
      }
    }
  }

  TW_DEVICE void add_chunks(Values& sums, int begin, int end, int64_t run) const {
#pragma unroll kAtOnce
    for (int chunk = begin; chunk < end; ++chunk) {
      const Values terms = chunk_sums[chunk * runs_per_row + run];
#pragma unroll
      for (int at = 0; at < R::kCols; ++at) sums[at] += terms[at];
    }
  }

  TW_DEVICE bool is_within_a_segment(int first_entry) const {
    int low = 0, high = ptr.groups();  // around the last segment that starts no later
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      (ptr[middle] <= first_entry ? low : high) = middle;
    }
    return ptr[low] <= first_entry && first_entry + kChunk <= ptr[high];
  }
};

template <class R>
__global__ void __launch_bounds__(kPassThreads) sum_chunks(Summing<R> call, Spans spans) {
  const auto [chunk, span, lane] = spans.begin();
  const int64_t run = span * spans.lanes + lane;
  if (chunk >= spans.rows || run >= call.runs_per_row) return;
  const int first = chunk * kChunk;
  typename R::Values sums{};
  if (call.is_within_a_segment(first)) {
    call.add_entries(sums, first, first + kChunk, run);
  } else {
    call.poison(sums);  // only a `ptr` that falls somewhere can lead a segment here
  }
  call.chunk_sums[chunk * call.runs_per_row + run] = sums;
}

template <class R>
__global__ void __launch_bounds__(kPassThreads) sum_segments(Summing<R> call, Spans spans) {
  const auto [segment, span, lane] = spans.begin();
  const int64_t run = span * spans.lanes + lane;
  if (segment >= spans.rows || run >= call.runs_per_row) return;
  const int64_t begin = call.ptr[segment], end = call.ptr[segment + 1];
  typename R::Values sums{};
  if (begin < 0 || end < begin || end > call.index.rows) {
    call.poison(sums);
  } else {
    const int first_chunk = ceil_div(begin, kChunk), end_chunk = end / kChunk;
    call.add_entries(sums, begin, at_most(end, first_chunk * kChunk), run);
    call.add_chunks(sums, first_chunk, end_chunk, run);
    call.add_entries(sums, larger(first_chunk, end_chunk) * kChunk, end, run);
  }
  R::at(call.out, segment, run * R::kCols) = R::nearest(sums);
}

}  // namespace

void run_on_gpu(const GatherSum& problem, Gpu& gpu) {
  with_run({problem.out, problem.values}, [&]<class R>(R) {
    using Values = typename R::Values;
    Summing<R> call{problem, nullptr, problem.out.cols / R::kCols};
    const Spans segments = Spans::of(problem.out, R::kCols, 1);
    if (const int64_t chunks = problem.index.rows / kChunk; chunks > 0) {
      call.chunk_sums = static_cast<Values*>(gpu.scratch(chunks * call.runs_per_row * sizeof(Values)));
      const Spans spans(chunks, segments.per_row, segments.lanes);
      launch<sum_chunks<R>>(gpu, spans.launch_shape(), call, spans);
    }
    launch<sum_segments<R>>(gpu, segments.launch_shape(), call, segments);
  });
}

}  // namespace tilewright::graph
