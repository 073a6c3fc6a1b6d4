// Merges the splits of decoding, in an order that their number alone decides. A few lanes share eight features of a
// row.
#include "core/activation.h"
#include "kernels/attention/launchers.cuh"
#include "kernels/common/launchers.cuh"
#include "tile/mma.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kThreads = 128, kRun = 8;
constexpr int kSplitsAtOnce = 4;  // per lane, so that their loads are in flight together

struct Merge {
  Layout layout;
  Partials partials;
  Heads out;
  float* lse;
  const uint32_t* bounds_valid;
  int lanes;  // a power of two
  bool in_step;
};

// A weighted sum of outputs, with weights relative to the largest lse among them.
struct Merged {
  float peak = -INFINITY;
  float total = 0;
  Vector<float, 8> sums{};

  // An lse of NaN passes fmaxf by, and spoils the weight.
  TW_DEVICE void add(const Merged& other) {
    const float new_peak = fmaxf(peak, other.peak), offset = new_peak == -INFINITY ? 0 : new_peak;
    const float own = math::exp2((peak - offset) * math::kLog2E),
                its = math::exp2((other.peak - offset) * math::kLog2E);
    peak = new_peak;
    total = math::multiply_add(other.total, its, math::multiply(total, own));
#pragma unroll
    for (int index = 0; index < kRun; ++index)
      sums[index] = math::multiply_add(other.sums[index], its, math::multiply(sums[index], own));
  }

  TW_DEVICE Merged of_other_lane(int distance) const {
    Merged other{from_other_lane(peak, distance), from_other_lane(total, distance)};
#pragma unroll
    for (int index = 0; index < kRun; ++index) other.sums[index] = from_other_lane(sums[index], distance);
    return other;
  }
};

template <DType kDType>
__global__ void __launch_bounds__(kThreads) merge(Merge call) {
  using Run = RegTile<DType::kFloat32, 1, 8>;
  const Layout& layout = call.layout;
  const int lane = threadIdx.x % call.lanes, runs = layout.value_dim / kRun;
  const uint32_t slot = blockIdx.x * (kThreads / call.lanes) + threadIdx.x / call.lanes, statistic = slot / runs;
  const int run = slot % runs, row = statistic % layout.query_rows;
  const int head = statistic / layout.query_rows % layout.query_heads;
  const int entry = statistic / layout.query_rows / layout.query_heads;
  if (call.in_step) pdl_launch_dependents();
  // check_bounds writes the other rows. The queries' bounds were final before the kernel in front let this one start.
  const bool wanted = entry < layout.batch && layout.used_rows(entry, false).contains(row);
  pdl_wait();
  pdl_launch_dependents();
  const uint32_t valid = call.bounds_valid ? *call.bounds_valid : 1;  // no other load waits for it
  const int splits = wanted ? call.partials.splits : 0;

  Merged merged;
  for (int first = lane; first < splits; first += kSplitsAtOnce * call.lanes) {
    Merged parts[kSplitsAtOnce];
#pragma unroll
    for (int index = 0; index < kSplitsAtOnce; ++index) {
      const int split = first + index * call.lanes;
      const int64_t part = int64_t{statistic} * splits + split;
      auto* const features = reinterpret_cast<char*>(call.partials.out + part * layout.value_dim + run * kRun);
      parts[index] = {split < splits ? call.partials.lse[part] : -INFINITY, 1,
                      Run::load_run<true>(features, 4, splits - split).widened()};
    }
#pragma unroll
    for (const Merged& part : parts) merged.add(part);
  }
  for (int distance = 1; distance < call.lanes; distance *= 2) merged.add(merged.of_other_lane(distance));
  if (!wanted || !valid || lane > 0) return;

  const float factor = merged.total == 0 ? 0 : math::reciprocal(merged.total);
  scale_all(merged.sums.values, factor);
  RegTile<kDType, 1, 8>::nearest(merged.sums)
      .template store_run<true>(call.out.at(entry, row, head) + run * kRun * 2, 1);
  if (call.lse && run == 0)
    call.lse[statistic] = math::multiply_add(__log2f(merged.total), 1 / math::kLog2E, merged.peak);
}

}  // namespace

void merge_splits(const Forward& problem, const Partials& partials, const uint32_t* bounds_valid, Gpu& gpu) {
  const Layout& layout = problem.layout;
  const int lanes = smaller<int>(std::bit_ceil<unsigned>(ceil_div(partials.splits, kSplitsAtOnce)), 32);
  const int64_t slots = layout.statistics() * (layout.value_dim / kRun);
  check_tile_count(slots);
  const Merge call{layout,       partials, problem.out,    static_cast<float*>(problem.lse),
                   bounds_valid, lanes,    problem.in_step};
  with_half_dtype(layout.dtype, [&]<DType kDType>() {
    LaunchShape shape = pdl_launch(ceil_div(slots * lanes, kThreads), kThreads);
    shape.beside_large_blocks = true;
    launch<merge<kDType>>(gpu, shape, call);
  });
}

}  // namespace tilewright::attention
