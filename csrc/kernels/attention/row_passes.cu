// The passes over the rows before and after the main backward kernel. Eight lanes share a row of one head.
#include "core/activation.h"
#include "kernels/attention/launchers.cuh"
#include "kernels/common/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::attention {
namespace {

constexpr int kThreads = 256, kRun = 8, kLanes = kSlabCols / kRun;
constexpr int kRunsAtOnce = 2;  // per lane, so that enough loads are in flight

// Of a tensor with the rows and heads of `accumulator`.
struct Row {
  bool present;
  int entry;
  int row;
  int head;

  // Threads past the end get the first row.
  TW_DEVICE Row(const GlobalAccumulator& accumulator, int64_t block) {
    const int64_t index = block * (kThreads / kLanes) + threadIdx.x / kLanes;
    present = index < accumulator.slab_rows;
    const uint64_t kept = present ? index : 0, token = kept / accumulator.heads;
    head = kept - token * accumulator.heads;
    entry = token / accumulator.rows;
    row = token - int64_t{entry} * accumulator.rows;
  }

  TW_DEVICE char* in(const Heads& tensor, int run) const { return tensor.at(entry, row, head) + run * kRun * 2; }
};

template <DType kDType>
__global__ void __launch_bounds__(kThreads) prepare(Backward problem, Workspace workspace) {
  using Run = RegTile<kDType, 1, 8>;
  const Row at(workspace.dq_accumulator, blockIdx.x);
  const int64_t statistic = problem.layout.statistic_index(at.entry, at.row, at.head);
  const int lane = threadIdx.x % kLanes, runs = problem.layout.value_dim / kRun;
  pdl_launch_dependents();
  const float lse = static_cast<const float*>(problem.lse)[statistic];
  const float grad_lse = problem.grad_lse ? static_cast<const float*>(problem.grad_lse)[statistic] : 0;
  float sum = 0;
  for (int first = lane; first < runs; first += kLanes * kRunsAtOnce) {
    Run outs[kRunsAtOnce], grads[kRunsAtOnce];
#pragma unroll
    for (int index = 0; index < kRunsAtOnce; ++index) {
      const int run = first + index * kLanes;
      outs[index] = Run::template load_run<true>(at.in(problem.out, run), 2, runs - run);
      grads[index] = Run::template load_run<true>(at.in(problem.grad_out, run), 2, runs - run);
    }
#pragma unroll
    for (int index = 0; index < kRunsAtOnce; ++index) {
      const Vector<float, 8> out = outs[index].widened(), grad = grads[index].widened();
#pragma unroll
      for (int feature = 0; feature < kRun; ++feature) sum = math::multiply_add(out[feature], grad[feature], sum);
    }
  }
  sum = sum_over_lanes<kLanes>(sum);
  if (!at.present || lane > 0) return;
  // The gradient of an lse of -inf is often NaN.
  workspace.log2_totals[statistic] = lse == -INFINITY ? INFINITY : lse * math::kLog2E;
  workspace.deltas[statistic] = lse == -INFINITY ? 0 : sum - grad_lse;
}

struct Conversion {
  GlobalAccumulator accumulator;
  float scale;
  int dim;
  Heads gradient;
  const float* lse;  // for dQ
};

// A run of features that a warp's lanes have added in pieces.
TW_DEVICE Vector<float, 8> gather_run(const float* row, int run) {
  using Lanes = FragmentLayout;
  constexpr int kPiece = smaller(kAddedAtOnce, Lanes::kRun);
  Vector<float, 8> values;
#pragma unroll
  for (int feature = 0; feature < kRun; feature += kPiece) {
    const int col = run * kRun + feature, own_col = col / Lanes::kPeriod * Lanes::kRun + col % Lanes::kRun;
    const auto piece = *reinterpret_cast<const Vector<float, kPiece>*>(
        row + LaneOrder::offset(col % Lanes::kPeriod / Lanes::kRun, own_col));
#pragma unroll
    for (int index = 0; index < kPiece; ++index) values[feature + index] = piece.values[index];
  }
  return values;
}

// No item has written the accumulator of a query without keys, of a key outside the sequences, or of any row under bad
// bounds.
template <DType kDType, bool kRowOrder>
__global__ void __launch_bounds__(kThreads) convert(Layout layout, Conversion job, const uint32_t* bounds_valid) {
  const Row at(job.accumulator, gridDim.x - 1 - blockIdx.x);  // the last rows are still in L2
  const int lane = threadIdx.x % kLanes, runs = job.dim / kRun;
  pdl_wait();
  if (!at.present) return;
  const bool valid = !bounds_valid || *bounds_valid;
  const bool written = valid && (job.lse ? job.lse[layout.statistic_index(at.entry, at.row, at.head)] != -INFINITY
                                         : layout.used_rows(at.entry, true).contains(at.row));
  for (int first = lane; first < runs; first += kLanes * kRunsAtOnce) {
    Vector<float, 8> accumulator[kRunsAtOnce] = {};
#pragma unroll
    for (int index = 0; index < kRunsAtOnce; ++index) {
      const int run = first + index * kLanes;
      const int64_t row_index = job.accumulator.row_index(at.entry, at.row, at.head);
      if constexpr (kRowOrder) {
        float* const address =
            RowOrder::row(job.accumulator, run / kLanes, row_index) + RowOrder::stored_run(at.row, lane) * kRun;
        accumulator[index] = RegTile<DType::kFloat32, 1, 8>::load_run<true>(reinterpret_cast<char*>(address), 4,
                                                                            written ? runs - run : 0)
                                 .widened();
      } else if (written && run < runs) {
        accumulator[index] = gather_run(LaneOrder::row(job.accumulator, run / kLanes, row_index), lane);
      }
    }
#pragma unroll
    for (int index = 0; index < kRunsAtOnce; ++index) {
      const int run = first + index * kLanes;
      Vector<float, 8> values = accumulator[index];
#pragma unroll
      for (int feature = 0; feature < kRun; ++feature) values[feature] *= valid ? job.scale : NAN;
      RegTile<kDType, 1, 8>::nearest(values).template store_run<true>(at.in(job.gradient, run), runs - run);
    }
  }
}

LaunchShape launch_shape(const GlobalAccumulator& accumulator) {
  return pdl_launch(ceil_div(accumulator.slab_rows, kThreads / kLanes), kThreads);
}

}  // namespace

void prepare_statistics(const Backward& problem, const Workspace& workspace, Gpu& gpu) {
  LaunchShape shape = launch_shape(workspace.dq_accumulator);
  shape.pdl = false;
  with_half_dtype(problem.layout.dtype,
                  [&]<DType kDType>() { launch<prepare<kDType>>(gpu, shape, problem, workspace); });
}

void convert_accumulators(const Backward& problem, const BackwardPlan& plan, const Workspace& workspace, Gpu& gpu) {
  const auto run = [&](const Conversion& job) {
    with_half_dtype(problem.layout.dtype, [&]<DType kDType>() {
      with_constant<false, true>(plan.adds_by_tma(), [&]<bool kRowOrder>() {
        launch<convert<kDType, kRowOrder>>(gpu, launch_shape(job.accumulator), problem.layout, job,
                                           workspace.bounds_valid);
      });
    });
  };
  const float scale = problem.scale;
  if (!plan.two_passes())
    run({workspace.dq_accumulator, scale, problem.layout.dim, problem.grad_q, static_cast<const float*>(problem.lse)});
  if (plan.parts == 1) return;
  GlobalAccumulator accumulator = workspace.dkv_accumulator;
  run({accumulator, 1, problem.layout.value_dim, problem.grad_v, nullptr});
  accumulator.data += plan.dkv_accumulator / 2;
  run({accumulator, scale, problem.layout.dim, problem.grad_k, nullptr});
}

}  // namespace tilewright::attention
