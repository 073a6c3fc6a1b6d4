// Both gradients of the norm in one pass. A thread keeps its columns from row to row, and with them its share of the
// weight's gradient. Each block leaves one row of partial sums, and no sum's order depends on timing.
#include "arch/arguments.cuh"
#include "arch/register_hints.cuh"
#include "kernels/common/launchers.cuh"
#include "kernels/hadamard/butterflies.cuh"
#include "kernels/hadamard/gradients.h"
#include "tile/unaligned_runs.cuh"

namespace tilewright::hadamard {
namespace {

constexpr int kMaxThreads = 512, kUsualThreads = 256, kHeldChunks = 4;

struct Job {
  NormBackward problem;
  int lanes;  // the threads of one row: a power of two, or whole warps
  int slots;  // the rows that a block takes at once
  float* partial_sums;
};

template <DType kDType, int kChunks, bool kAligned>
class Columns {
 public:
  TW_DEVICE explicit Columns(const Job& job)
      : job_(job), problem_(job.problem), slot_(threadIdx.x / job.lanes), col_(threadIdx.x % job.lanes * kLaneCols) {}

  TW_DEVICE void run() {
    pdl_wait();
    pdl_launch_dependents();
    const int64_t step = int64_t{gridDim.x} * job_.slots;
    int lap = 0;
    for (int64_t first = int64_t{blockIdx.x} * job_.slots; first < problem_.x.rows; first += step, lap ^= 1) {
      differentiate(first + slot_, first + slot_ + step, lap);
    }
    if (job_.partial_sums) store_sums();
  }

 private:
  static constexpr int kBytes = element_bytes(kDType);
  // The widest rows are read twice, a chunk at a time, the second time from the cache.
  static constexpr int kHeld = kChunks > kHeldChunks ? 1 : kChunks, kUnrolled = kHeld < kChunks ? 4 : kChunks;
  // Chunks that pass through shared memory together share its barriers.
  static constexpr int kStored = kAligned ? 1 : smaller(kHeld, 4 / kBytes);

  TW_DEVICE int chunk_cols() const { return job_.lanes * kLaneCols; }

  // Of the row, from this thread's place in the chunk on.
  TW_DEVICE int count(int64_t row, int chunk) const {
    const bool active = row < problem_.x.rows && slot_ < job_.slots;
    return (active ? static_cast<int>(problem_.x.cols) : 0) - col_ - chunk * chunk_cols();
  }

  template <int kCount>
  TW_DEVICE void load(Chunk<kDType> (&chunks)[kCount], const TensorView& view, int64_t row, int chunk) const {
    const int64_t stride = kAligned ? kBytes : view.col_stride;
    char* const first =
        as_base_address(in_global_memory(view.data) + row * view.row_stride + (col_ + chunk * chunk_cols()) * stride);
    if (!kAligned && has_room_behind(view, row)) return load_shifted(chunks, first, chunk_cols(), count(row, chunk));
#pragma unroll
    for (int index = 0; index < kCount; ++index)
      chunks[index] = Chunk<kDType>::template load_run<kAligned>(first + index * chunk_cols() * stride, stride,
                                                                 count(row, chunk + index));
  }

  TW_DEVICE void store(const Chunk<kDType> (&chunks)[kStored], int64_t row, int chunk) const {
    char* const first =
        in_global_memory(problem_.grad_x) + (row * problem_.x.cols + col_ + chunk * chunk_cols()) * kBytes;
    if constexpr (kAligned) {
      chunks[0].template store_run<true>(first, count(row, chunk));
    } else {
      store_shifted<kStored, kMaxThreads>(chunks, first, count(row, chunk), job_.lanes);
    }
  }

  // The weight is contiguous and aligned, and stays in L1.
  TW_DEVICE ChunkValues weighted(const Chunk<kDType>& grad, int chunk) const {
    using Weights = Chunk<DType::kFloat32>;
    char* const first = in_global_memory(problem_.weight.data) + (col_ + chunk * chunk_cols()) * sizeof(float);
    const int present = count(0, chunk);
    const Weights weight = kAligned || present >= kLaneCols ? Weights::load_run<true>(first, 0, present)
                                                            : Weights::load_run<false>(first, sizeof(float), present);
    ChunkValues values = grad.widened();
#pragma unroll
    for (int at = 0; at < kLaneCols; ++at) values[at] = math::multiply(values[at], weight.value(0, at));
    return values;
  }

  TW_DEVICE void prefetch(int64_t row) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (count(row, chunk) <= 0 || col_ * kBytes % (2 * kSectorBytes)) continue;
      prefetch_to_l2(problem_.x.at(row, col_ + chunk * chunk_cols()));
      prefetch_to_l2(problem_.grad.at(row, col_ + chunk * chunk_cols()));
    }
  }

  // Laps alternate between two arrays, which saves a barrier.
  TW_DEVICE RowStatistics statistics_of(float squares, float products, int lap) const {
    __shared__ Vector<float, 2> of_warps[2][kMaxThreads / kLogicalWarpLanes];
    Vector<float, 2> sums{sum_over_lanes(squares, job_.lanes), sum_over_lanes(products, job_.lanes)};
    if (const int warps = job_.lanes / kLogicalWarpLanes; warps > 1) {
      if (threadIdx.x % kLogicalWarpLanes == 0) of_warps[lap][threadIdx.x / kLogicalWarpLanes] = sums;
      __syncthreads();
      sums = {};
      for (int warp = 0; warp < warps && slot_ < job_.slots; ++warp) {
        const Vector<float, 2> of_warp = of_warps[lap][slot_ * warps + warp];
        sums = {sums[0] + of_warp[0], sums[1] + of_warp[1]};
      }
    }
    return RowStatistics::of(sums[0], sums[1], problem_);
  }

  TW_DEVICE void differentiate(int64_t row, int64_t next_row, int lap) {
    Chunk<kDType> x[kHeld], grad[kHeld];
    float squares = 0, products = 0;
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk % kHeld == 0) load(x, problem_.x, row, chunk), load(grad, problem_.grad, row, chunk);
      if (chunk == 0 && kHeld == kChunks) prefetch(next_row);
      const ChunkValues values = x[chunk % kHeld].widened(), weighted_grad = weighted(grad[chunk % kHeld], chunk);
      float own_squares = 0, own_products = 0;
#pragma unroll
      for (int at = 0; at < kLaneCols; ++at) {
        own_squares = math::multiply_add(values[at], values[at], own_squares);
        own_products = math::multiply_add(values[at], weighted_grad[at], own_products);
      }
      squares += own_squares;
      products += own_products;
      x[chunk % kHeld].forget_widened();
      grad[chunk % kHeld].forget_widened();
    }
    const RowStatistics statistics = statistics_of(squares, products, lap);
    // A slot without a row may have divided by zero.
    const float factor = count(row, 0) > 0 ? statistics.factor : 0;

    Chunk<kDType> rounded[kStored];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if constexpr (kHeld < kChunks) {
        end_lookahead();
        col_ = not_hoisted(col_);
        load(x, problem_.x, row, chunk);
        load(grad, problem_.grad, row, chunk);
      }
      const ChunkValues values = x[chunk % kHeld].widened(), grads = grad[chunk % kHeld].widened();
      ChunkValues result = weighted(grad[chunk % kHeld], chunk);
#pragma unroll
      for (int at = 0; at < kLaneCols; ++at) {
        sums_[chunk][at] = not_hoisted(math::multiply_add(grads[at], values[at] * factor, sums_[chunk][at]));
        result[at] = statistics.gradient(result[at], values[at]);
      }
      rounded[chunk % kStored] = Chunk<kDType>::nearest(result);
      if ((chunk + 1) % kStored == 0) store(rounded, row, chunk + 1 - kStored);
    }
  }

  TW_DEVICE void store_sums() const {
    __shared__ ChunkValues of_threads[kMaxThreads];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      __syncthreads();
      of_threads[threadIdx.x] = sums_[chunk];
      __syncthreads();
      const int first_col = chunk * chunk_cols(), cols = at_most(problem_.x.cols - first_col, chunk_cols());
      for (int col = threadIdx.x; col < cols; col += blockDim.x) {
        float total = 0;
        for (int slot = 0; slot < job_.slots; ++slot)
          total += of_threads[slot * job_.lanes + col / kLaneCols][col % kLaneCols];
        job_.partial_sums[blockIdx.x * problem_.x.cols + first_col + col] = total;
      }
    }
  }

  const Job& job_;
  const NormBackward& problem_;
  int slot_;
  int col_;
  ChunkValues sums_[kChunks] = {};
};

// As many as the registers allow.
constexpr int threads_per_sm(DType dtype, int chunks, bool aligned) {
  return chunks * element_bytes(dtype) > 4 ? kMaxThreads : aligned ? 1024 : 640;
}

template <DType kDType, int kChunks, bool kAligned>
__global__ void TW_LAUNCH_BOUNDS(kForAmd ? kMaxThreads : threads_per_sm(kDType, kChunks, kAligned), 1)
    norm_backward_kernel(const __grid_constant__ Job job) {
  Columns<kDType, kChunks, kAligned>(held_in_memory(job)).run();
}

}  // namespace

// The width alone decides how a row is summed.
void run_on_gpu(const NormBackward& problem, Gpu& gpu) {
  const bool aligned = problem.is_aligned(problem.weight);
  const int runs = ceil_div(problem.x.cols, kLaneCols);
  const int chunks = runs <= kLogicalWarpLanes ? 1 : runs <= 2 * kMaxThreads ? 2 : runs <= 4 * kMaxThreads ? 4 : 8;
  const int lanes = chunks == 1 ? lanes_of_row(problem.x.cols) : round_up(ceil_div(runs, chunks), kLogicalWarpLanes);
  const int slots = larger(kUsualThreads / lanes, 1), threads = round_up(slots * lanes, gpu.info.amd ? 64 : 32);
  const int blocks = at_most(ceil_div(problem.x.rows, slots),
                             threads_per_sm(problem.x.dtype, chunks, aligned) / threads * gpu.info.sm_count);
  const bool sums = problem.grad_weight.data && blocks > 0;
  const Job job{problem, lanes, slots,
                static_cast<float*>(sums ? gpu.scratch(sizeof(float) * blocks * problem.x.cols) : nullptr)};
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    with_constant<1, 2, 4, 8>(chunks, [&]<int kChunks>() {
      with_constant<true, false>(aligned, [&]<bool kAligned>() {
        if (blocks > 0) launch<norm_backward_kernel<kDType, kChunks, kAligned>>(gpu, pdl_launch(blocks, threads), job);
      });
    });
  });
  add_partial_sums(job.partial_sums, blocks, problem.grad_weight, gpu);
}

}  // namespace tilewright::hadamard
