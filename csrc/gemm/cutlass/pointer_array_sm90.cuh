// CUTLASS's pointer-array grouped GEMM, on TMA and wgmma for sm_90, and on TMA and tcgen05 for sm_100.
//
// Tile: 128 x 256 a block. The two blocks of a cluster take neighbouring rows, and share B.
// Warps: a scheduler, a TMA producer that rewrites the tensor maps for each problem, and consumers.
// Pipeline: k-tiles of 64, in the shared memory that the epilogue leaves.
// Order: one block walks the whole of a tile's K.
#pragma once

#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>

#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "gemm/cutlass/types_sm80.cuh"

namespace tilewright::gemm {

template <Kernel kKernel, Math kMath, Layout kLayout>
struct PointerArray {
  template <class Hopper, class Blackwell>
  using ByChip = std::conditional_t<kKernel == Kernel::kCutlassSm90, Hopper, Blackwell>;
  using Arch = ByChip<cutlass::arch::Sm90, cutlass::arch::Sm100>;
  using MainloopSchedule = ByChip<cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative,
                                  cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>;
  using EpilogueSchedule = ByChip<cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
                                  cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>;
  using BlockTile = cute::Shape<cute::_128, cute::_256, cute::_64>;
  // One tcgen05 instruction spans both blocks of the cluster.
  using MmaTile = ByChip<BlockTile, cute::Shape<cute::_256, cute::_256, cute::_64>>;
  // Its rows are whole cache lines.
  using EpilogueTile = ByChip<cute::Shape<cute::_128, cute::_64>, cutlass::epilogue::collective::EpilogueTileAuto>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

  using T = CutlassElement<kMath>;
  static constexpr int kAlignment = 16 / sizeof(T);
  using AddBias = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<cutlass::plus, T, float, cutlass::FloatRoundStyle::round_to_nearest>,
      cutlass::epilogue::fusion::Sm90AccFetch, cutlass::epilogue::fusion::Sm90RowBroadcast<0, BlockTile, T*, float>>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, cutlass::arch::OpClassTensorOp, MmaTile, Cluster, EpilogueTile, float, float, void,
      cutlass::layout::RowMajor*, kAlignment, T, cutlass::layout::RowMajor*, kAlignment, EpilogueSchedule,
      AddBias>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, cutlass::arch::OpClassTensorOp, T, CutlassLayout<kLayout == Layout::kTransposedA>*, kAlignment, T,
      CutlassLayout<kLayout == Layout::kTransposedB>*, kAlignment, float, MmaTile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      MainloopSchedule>::CollectiveOp;

  using Shape = cute::Shape<int, int, int>;
  struct Gemm : cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>, Mainloop, Epilogue> {};
};

template <Kernel kKernel, Math kMath>
void launch_cutlass(const CutlassTable& table, const Plan& plan, Gpu& gpu) {
  with_layout(table.layout, [&]<Layout kLayout>() {
    using Config = PointerArray<kKernel, kMath, kLayout>;
    using Gemm = typename Config::Gemm;
    using T = typename Config::T;
    using StrideA = typename Gemm::InternalStrideA;
    using StrideB = typename Gemm::InternalStrideB;
    using StrideOut = typename Gemm::InternalStrideD;
    static_assert(Config::Mainloop::DispatchPolicy::Stages >= 4);
    // All else in a stride is known at compile time.
    static_assert(sizeof(StrideA) == 8 && sizeof(StrideB) == 8 && sizeof(StrideOut) == 8 &&
                  sizeof(typename Config::Shape) == sizeof(int3));
    using enum CutlassTable::Field;

    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped,
                                       {table.count, table.field<typename Config::Shape>(kShape), nullptr},
                                       {table.field<const T*>(kA), table.field<StrideA>(kAStride),
                                        table.field<const T*>(kB), table.field<StrideB>(kBStride)},
                                       {{{}, {table.has_bias ? table.field<const T*>(kBias) : nullptr}, {}},
                                        nullptr,
                                        nullptr,
                                        table.field<T*>(kOut),
                                        table.field<StrideOut>(kOutStride)},
                                       {gpu.index, static_cast<int>(plan.blocks)}};
    arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongN;

    cutlass::gemm::device::GemmUniversalAdapter<Gemm> gemm;
    void* const tensor_maps = gpu.scratch(gemm.get_workspace_size(arguments));
    const cutlass::Status status = gemm.run(arguments, tensor_maps, static_cast<cudaStream_t>(gpu.stream));
    if (status != cutlass::Status::kSuccess) {
      throw std::runtime_error(std::string("tilewright: CUTLASS could not launch its grouped GEMM: ") +
                               cutlassGetStatusString(status));
    }
  });
}

}  // namespace tilewright::gemm
