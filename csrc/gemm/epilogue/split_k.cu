// The split-K reduction: adds up the blocks' partial results, in an order that the sizes alone decide.
#include "gemm/tile_sources.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 256;

// out = first + rest[0] + ... + rest[layers - 1], for share `share` of `shares` of the elements. Where a share is
// too short to occupy the block, the spare threads take every so-many'th part.
template <class T>
TW_DEVICE void add_share(const TensorView& out, const TensorView& first, const TensorView& rest, int share,
                         int shares) {
  using Sum = AccumulatorOf<T>;
  using Unit = Vector<Sum>;
  constexpr int kPerUnit = 16 / sizeof(Sum);
  __shared__ Unit totals[kThreads];
  const auto add = [](Unit& total, const Unit part) {
#pragma unroll
    for (int index = 0; index < kPerUnit; ++index) total.values[index] += part.values[index];
  };

  const int elements = static_cast<int>(out.rows * out.cols), units = ceil_div(elements, kPerUnit);
  const int count = static_cast<int>(rest.layers), length = ceil_div(units, shares),
            end = min(units, (share + 1) * length);
  const int lanes = min(length, kThreads), slices = kThreads / lanes, slice = threadIdx.x / lanes;
  for (int begin = share * length; begin < end; begin += lanes) {
    const int unit = begin + threadIdx.x % lanes;
    Unit total = {};
    const auto add_parts = [&](auto load) {
      if (slice == 0) total = load(reinterpret_cast<const Unit*>(first.data)[unit]);
#pragma unroll 4
      for (int part = slice; part < count; part += slices)
        add(total, load(reinterpret_cast<const Unit*>(rest[part].data)[unit]));
    };
    if (unit < end && slice < slices) {
      if (const int present = elements - unit * kPerUnit; present >= kPerUnit) {
        add_parts([](const Unit& whole) { return whole; });
      } else {  // nothing wrote the padding
        add_parts([&](const Unit& padded) {
          Unit values = {};
#pragma unroll
          for (int index = 0; index < kPerUnit; ++index) {
            if (index < present) values.values[index] = padded.values[index];
          }
          return values;
        });
      }
    }
    if (slices > 1) totals[threadIdx.x] = total;
    __syncthreads();
    if (unit >= end || slice > 0) continue;
    for (int other = 1; other < min(slices, count); ++other) add(total, totals[threadIdx.x + other * lanes]);
#pragma unroll
    for (int index = 0; index < kPerUnit; ++index) {
      if (unit * kPerUnit + index < elements)
        reinterpret_cast<T*>(out.data)[unit * kPerUnit + index] = static_cast<T>(total.values[index]);
    }
  }
}

// A group is added up by the ranges that it runs on into, so a group with more parts gets more blocks.
template <class T>
__global__ void __launch_bounds__(kThreads) add_segment_partials(const __grid_constant__ SplitKTarget target) {
  pdl_wait();
  const RowRanges::CutGroup cut = target.cut_groups[blockIdx.x];
  if (cut.group < 0) return;
  const TensorView& slots = target.partials;
  const int64_t head_stride = (RowRanges::head_slot(1) - RowRanges::head_slot(0)) * slots.layer_stride;
  const int heads = cut.last_range - cut.first_range;
  add_share<T>(target.out[cut.group], slots[RowRanges::tail_slot(cut.first_range)],
               slots[RowRanges::head_slot(cut.first_range + 1)].stacked(heads, head_stride),
               (cut.last_range - blockIdx.x) * gridDim.y + blockIdx.y, heads * gridDim.y);
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_grouped_partials(const __grid_constant__ GroupedTable table) {
  const GroupedEntry& entry = table.entries[blockIdx.x];
  if (entry.parts == 1) return;
  const TensorView parts = partials_of(table, entry);
  add_share<T>(entry.gemm.out, parts[0], parts[1].stacked(entry.parts - 1, parts.layer_stride), blockIdx.y, gridDim.y);
}

// About two loads of each kind a thread, within a grid that is quick to launch.
LaunchShape shape_for(int64_t columns, int64_t elements_per_column) {
  return {dim3(columns, smaller(ceil_div(elements_per_column, 8 * kThreads), ceil_div(int64_t{2048}, columns))),
          kThreads};
}

}  // namespace

void add_partials(const SplitKTarget& target, Gpu& gpu) {
  LaunchShape shape = shape_for(target.partition.ranges, target.partials.layer_stride / target.partials.bytes());
  shape.pdl = true;
  with_real_dtype(target.out.dtype,
                  [&]<DType kDType>() { launch<add_segment_partials<TypeOf<kDType>>>(gpu, shape, target); });
}

void add_partials(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu) {
  const TensorView& out = grouped.entries[0].gemm.out;
  const int64_t elements = grouped.workspace_bytes / element_bytes(accumulator_dtype(out.dtype));
  with_real_dtype(out.dtype, [&]<DType kDType>() {
    launch<add_grouped_partials<TypeOf<kDType>>>(gpu, shape_for(table.count, elements), table);
  });
}

}  // namespace tilewright::gemm
