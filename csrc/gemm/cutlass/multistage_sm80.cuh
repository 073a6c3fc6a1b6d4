// CUTLASS's grouped GEMM on cp.async and mma.sync. Four warps share a tile, and two blocks an SM.
#pragma once

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

#include "gemm/cutlass/types_sm80.cuh"

namespace tilewright::gemm {

template <Kernel kKernel, Math kMath, Layout kLayout>
struct Multistage {
  template <int kM, int kN, int kK>
  using Shape = cutlass::gemm::GemmShape<kM, kN, kK>;
  using Out = CutlassElement<kMath>;
  // As tfloat32_t, operands reach the tensor cores unrounded, as in the other kernels.
  using In = std::conditional_t<kMath == Math::kTf32, cutlass::tfloat32_t, Out>;
  using Accumulator = AccumulatorOf<Out>;

  static constexpr bool kDouble = kMath == Math::kFloat64;
  static constexpr int kAlignment = kDouble ? 1 : 16 / sizeof(In), kStages = kDouble ? 3 : 4;
  static constexpr int kRows = kDouble ? 64 : 128, kTileK = kDouble ? 16 : 64 / sizeof(In);
  // Hopper's float64 tensor cores reach their full rate only with an instruction of 16 rows.
  using Instruction =
      std::conditional_t<kDouble, Shape<kKernel == Kernel::kCutlassSm90 ? 16 : 8, 8, 4>, Shape<16, 8, 32 / sizeof(In)>>;

  using Gemm = typename cutlass::gemm::kernel::DefaultGemmGrouped<
      In, CutlassLayout<kLayout == Layout::kTransposedA>, cutlass::ComplexTransform::kNone, kAlignment, In,
      CutlassLayout<kLayout == Layout::kTransposedB>, cutlass::ComplexTransform::kNone, kAlignment, Out,
      cutlass::layout::RowMajor, Accumulator, cutlass::arch::OpClassTensorOp,
      std::conditional_t<kKernel == Kernel::kCutlassSm90, cutlass::arch::Sm90, cutlass::arch::Sm80>,
      Shape<kRows, 128, kTileK>, Shape<kRows / 2, 64, kTileK>, Instruction,
      cutlass::epilogue::thread::LinearCombination<Out, kAlignment, Accumulator, Accumulator>,
      cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kStages,
      cutlass::gemm::kernel::GroupScheduleMode::kDeviceOnly, cutlass::arch::OpMultiplyAdd>::GemmKernel;
};

template <class Config>
__global__ void __launch_bounds__(Config::Gemm::kThreadCount, 2)
    multistage_kernel(const typename Config::Gemm::Params params) {
  extern __shared__ __align__(128) uint4 storage[];
  typename Config::Gemm()(params, *reinterpret_cast<typename Config::Gemm::SharedStorage*>(storage));
}

// The bias is the epilogue's source matrix, with a row stride of 0.
template <Kernel kKernel, Math kMath>
void launch_cutlass(const CutlassTable& table, const Plan& plan, Gpu& gpu) {
  with_layout(table.layout, [&]<Layout kLayout>() {
    using Config = Multistage<kKernel, kMath, kLayout>;
    using Gemm = typename Config::Gemm;
    using In = typename Config::In;
    using Out = typename Config::Out;
    using Real = typename Config::Accumulator;
    using enum CutlassTable::Field;
    const typename Gemm::Arguments arguments(table.field<cutlass::gemm::GemmCoord>(kShape), table.count, plan.blocks,
                                             {Real(1), Real(table.has_bias)}, table.field<In*>(kA),
                                             table.field<In*>(kB), table.field<Out*>(kBias), table.field<Out*>(kOut),
                                             table.field<int64_t>(kAStride), table.field<int64_t>(kBStride),
                                             table.field<int64_t>(kBiasStride), table.field<int64_t>(kOutStride));
    launch<multistage_kernel<Config>>(gpu,
                                      {dim3(plan.blocks), Gemm::kThreadCount, sizeof(typename Gemm::SharedStorage)},
                                      typename Gemm::Params(arguments));
  });
}

}  // namespace tilewright::gemm
