// The kernel for many narrow rows, such as attention heads. A row has as few lanes as hold it, and a thread's four
// chunks belong to four rows, or two where a row needs two chunks.
#include "kernels/hadamard/factors.cuh"

namespace tilewright::hadamard {
namespace {

template <DType kDType, Source kSource>
__global__ void TW_LAUNCH_BOUNDS(kNarrowThreads, kDType == DType::kFloat32 ? 4 : 6)
    narrow_kernel(const __grid_constant__ Job job, int lanes) {
  using Elements = Chunk<kDType>;
  constexpr int kBytes = element_bytes(kDType);
  const Transform& problem = job.problem;
  const int cols = problem.x.cols, lines = kNarrowThreads / lanes;
  const bool in_pairs = cols > kChunkCols;
  const int64_t first_row = int64_t{blockIdx.x} * job.slots + threadIdx.x / lanes;
  const auto row_of = [&](int chunk) { return first_row + (in_pairs ? chunk / 2 : chunk) * lines; };
  const auto col_of = [&](int chunk) {
    return static_cast<int>(threadIdx.x & (lanes - 1)) * kLaneCols + (in_pairs ? chunk % 2 * kChunkCols : 0);
  };
  const auto count_of = [&](int chunk) { return row_of(chunk) < problem.x.rows ? cols - col_of(chunk) : 0; };
  const auto load = [&](const TensorView& view, int chunk) {
    char* const first = view.data + row_of(chunk) * view.row_stride + col_of(chunk) * kBytes;
    return Elements::template load_run<true>(first, kBytes, count_of(chunk));
  };
  const auto store = [&](const Elements(&chunks)[kMaxChunks], char* matrix) {
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      chunks[chunk].template store_run<true>(matrix + (row_of(chunk) * cols + col_of(chunk)) * kBytes, count_of(chunk));
    }
  };
  const auto factors_of = [&](int chunk) {
    Factors<kSource> stored(job, col_of(chunk) < cols ? col_of(chunk) : 0);
    stored.load();
    return stored.values();
  };
  pdl_wait();
  pdl_launch_dependents();

  Elements chunks[kMaxChunks], others[kMaxChunks];
#pragma unroll
  for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
    chunks[chunk] = load(problem.x, chunk);
    if constexpr (has_other(kSource)) others[chunk] = load(problem.other, chunk);
  }
  const ChunkValues first = factors_of(0), second = in_pairs ? factors_of(1) : first;
#pragma unroll
  for (int chunk = 0; chunk < kMaxChunks; ++chunk) chunks[chunk] = combined<kSource>(chunks[chunk], others[chunk]);
  if constexpr (kSource == Source::kAddNorm) store(chunks, problem.sum);

  // What sum_of_squares adds beyond this is zeros.
  float norm_factors[kMaxChunks] = {};
  if constexpr (is_norm(kSource)) {
    float squares[kMaxChunks];
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) squares[chunk] = own_squares(chunks[chunk]);
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      const float own = in_pairs ? squares[chunk & ~1] + squares[chunk | 1] : squares[chunk];
      norm_factors[chunk] = reciprocal_rms(job, sum_over_lanes(own, lanes));
    }
  }
  transform<kSource>(chunks, {first, second, first, second}, norm_factors, job, /*warp=*/0);
  store(chunks, problem.out);
}

}  // namespace

void launch_narrow(const Job& job, const LaunchShape& shape, Gpu& gpu) {
  with_float_dtype(job.problem.x.dtype, [&]<DType kDType>() {
    with_source(job.problem.source, [&]<Source kSource>() {
      launch<narrow_kernel<kDType, kSource>>(gpu, shape, job, lanes_of_row(job.problem.x.cols));
    });
  });
}

}  // namespace tilewright::hadamard
