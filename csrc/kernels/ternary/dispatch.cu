// Runs a GEMM as config.h plans it.
#include "kernels/ternary/launchers.cuh"

namespace tilewright::ternary {

void run_on_gpu(const Linear& problem, Gpu& gpu) {
  [[maybe_unused]] const auto [kernel, mat_vec, gemm] = plan_for(problem, gpu.info);
#if TILEWRIGHT_HOPPER
  if (kernel == Kernel::kMmaSm90) return launch_mma_sm90(problem, mat_vec, gpu);
  if (kernel == Kernel::kWgmmaSm90) return launch_wgmma_sm90(problem, gemm, gpu);
#endif
#if !TILEWRIGHT_HIP
  if (kernel == Kernel::kMmaSm80) return launch_mma_sm80(problem, mat_vec, gpu);
#endif
  launch_fma(problem, gpu);
}

}  // namespace tilewright::ternary
