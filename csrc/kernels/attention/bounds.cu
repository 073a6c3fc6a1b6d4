// Checks cu_seqlens or the key ranges, and writes the rows that no work item will: zeros outside the sequences, or NaN
// everywhere if a bound is bad. Each block checks every bound for itself, and then takes a share of the rows.
#include "kernels/attention/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kThreads = 256;

// The results of one pass that have a row for each query, or for each key.
struct Results {
  bool of_keys;
  Heads tensors[2];
  float* lse;
};

__global__ void __launch_bounds__(kThreads) check_and_fill(Layout layout, Results results, uint32_t* verdict) {
  __shared__ bool valid;
  if (threadIdx.x == 0) valid = true;
  __syncthreads();
  for (int index = threadIdx.x; index < layout.sequences; index += kThreads) {
    if (!layout.valid(index)) valid = false;
  }
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == 0) *verdict = valid;

  const int rows = results.of_keys ? layout.key_rows : layout.query_rows;
  const int64_t row_bytes = int64_t{results.of_keys ? layout.key_heads : layout.query_heads} * layout.dim * 2;
  const uint32_t pair = valid ? 0 : 0x7fff7fff, words[4] = {pair, pair, pair, pair};
  const int64_t all_rows = int64_t{layout.batch} * rows, share = ceil_div(all_rows, int64_t{gridDim.x});
  const int64_t first = blockIdx.x * share, last = smaller(first + share, all_rows);
  for (int entry = first / rows; int64_t{entry} * rows < last; ++entry) {
    const Span used = valid ? layout.used_rows(entry, results.of_keys) : Span{0, 0};
    const int end = at_most(last - int64_t{entry} * rows, rows);
    for (int row = larger<int64_t>(first - int64_t{entry} * rows, 0); row < end; ++row) {
      if (used.contains(row)) {
        row = used.end - 1;
        continue;
      }
      for (int64_t byte = 16 * threadIdx.x; byte < row_bytes; byte += 16 * kThreads) {
        store_words<16>(results.tensors[0].at(entry, row, 0) + byte, words);
        if (results.of_keys) store_words<16>(results.tensors[1].at(entry, row, 0) + byte, words);
      }
      for (int head = threadIdx.x; results.lse && head < layout.query_heads; head += kThreads) {
        results.lse[layout.statistic_index(entry, row, head)] = valid ? -INFINITY : NAN;
      }
    }
  }
}

const uint32_t* check_bounds(const Layout& layout, const Results& results, Gpu& gpu) {
  if (!layout.has_bounds()) return nullptr;
  auto* const verdict = static_cast<uint32_t*>(gpu.scratch(sizeof(uint32_t)));
  const int64_t rows = int64_t{layout.batch} * (results.of_keys ? layout.key_rows : layout.query_rows);
  launch<check_and_fill>(gpu, {dim3(at_most(rows, 4 * gpu.info.sm_count)), kThreads}, layout, results, verdict);
  return verdict;
}

}  // namespace

const uint32_t* check_bounds(const Forward& problem, Gpu& gpu) {
  return check_bounds(problem.layout, {false, {problem.out, {}}, static_cast<float*>(problem.lse)}, gpu);
}

const uint32_t* check_bounds(const Backward& problem, Gpu& gpu) {
  return check_bounds(problem.layout, {true, {problem.grad_k, problem.grad_v}, nullptr}, gpu);
}

}  // namespace tilewright::attention
