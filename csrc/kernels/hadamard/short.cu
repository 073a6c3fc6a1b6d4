// The kernel for few rows, whose time is all latency. So it works out every address before it waits for the kernel in
// front, and then issues every load before it uses the first.
#include "kernels/hadamard/digits.cuh"
#include "kernels/hadamard/factors.cuh"

namespace tilewright::hadamard {
namespace {

// Two blocks of a mat-vec leave a quarter of the registers. The kernel that writes digits stands beside only one.
template <DType kDType, bool kDigits>
constexpr int kResident = kDType == DType::kFloat32 ? 2 : 4 - kDigits;

// With digits it may rehearse, since a model's weights and signs never change.
template <DType kDType, Source kSource, bool kDigits>
__global__ void TW_LAUNCH_BOUNDS(kMaxWarps* kLogicalWarpLanes, (kResident<kDType, kDigits>))
    short_kernel(const __grid_constant__ Job job) {
  using Elements = Chunk<kDType>;
  constexpr int kBytes = element_bytes(kDType);
  const Transform& problem = job.problem;
  if (job.overlaps_wait) pdl_launch_dependents();

  // Lanes past the end of the rows or of a row read its start.
  const int slot = threadIdx.x / kLogicalWarpLanes / job.warps, warp = threadIdx.x / kLogicalWarpLanes % job.warps;
  const int64_t wanted_row = int64_t{blockIdx.x / job.pieces} * job.slots + slot;
  const int64_t wanted_col = (int64_t{blockIdx.x % job.pieces} * job.warps + warp) * kChunkCols + lane_col();
  const bool present = slot < job.slots && wanted_row < problem.x.rows && wanted_col < problem.x.cols;
  const int64_t row = wanted_row < problem.x.rows ? wanted_row : 0, col = present ? wanted_col : 0;
  const int64_t out_offset = (row * problem.x.cols + col) * kBytes;
  char *const x = computed_here(problem.x.at(0, row, col)), *const other = computed_here(problem.other.at(0, row, col));
  char* const out = computed_here(problem.out + out_offset);
  // For the mean square, warp t reads run t.
  const int run_col = warp * kRunCols + lane_col(), run_cols = static_cast<int>(problem.x.cols) - run_col;
  char* const x_run = computed_here(problem.x.at(0, row, run_col));
  char* const other_run = computed_here(problem.other.at(0, row, run_col));
  Factors<kSource> stored(job, col);
  stored.prefetch();
  prefetch_to_l2(x);

  pdl_wait_and_run(kDigits && job.overlaps_wait, [&](int live) {
    Elements run[kMaxChunks], others[kMaxChunks];
    if constexpr (is_norm(kSource)) {
#pragma unroll
      for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
        const int first = chunk * kChunkCols;
        run[chunk] = Elements::template load_run<true>(x_run + first * kBytes, kBytes, live * (run_cols - first));
        if (has_other(kSource))
          others[chunk] =
              Elements::template load_run<true>(other_run + first * kBytes, kBytes, live * (run_cols - first));
      }
    }
    Elements own[] = {Elements::template load_run<true>(x, kBytes, live)};
    Elements own_other = Elements::template load_run<true>(other, kBytes, has_other(kSource) ? live : 0);
    stored.load();

    float norm_factor = 1;
    if constexpr (is_norm(kSource)) {
      __shared__ Vector<float, kMaxWarps> run_sums[kMaxWarps];
#pragma unroll
      for (int chunk = 0; chunk < kMaxChunks; ++chunk) run[chunk] = combined<kSource>(run[chunk], others[chunk]);
      const float sum = sum_of_squares(run);
      // Lane r of warp r keeps its sum. The first warp's lanes fill in zeros where there are no more warps.
      const int lane = threadIdx.x % kLogicalWarpLanes;
      if (lane == warp || (warp == 0 && lane >= job.warps && lane < kMaxWarps))
        run_sums[slot][lane] = lane == warp ? sum : 0;
      __syncthreads();
      float total = 0;
      for (const float part : Vector<float, kMaxWarps>(run_sums[slot]).values) total += part;
      norm_factor = reciprocal_rms(job, total);
    }
    const ChunkValues factors[] = {stored.values()};
    if constexpr (kSource == Source::kGatedNorm) {
      const float head_factor =
          reciprocal_rms(job, sum_over_lanes(own_squares(own_other), problem.weight.cols / kLaneCols));
      ChunkValues values = own_other.widened();
#pragma unroll
      for (int index = 0; index < kLaneCols; ++index)
        values[index] = math::multiply(math::multiply(values[index], head_factor), factors[0][index]);
      own_other = Elements::nearest(values);
    }
    own[0] = combined<kSource>(own[0], own_other);
    if constexpr (kSource == Source::kAddNorm)
      own[0].template store_run<true>(problem.sum + out_offset, present && live);
    transform<kSource>(own, factors, {norm_factor}, job, warp);
    own[0].template store_run<true>(out, present && live);
    if constexpr (kDigits) store_digits(problem.digits, own[0].widened(), wanted_col, present && live);
  });
}

}  // namespace

void launch_short(const Job& job, const LaunchShape& shape, Gpu& gpu) {
  with_float_dtype(job.problem.x.dtype, [&]<DType kDType>() {
    const auto launch_for = [&]<Source kSource>() {
      if (job.problem.digits.data)
        return launch<short_kernel<kDType, kSource, element_bytes(kDType) == 2 && !kForAmd>>(gpu, shape, job);
      launch<short_kernel<kDType, kSource, false>>(gpu, shape, job);
    };
    if (!is_output_gate(job.problem.source)) return with_source(job.problem.source, launch_for);
    with_constant<Source::kSigmoidGate, Source::kGatedNorm>(job.problem.source, launch_for);
  });
}

}  // namespace tilewright::hadamard
