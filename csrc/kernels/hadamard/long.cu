// The kernel for many rows, and for any layout. A block keeps a piece of a row in registers from its load to its store,
// and the piece's weights and signs from one row to the next.
#include "arch/arguments.cuh"
#include "kernels/hadamard/signs.cuh"
#include "kernels/hadamard/stages.cuh"
#include "tile/unaligned_runs.cuh"

namespace tilewright::hadamard {
namespace {

template <DType kDType, Source kSource, bool kAligned>
class Piece {
 public:
  TW_DEVICE explicit Piece(const Job& job)
      : job_(job),
        problem_(job.problem),
        slot_(threadIdx.x / kLogicalWarpLanes / job.warps),
        warp_(threadIdx.x / kLogicalWarpLanes % job.warps),
        col_((int64_t{blockIdx.x % job.pieces} * job.warps + warp_) * kRunCols + lane_col()),
        cols_left_(slot_ < job.slots ? at_most(problem_.x.cols - col_, kRunCols) : 0) {}

  TW_DEVICE void run() {
    int64_t first_row = int64_t{blockIdx.x / job_.pieces} * job_.slots;
    if (first_row == 0) {  // once, since requests for the same line queue up in L2
      prefetch(problem_.weight.data, problem_.weight.col_stride);
      prefetch(problem_.signs.data, problem_.signs.stride);
    }
    prefetch_row(first_row + slot_);
    pdl_wait();
    pdl_launch_dependents();

    read_factors();
    for (int lap = 0; first_row < problem_.x.rows; first_row += job_.row_step, lap ^= 1) {
      prefetch_row(first_row + job_.row_step + slot_);
      transform_row(first_row + slot_, lap);
    }
  }

 private:
  static constexpr int kBytes = element_bytes(kDType);
  using Run = Chunk<kDType>[kMaxChunks];

  TW_DEVICE void prefetch(char* row, int64_t stride) const {
#pragma unroll
    for (int col = 0; col < kRunCols; col += kChunkCols) {
      if (row && col < cols_left_) prefetch_to_l2(row + (col_ + col) * stride);
    }
  }

  TW_DEVICE void prefetch_row(int64_t row) const {
    if (row >= problem_.x.rows || lane_col() * kBytes % (2 * kSectorBytes)) return;
    prefetch(problem_.x.at(0, row, 0), kAligned ? kBytes : problem_.x.col_stride);
    if constexpr (has_other(kSource))
      prefetch(problem_.other.at(0, row, 0), kAligned ? kBytes : problem_.other.col_stride);
  }

  template <DType kStored>
  TW_DEVICE static void load(Chunk<kStored> (&run)[kMaxChunks], const TensorView& view, int64_t row, int64_t col,
                             int cols_left) {
    const int64_t stride = kAligned ? element_bytes(kStored) : view.col_stride;
    char* const first = as_base_address(in_global_memory(view.data) + row * view.row_stride + col * stride);
    if (!kAligned && kStored == kDType && has_room_behind(view, row))
      return load_shifted(run, first, kChunkCols, cols_left);
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      run[chunk] = Chunk<kStored>::template load_run<kAligned>(first + chunk * kChunkCols * stride, stride,
                                                               cols_left - chunk * kChunkCols);
    }
  }

  TW_DEVICE void store(const Run& run, char* matrix, int64_t row, int cols_left) const {
    char* const first = as_base_address(in_global_memory(matrix) + (row * problem_.x.cols + col_) * kBytes);
    constexpr int kAtOnce = kAligned ? 1 : 4 / kBytes;  // what fits beside the butterflies' shared memory
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; chunk += kAtOnce) {
      char* const address = first + chunk * kChunkCols * kBytes;
      if constexpr (kAligned) {
        run[chunk].template store_run<true>(address, cols_left - chunk * kChunkCols);
      } else {
        store_shifted<kAtOnce, kMaxWarps * kLogicalWarpLanes>(run + chunk, address, cols_left - chunk * kChunkCols,
                                                              kLogicalWarpLanes);
      }
    }
  }

  template <DType kStored>
  TW_DEVICE void read_weights() {
    Chunk<kStored> stored[kMaxChunks];
    load(stored, problem_.weight, 0, col_, cols_left_);
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) factors_[chunk] = stored[chunk].widened();
  }

  // Chunks past the end of the row take the signs of its start.
  TW_DEVICE int64_t first_sign(int chunk) const {
    return chunk * kChunkCols < cols_left_ ? col_ + chunk * kChunkCols : 0;
  }

  template <int kSignBytes>
  TW_DEVICE void read_aligned_signs() {
#pragma unroll
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      load_and_apply_signs<kSignBytes>(factors_[chunk], problem_.signs.data + first_sign(chunk) * kSignBytes,
                                       problem_.signs);
    }
  }

  TW_DEVICE void read_signs() {
    if constexpr (kAligned) {
      if (problem_.signs.bytes == 1) read_aligned_signs<1>();
      if (problem_.signs.bytes == 2) read_aligned_signs<2>();
      if (problem_.signs.bytes == 4) read_aligned_signs<4>();
      if (problem_.signs.bytes == 8) read_aligned_signs<8>();
    } else if (problem_.signs.data) {
      // A bit for each of the thread's values, so that the loop need not be unrolled.
      uint32_t negative = 0, bad = 0;
#pragma unroll 1
      for (int index = 0; index < kMaxChunks * kLaneCols; ++index) {
        const float sign = problem_.signs[first_sign(index / kLaneCols) + index % kLaneCols];
        negative |= uint32_t{sign < 0} << index;
        bad |= uint32_t{sign != sign} << index;
      }
#pragma unroll
      for (int index = 0; index < kMaxChunks * kLaneCols; ++index) {
        float& factor = factors_[index / kLaneCols][index % kLaneCols];
        factor = from_bits((to_bits(factor) ^ negative >> index << 31) | (bad >> index & 1) * kMagnitudeBits);
      }
    }
  }

  TW_DEVICE void read_factors() {
    if constexpr (is_norm(kSource)) {
      if (problem_.weight.dtype == DType::kBFloat16) {
        read_weights<DType::kBFloat16>();
      } else if (problem_.weight.dtype == DType::kFloat16) {
        read_weights<DType::kFloat16>();
      } else {
        read_weights<DType::kFloat32>();
      }
    } else {
#pragma unroll
      for (int index = 0; index < kMaxChunks * kLaneCols; ++index) {
        factors_[index / kLaneCols][index % kLaneCols] = factor_without_norm<kSource>(job_);
      }
    }
    read_signs();
  }

  TW_DEVICE void read_source(Run& run, int64_t row, int64_t col, int cols_left) const {
    load(run, problem_.x, row, col, cols_left);
    if constexpr (has_other(kSource)) {
      Run others;
      load(others, problem_.other, row, col, cols_left);
#pragma unroll
      for (int chunk = 0; chunk < kMaxChunks; ++chunk) run[chunk] = combined<kSource>(run[chunk], others[chunk]);
    }
  }

  // Laps alternate between two arrays, which saves a barrier.
  TW_DEVICE float sum_of_row(const Run& own, int64_t row, bool active, int lap) const {
    __shared__ float sums_by_lap[2][kMaxNormWidth / kRunCols];
    const int cols = problem_.x.cols, runs = ceil_div(cols, kRunCols);
    float* const run_sums = sums_by_lap[lap] + (active ? slot_ * runs : 0);
    const auto keep = [&](int run, float sum) {
      if (active && run < runs && lane_col() == 0) run_sums[run] = sum;
    };
    if (job_.pieces == 1) keep(warp_, sum_of_squares(own));
#pragma unroll 1
    for (int first = 0; job_.pieces > 1 && first < runs; first += job_.warps) {
      const int col = (first + warp_) * kRunCols + lane_col();
      Run run;
      read_source(run, row, col, active ? cols - col : 0);
      keep(first + warp_, sum_of_squares(run));
    }
    __syncthreads();
    float total = 0;
#pragma unroll 4
    for (int run = 0; run < runs; ++run) total += run_sums[run];
    return total;
  }

  TW_DEVICE void transform_row(int64_t row, int lap) const {
    const bool active = row < problem_.x.rows && slot_ < job_.slots;
    const int cols_left = active ? cols_left_ : -kRunCols;
    Run run;
    read_source(run, row, col_, cols_left);
    float norm_factor = 1;
    if constexpr (is_norm(kSource)) norm_factor = reciprocal_rms(job_, sum_of_row(run, row, active, lap));
    if constexpr (kSource == Source::kAddNorm) store(run, problem_.sum, row, cols_left);
    transform<kSource>(run, factors_, {norm_factor, norm_factor, norm_factor, norm_factor}, job_, warp_);
    store(run, problem_.out, row, cols_left);
  }

  const Job& job_;
  const Transform& problem_;
  int slot_;
  int warp_;
  int64_t col_;
  int cols_left_;
  ChunkValues factors_[kMaxChunks];
};

template <DType kDType, Source kSource, bool kAligned>
__global__ void TW_LAUNCH_BOUNDS(kMaxWarps* kLogicalWarpLanes,
                                 kAligned && (kDType != DType::kFloat32 || !has_other(kSource)) ? 2 : 1)
    long_kernel(const __grid_constant__ Job job) {
  Piece<kDType, kSource, kAligned>(held_in_memory(job)).run();
}

}  // namespace

void run_on_gpu(const Transform& problem, Gpu& gpu) {
  const Plan plan = plan_for(problem, gpu.info);
  LaunchShape shape = pdl_launch(plan.pieces * plan.row_blocks, plan.threads);
  shape.beside_large_blocks = plan.few;
  const Job job{problem,
                plan.warps,
                plan.slots,
                static_cast<uint32_t>(plan.pieces),
                plan.row_blocks * plan.slots,
                problem.scale(),
                1.f / (has_weight(problem.source) ? problem.weight.cols : 1),
                plan.overlaps_wait};
  if (plan.config == Config::kShort) return launch_short(job, shape, gpu);
  if (plan.config == Config::kNarrow) return launch_narrow(job, shape, gpu);
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    with_source(problem.source, [&]<Source kSource>() {
      with_constant<true, false>(plan.config == Config::kLong, [&]<bool kAligned>() {
        launch<long_kernel<kDType, kSource, kAligned>>(gpu, shape, job);
      });
    });
  });
}

}  // namespace tilewright::hadamard
