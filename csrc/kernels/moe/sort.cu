// The stable counting sort. Each block takes a span of the slots. From every block's counts it finds its own first row
// for each expert, and then places its slots, a round of one per thread at a time.
#include "arch/conversions.cuh"
#include "arch/pdl.cuh"
#include "kernels/common/launchers.cuh"
#include "kernels/moe/config.h"

namespace tilewright::moe {
namespace {

struct Sorting : Sort {
  int span;
  int* counts;  // [blocks, buckets], or null if each block counts for itself

  // The slots without an expert have the last.
  TW_HOST_DEVICE int buckets() const { return expert_count + 1; }

  TW_DEVICE int expert_of(int slot) const {
    return experts.below(expert_count, slot / experts.cols, slot % experts.cols);
  }

  TW_DEVICE int bucket_of(int expert) const { return expert < 0 ? expert_count : expert; }

  TW_DEVICE int first_slot(int block) const { return at_most(int64_t{block} * span, experts.size()); }

  TW_DEVICE void clear(int* counters) const {
    for (int bucket = threadIdx.x; bucket <= buckets(); bucket += kSortThreads) counters[bucket] = 0;
    __syncthreads();
  }

  // Counts each slot in the first bucket whose rows, as far as they are this block's, it comes before: its own if it
  // is an earlier block's, else the next.
  TW_DEVICE void count_slots_before(int* counters) const {
    if (counts) {
      constexpr int kAtOnce = 24;
      const int end = gridDim.x * buckets(), own = blockIdx.x * buckets(), stride = kSortThreads % buckets();
      for (int first = threadIdx.x, bucket = first % buckets(); first < end; first += kAtOnce * kSortThreads) {
        int loaded[kAtOnce];
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) loaded[step] = counts[smaller(first + step * kSortThreads, end - 1)];
#pragma unroll
        for (int step = 0; step < kAtOnce; ++step) {
          const int index = first + step * kSortThreads;
          atomicAdd(counters + bucket + (index >= own), index < end ? loaded[step] : 0);
          bucket += bucket + stride < buckets() ? stride : stride - buckets();
        }
      }
    } else {
#pragma unroll 4
      for (int slot = threadIdx.x; slot < experts.size(); slot += kSortThreads)
        atomicAdd(counters + bucket_of(expert_of(slot)) + (slot >= first_slot(blockIdx.x)), 1);
    }
    __syncthreads();
  }
};

// The sum of term(value) over the values of the threads before this one. The block synchronises between calls.
template <class Term>
TW_DEVICE int over_earlier_threads(int value, Term&& term) {
  __shared__ Vector<int> values[kSortThreads / 4];
  values[threadIdx.x / 4].values[threadIdx.x % 4] = value;
  __syncthreads();
  int sum = 0;
#pragma unroll 4
  for (int index = 0; index < static_cast<int>(threadIdx.x / 4); ++index) {
    const Vector<int> four = values[index];
#pragma unroll
    for (const int other : four.values) sum += term(other);
  }
  for (int index = 0; index < static_cast<int>(threadIdx.x % 4); ++index)
    sum += term(values[threadIdx.x / 4].values[index]);
  return sum;
}

__global__ void __launch_bounds__(kSortThreads) count_experts(Sorting call) {
  __shared__ int counters[kMaxExperts + 2];
  call.clear(counters);
  pdl_wait();
  pdl_launch_dependents();
  const int end = call.first_slot(blockIdx.x + 1);
#pragma unroll 2
  for (int slot = call.first_slot(blockIdx.x) + threadIdx.x; slot < end; slot += kSortThreads)
    atomicAdd(counters + call.bucket_of(call.expert_of(slot)), 1);
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < call.buckets(); bucket += kSortThreads)
    call.counts[blockIdx.x * call.buckets() + bucket] = counters[bucket];
}

TW_DEVICE void turn_counts_into_first_rows(const Sorting& call, int* counters) {
  const int share = ceil_div(call.buckets(), kSortThreads);
  const int begin = threadIdx.x * share, end = smaller(begin + share, call.buckets());
  int total = 0;
  for (int bucket = begin; bucket < end; ++bucket) total += counters[bucket];
  int row = over_earlier_threads(total, [](int count) { return count; });
  for (int bucket = begin; bucket < end; ++bucket) {
    counters[bucket] = row += counters[bucket];
    if (blockIdx.x == 0) call.ptr[bucket] = row;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kSortThreads) place_slots(Sorting call) {
  __shared__ int next_rows[kMaxExperts + 2];
  call.clear(next_rows);
  pdl_wait();
  pdl_launch_dependents();
  call.count_slots_before(next_rows);
  turn_counts_into_first_rows(call, next_rows);

  const int end = call.first_slot(blockIdx.x + 1);
  for (int first = call.first_slot(blockIdx.x); first < end; first += kSortThreads) {
    const int slot = first + threadIdx.x, token = slot / call.experts.cols;
    const int expert = slot < end ? call.expert_of(slot) : 0, bucket = call.bucket_of(expert);
    const double weight = slot < end ? weight_at<double>(call.weights, token, slot % call.experts.cols) : 0;
    const int rank = over_earlier_threads(bucket, [bucket](int other) { return other == bucket; });
    const int row = next_rows[bucket] + rank;
    __syncthreads();
    if (slot >= end) break;
    atomicAdd(next_rows + bucket, 1);
    const bool routed = expert >= 0;
    call.positions[slot] = routed ? row : expert;
    call.sources.tokens[row] = routed ? token : Sources::kNone;
    set_weight(call.sources.weights, row, 0, routed ? weight : 0);
  }
}

__global__ void __launch_bounds__(kSortThreads) forget_sources(FindSources call) {
  const int64_t row = int64_t{blockIdx.x} * kSortThreads + threadIdx.x;
  pdl_wait();
  pdl_launch_dependents();
  if (row < call.rows) call.sources.tokens[row] = Sources::kNone;
}

__global__ void __launch_bounds__(kSortThreads) mark_sources(FindSources call) {
  const int slot = blockIdx.x * kSortThreads + threadIdx.x;
  const int token = slot / call.positions.cols, choice = slot % call.positions.cols;
  pdl_wait();
  pdl_launch_dependents();
  const int row = slot < call.positions.size() ? call.positions.below(call.rows, token, choice) : -1;
  if (row < 0) return;
  if (atomicCAS(call.sources.tokens + row, Sources::kNone, token) == Sources::kNone) {
    set_weight(call.sources.weights, row, 0, weight_at<double>(call.weights, token, choice));
  } else {
    atomicExch(call.sources.tokens + row, Sources::kSeveral);
  }
}

}  // namespace

void run_on_gpu(const Sort& problem, Gpu& gpu) {
  const SortPlan plan = sort_plan(problem.experts.size(), problem.expert_count);
  Sorting call{problem, plan.span, nullptr};
  if (plan.workspace_bytes > 0) {
    call.counts = static_cast<int*>(gpu.scratch(plan.workspace_bytes));
    launch<count_experts>(gpu, pdl_launch(plan.blocks, kSortThreads), call);
  }
  launch<place_slots>(gpu, pdl_launch(plan.blocks, kSortThreads), call);
}

void run_on_gpu(const FindSources& problem, Gpu& gpu) {
  launch<forget_sources>(gpu, pdl_launch(ceil_div(problem.rows, kSortThreads), kSortThreads), problem);
  if (const int slots = problem.positions.size(); slots > 0)
    launch<mark_sources>(gpu, pdl_launch(ceil_div(slots, kSortThreads), kSortThreads), problem);
}

}  // namespace tilewright::moe
