// One launcher per kernel and problem. dispatch.cu chooses among them by the plan.
#pragma once

#include "arch/conversions.cuh"
#include "core/with_constant.h"
#include "gemm/list_planner.h"
#include "runtime/launch.cuh"

namespace tilewright::gemm {

// Where a sum over groups' rows goes. Whole groups go to `out`, pieces of cut groups to `partials`.
struct SplitKTarget {
  Offsets ptr;
  Partition partition;
  int64_t rows;
  TensorView out;
  TensorView partials;              // two slots per range, in the accumulator's dtype
  RowRanges::CutGroup* cut_groups;  // one per range, written by the kernel for add_partials
};

// The partials of matrices like `out`, one after another.
TW_HOST_DEVICE TensorView partials_at(char* workspace, const TensorView& out) {
  return TensorView::dense(workspace, accumulator_dtype(out.dtype), out.rows, out.cols)
      .stacked(1, partial_bytes(out.rows, out.cols, out.dtype));
}

struct GroupedTable {
  const GroupedEntry* entries;
  int count;
  int64_t items;
  char* partials;
};

void launch_resident_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
// A GEMM of a list gets a counter that was cleared in front of them all, and then overlaps the others.
void launch_ws_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu, uint32_t* cleared_counter = nullptr);
void launch_ws_sm90(const Fp8SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_ws_sm90(const Fp8SegmentWgrad& problem, const Plan& plan, Gpu& gpu);
void launch_ws_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_ws_sm90(const GatheredWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_convert_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_convert_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_few_rows_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_unaligned_sm90(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_unaligned_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_fused_sm90(const SegmentBackward& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);

void launch_cutlass(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_cutlass(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_cutlass(const std::vector<Gemm>& panels, Layout layout, const Plan& plan, Gpu& gpu);

void launch_mma_sm80(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_mma_sm80(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_mma_sm80(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu);

void launch_tiled(const SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_tiled(const Fp8SegmentGemm& problem, const Plan& plan, Gpu& gpu);
void launch_tiled(const Fp8SegmentWgrad& problem, const Plan& plan, Gpu& gpu);
void launch_tiled(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void launch_tiled(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu);

void launch_column_sums(const SegmentSum& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu);
void add_partials(const SplitKTarget& target, Gpu& gpu);
void add_partials(const GroupedTable& table, const GroupedPlan& grouped, Gpu& gpu);

template <Math kMath>
using ElementOf = std::conditional_t<
    kMath == Math::kBFloat16, BFloat16,
    std::conditional_t<kMath == Math::kFloat16, Float16, std::conditional_t<kMath == Math::kFloat64, double, float>>>;

template <class Body>
void with_tensor_core_math(Math math, Body&& body) {
  with_constant<Math::kBFloat16, Math::kFloat16, Math::kTf32, Math::kFloat32>(math, body);
}

}  // namespace tilewright::gemm
