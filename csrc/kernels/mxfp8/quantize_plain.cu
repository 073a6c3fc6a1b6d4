#include "kernels/mxfp8/quantize_kernel.cuh"

namespace tilewright::mxfp8 {

template void launch_quantize<Mode::kPlain>(const Job& job, const Plan& plan, Gpu& gpu);

}  // namespace tilewright::mxfp8
