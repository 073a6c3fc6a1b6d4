// Sums of gathered rows, in a fixed order. One node of a real graph can have a large share of the edges, so the entries
// are cut into chunks: a first kernel sums each chunk that lies within one segment, and a second sums each segment from
// its loose ends and those chunks.
#include "kernels/common/spans.cuh"
#include "kernels/graph/graph.h"
#include "tile/unaligned_runs.cuh"

namespace tilewright::graph {
namespace {

constexpr int kChunk = 64;
// Loads that a thread has in flight together.
constexpr int kAtOnce = 4;
// Both kernels wait for memory most of the time, so their speed follows the warps that an SM holds.
[[maybe_unused]] constexpr int kResidentBlocks = 4;

// Unless kAligned, runs start anywhere, and the last of a row may be short.
template <class R, bool kAligned>
struct Summing : GatherSum {
  using Real = typename R::Real;
  using Values = typename R::Values;

  Values* chunk_sums;  // [chunks, runs_per_row]
  int64_t runs_per_row;

  TW_DEVICE static void poison(Values& sums) {
#pragma unroll
    for (Real& sum : sums.values) sum = NAN;
  }

  TW_DEVICE int count_of(int64_t run) const { return at_most(values.cols - run * R::kCols, R::kCols); }

  // Zeros for a row below 0. Every load is on its way before the first is shifted into place.
  TW_DEVICE void load(R (&runs)[kAtOnce], const int (&rows)[kAtOnce], int64_t run) const {
    const auto address_of = [&](int step) { return values.byte_in_row(rows[step], run * sizeof(R)); };
    if constexpr (kAligned) {
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (rows[step] >= 0) runs[step] = *reinterpret_cast<R*>(address_of(step));
      }
    } else {
      uint32_t next[kAtOnce][4] = {}, shifts = 0;
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const int shift = reinterpret_cast<uintptr_t>(address_of(step)) % 16;
        const int bytes =
            rows[step] >= 0 && has_room_behind(values, rows[step]) ? shift + count_of(run) * R::kBytes : 0;
        if (bytes > 0) load_words<16>(runs[step].words[0], address_of(step) - shift);
        if (bytes > 16) load_words<16>(next[step], address_of(step) - shift + 16);
        shifts |= shift << 4 * step;
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step)
        shift_words(runs[step].words[0], runs[step].words[0], next[step], shifts >> 4 * step & 15);
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        if (rows[step] >= 0 && !has_room_behind(values, rows[step]))
          runs[step] = R::template load_run<false>(address_of(step), R::kBytes, count_of(run));
      }
    }
  }

  TW_DEVICE void add_entries(Values& sums, int begin, int end, int64_t run) const {
    for (int first = begin; first < end; first += kAtOnce) {
      int rows[kAtOnce];
      R runs[kAtOnce] = {};
      // Past the end it reads the last entry again, since behind a branch each load would wait for the one before.
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const int row = index.below(values.rows, smaller(first + step, end - 1), 0);
        rows[step] = first + step < end ? row : -1;
      }
      load(runs, rows, run);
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

template <class R, bool kAligned>
__global__ void TW_LAUNCH_BOUNDS(kPassThreads, kResidentBlocks) sum_chunks(Summing<R, kAligned> call, Spans spans) {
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

template <class R, bool kAligned>
__global__ void TW_LAUNCH_BOUNDS(kPassThreads, kResidentBlocks) sum_segments(Summing<R, kAligned> call, Spans spans) {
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
  if constexpr (kAligned) {
    R::at(call.out, segment, run * R::kCols) = R::nearest(sums);
  } else {
    R::nearest(sums).template store_run<false>(call.out.byte_in_row(segment, run * sizeof(R)), call.count_of(run));
  }
}

template <class R, bool kAligned>
void launch_sums(const GatherSum& problem, Gpu& gpu) {
  using Values = typename R::Values;
  Summing<R, kAligned> call{problem, nullptr, ceil_div(problem.out.cols, R::kCols)};
  const Spans segments = Spans::of(problem.out, R::kCols, 1);
  if (const int64_t chunks = problem.index.rows / kChunk; chunks > 0) {
    call.chunk_sums = static_cast<Values*>(gpu.scratch(chunks * call.runs_per_row * sizeof(Values)));
    const Spans spans(chunks, segments.per_row, segments.lanes);
    launch<sum_chunks<R, kAligned>>(gpu, spans.launch_shape(), call, spans);
  }
  launch<sum_segments<R, kAligned>>(gpu, segments.launch_shape(), call, segments);
}

}  // namespace

void run_on_gpu(const GatherSum& problem, Gpu& gpu) {
  with_run({problem.out, problem.values}, [&]<DType kDType, int kCols>(RegTile<kDType, 1, kCols>) {
    // A double by itself is half of a run.
    constexpr bool kAligned = kCols > 1 || kDType == DType::kFloat64;
    launch_sums<RegTile<kDType, 1, kAligned ? kCols : 16 / element_bytes(kDType)>, kAligned>(problem, gpu);
  });
}

}  // namespace tilewright::graph
