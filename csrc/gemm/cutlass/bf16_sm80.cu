#include "gemm/cutlass/multistage_sm80.cuh"

namespace tilewright::gemm {

template void launch_cutlass<Kernel::kCutlassSm80, Math::kBFloat16>(const CutlassTable&, const Plan&, Gpu&);

}  // namespace tilewright::gemm
