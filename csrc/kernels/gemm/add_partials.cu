// Adds up the parts of sums that were split between blocks, always in the same order.
#include "kernels/gemm/tile_sources.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 4096;

// out = first + rest[0] + ... + rest[count - 1], shared between the blocks of one grid column.
template <class T>
TW_DEVICE void add_in_order(const Matrix& out, const Matrix& first, const MatrixStack& rest, int64_t count) {
  using Sum = Accumulator<T>;
  for (int64_t index = blockIdx.y * kThreads + threadIdx.x; index < out.rows * out.cols;
       index += gridDim.y * kThreads) {
    const Sum* parts = reinterpret_cast<const Sum*>(rest.first.data) + index;
    Sum total = reinterpret_cast<const Sum*>(first.data)[index];
#pragma unroll 16
    for (int64_t part = 0; part < count; ++part) total += parts[part * rest.stride];
    reinterpret_cast<T*>(out.data)[index] = static_cast<T>(total);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_segment_partials(const __grid_constant__ SumTarget target) {
  const int range = blockIdx.x;
  const RowRanges::CutGroup cut = target.cut_groups[range];
  if (cut.group < 0) return;
  const MatrixStack& slots = target.partials;
  const int64_t head_stride = (RowRanges::head_slot(1) - RowRanges::head_slot(0)) * slots.stride;
  add_in_order<T>(target.out[cut.group], slots[RowRanges::tail_slot(range)],
                  {slots[RowRanges::head_slot(range + 1)], head_stride}, cut.last_range - range);
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_grouped_partials(const __grid_constant__ GroupedTable table) {
  const GroupedEntry& entry = table.entries[blockIdx.x];
  if (entry.parts == 1) return;
  const MatrixStack parts = partials_of(table, entry);
  add_in_order<T>(entry.product.out, parts[0], {parts[1], parts.stride}, entry.parts - 1);
}

LaunchShape shape_for(int64_t sums, int64_t elements) {
  return {dim3(sums, std::min(ceil_div(elements, kThreads), ceil_div(int64_t{kMaxBlocks}, sums))), kThreads};
}

}  // namespace

void add_partials(const SumTarget& target, Gpu& gpu) {
  with_element_type(target.out.first.dtype, [&]<class T>(T) {
    launch<add_segment_partials<T>>(gpu, shape_for(target.partition.ranges, target.partials.stride), target);
  });
}

void add_partials(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  int64_t elements = 0;
  for (const GroupedEntry& entry : grouped.entries) {
    if (entry.parts > 1) elements = std::max(elements, entry.product.out.rows * entry.product.out.cols);
  }
  with_element_type(grouped.entries[0].product.out.dtype, [&]<class T>(T) {
    launch<add_grouped_partials<T>>(gpu, shape_for(table.count, elements), table);
  });
}

}  // namespace tilewright::gemm
