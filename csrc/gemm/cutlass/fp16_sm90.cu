#include "gemm/cutlass/pointer_array_sm90.cuh"

namespace tilewright::gemm {

template void launch_cutlass<Kernel::kCutlassSm90, Math::kFloat16>(const CutlassTable&, const Plan&, Gpu&);

}  // namespace tilewright::gemm
