// Checks the bounds, and writes the rows that no work item will: zeros outside the sequences, or NaN everywhere if a
// bound is bad. Each block checks every sequence's bounds for itself, and then takes a share of the rows. Ranges and
// most page tables are too long for that, and a kernel in front shares them out.
#include "kernels/attention/launchers.cuh"
#include "kernels/common/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kThreads = 256, kMostVerdicts = 4 * kThreads, kFewPages = 4 * kThreads;

// The results of one pass that have a row for each query, or for each key.
struct Results {
  bool of_keys;
  Heads like_values, like_keys;  // in their features; either may have no data
  float* lse;
};

// Of every `step`th entry.
TW_DEVICE bool pages_valid(const Layout& layout, int first, int step) {
  const int width = layout.pages.width;
  bool valid = true;
  for (int64_t index = first; index < int64_t{layout.sequences} * width; index += step)
    valid &= layout.pages.valid(index / width, index % width, layout.key_ends[index / width]);
  return valid;
}

// A table has `width` entries for each sequence. Each block gives a verdict on its share.
//
// Of the two kernels, the first lets others start only after its wait. A paged call can then begin without one.
__global__ void __launch_bounds__(kThreads)
    check_table(Layout layout, RangeTables tables, int width, uint32_t* verdicts) {
  pdl_wait();
  pdl_launch_dependents();
  const int first = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  bool valid = !layout.paged() || pages_valid(layout, first, step);
  for (int64_t index = first; layout.ranged() && index < int64_t{layout.sequences} * width; index += step)
    valid &= tables.write(layout, index / width, index % width);
  valid = __syncthreads_and(valid);
  if (threadIdx.x == 0) verdicts[blockIdx.x] = valid;
}

// The verdict goes in front of those on the table.
__global__ void __launch_bounds__(kThreads)
    check_and_fill(Layout layout, Results results, uint32_t* verdict, int table_verdicts) {
  if (table_verdicts) pdl_launch_dependents();
  pdl_wait();
  pdl_launch_dependents();
  bool valid = layout.valid_from(threadIdx.x, kThreads);
  if (layout.paged() && !table_verdicts) valid &= pages_valid(layout, threadIdx.x, kThreads);
  for (int index = threadIdx.x; index < table_verdicts; index += kThreads) valid &= verdict[1 + index];
  valid = __syncthreads_and(valid);
  if (blockIdx.x == 0 && threadIdx.x == 0) *verdict = valid;

  const int rows = results.of_keys ? layout.key_rows : layout.query_rows;
  const int64_t heads = results.of_keys ? layout.key_heads : layout.query_heads;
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
      const auto fill = [&](const Heads& tensor, int dim) {
        for (int64_t byte = 16 * threadIdx.x; byte < heads * dim * 2; byte += 16 * kThreads)
          store_words<16>(tensor.at(entry, row, 0) + byte, words);
      };
      if (results.like_values.data) fill(results.like_values, layout.value_dim);
      if (results.like_keys.data) fill(results.like_keys, layout.dim);
      for (int head = threadIdx.x; results.lse && head < layout.query_heads; head += kThreads) {
        results.lse[layout.statistic_index(entry, row, head)] = valid ? -INFINITY : NAN;
      }
    }
  }
}

const uint32_t* check_bounds(Layout& layout, std::initializer_list<Results> all_results, Gpu& gpu) {
  const bool backward = all_results.begin()->of_keys;
  RangeTables tables;
  if (layout.ranged()) tables = {layout, backward, gpu.scratch(RangeTables::bytes(layout, backward))};
  if (!layout.has_bounds()) return nullptr;
  const int width = layout.ranged() ? RangeTables::rows(layout) : layout.pages.width;
  const int64_t entries = int64_t{layout.sequences} * width;
  const int table_verdicts =
      layout.paged() && entries <= kFewPages ? 0 : at_most(ceil_div(entries, kThreads), kMostVerdicts);
  auto* const verdict = static_cast<uint32_t*>(gpu.scratch((1 + table_verdicts) * sizeof(uint32_t)));
  LaunchShape shape = pdl_launch(table_verdicts, kThreads);
  shape.beside_large_blocks = true;
  if (table_verdicts) launch<check_table>(gpu, shape, layout, tables, width, verdict + 1);

  for (const Results& results : all_results) {
    const int64_t rows = int64_t{layout.batch} * (results.of_keys ? layout.key_rows : layout.query_rows);
    shape.blocks = dim3(at_most(rows, 4 * gpu.info.sm_count));
    launch<check_and_fill>(gpu, shape, layout, results, verdict, table_verdicts);
  }
  return verdict;
}

}  // namespace

const uint32_t* check_bounds(Forward& problem, Gpu& gpu) {
  return check_bounds(problem.layout, {{false, problem.out, {}, static_cast<float*>(problem.lse)}}, gpu);
}

const uint32_t* check_bounds(Backward& problem, const BackwardPlan& plan, Gpu& gpu) {
  const Results of_keys{true, problem.grad_v, problem.grad_k, nullptr}, of_queries{false, {}, problem.grad_q, nullptr};
  // Otherwise the conversion of dQ's accumulator writes every row.
  return plan.two_passes() ? check_bounds(problem.layout, {of_keys, of_queries}, gpu)
                           : check_bounds(problem.layout, {of_keys}, gpu);
}

}  // namespace tilewright::attention
