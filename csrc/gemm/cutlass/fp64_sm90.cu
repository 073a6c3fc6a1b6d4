#include "gemm/cutlass/multistage_sm80.cuh"

namespace tilewright::gemm {

template void launch_cutlass<Kernel::kCutlassSm90, Math::kFloat64>(const CutlassTable&, const Plan&, Gpu&);

}  // namespace tilewright::gemm
