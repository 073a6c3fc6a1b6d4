// Every quantisation, one tile to a block: the loads, and the sums or the activation that come before the cast.
#pragma once

#include "arch/pdl.cuh"
#include "kernels/mxfp8/tile_quantizer.cuh"

namespace tilewright::mxfp8 {

template <Mode kMode, DType kInput, Config kConfig>
class TileWorker : PatchPlace<geometry_of(kMode, kInput, kConfig)> {
 public:
  static constexpr Geometry kGeometry = geometry_of(kMode, kInput, kConfig);
  static constexpr int kThreads = kGeometry.threads(), kResident = resident_blocks(kMode, kInput, kConfig);

  TW_DEVICE explicit TileWorker(const Job& job)
      : job_(job), problem_(job.problem), quantizer_(job, locate_tile<kRows, kCols, true>(job.covered, blockIdx.x)) {}

  TW_DEVICE void run() const {
    if (kAligned && blockIdx.x < job_.prefetching_blocks) {
      prefetch(problem_.x);
      if constexpr (kMode >= Mode::kGated) prefetch(problem_.up);
      if constexpr (kMode == Mode::kGatedBackward) prefetch(problem_.grad);
    }
    pdl_wait();
    pdl_launch_dependents();
    if constexpr (kMode == Mode::kGatedBackward) {
      quantize_gradients();
    } else if constexpr (kMode == Mode::kGated) {
      quantize_gated();
    } else {
      Input x = load(problem_.x);
      quantizer_.prefetch_shared_sectors();
      // Behind a branch, or the assembler would keep the widened values for the casts, and spill.
      if (kMode == Mode::kSums && job_.partial_sums) share_sums(x);
      quantizer_.quantize(x);
      if constexpr (kMode == Mode::kSums) store_sums();
    }
  }

 private:
  static constexpr int kRows = kGeometry.rows, kCols = kGeometry.cols;
  static constexpr bool kAligned = kConfig != Config::kAnyLayout;
  static constexpr int kPatchRows = kGeometry.patch_rows, kBytes = element_bytes(kInput);
  static_assert(kMode != Mode::kSums || kRows == kRowsPerPartialSum);

  using Place = PatchPlace<kGeometry>;
  using Place::band, Place::first_col, Place::first_row, Place::kLanesAcross, Place::lane_down;
  using Input = RegTile<kInput, kPatchRows, kPatchCols>;
  using Floats = RegTile<DType::kFloat32, kPatchRows, kPatchCols>;

  TW_DEVICE static auto& band_sums() {
    alignas(16) __shared__ float sums[kRows / kBlockSize][kCols];
    return sums;
  }

  TW_DEVICE Window own_patch(TensorView view) const {
    view.col_stride = kBytes;
    return quantizer_.tile().in(view).from(first_row(), first_col());
  }

  TW_DEVICE void prefetch(const TensorView& view) const { Input::prefetch(own_patch(view), first_col()); }

  TW_DEVICE Input load(const TensorView& view) const {
    if constexpr (!kAligned) return load_anywhere(view, 0);
    Input patch;
    patch.template load<16>(own_patch(view));
    return patch;
  }

  // From `shift` columns to the left of the patch. The window goes on past the tile, so that its last patches too
  // are read in wide accesses.
  TW_DEVICE Input load_anywhere(const TensorView& view, int64_t shift, bool wanted = true) const {
    const Tile tile = quantizer_.tile();
    const int64_t col = tile.col + first_col() - shift;
    const int rows = wanted ? tile.rows - first_row() : 0, cols = at_most(view.cols - col, 2 * kPatchCols);
    char* const corner = as_base_address(view.at(tile.layer, tile.row + first_row(), col));
    Input patch;
    patch.template load<kAnyAlignment, 16>({corner, view.row_stride, view.col_stride, rows, cols});
    return patch;
  }

  // Element by element, from inputs that start again after the `first_half` columns of this patch that are the gate's.
  TW_DEVICE void gather(int first_half, Input& grad, Input& gate, Input& up) const {
    const Tile tile = quantizer_.tile();
    const int rows = tile.rows - first_row(), cols = tile.cols - first_col();
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const int64_t source_col = tile.col + first_col() + col - (col < first_half ? 0 : problem_.x.cols);
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
        if (row >= rows || col >= cols) break;
        const auto read = [&](Input& patch, const TensorView& view) {
          const uint32_t bits =
              bits_at<kBytes>(view.at(tile.layer, tile.row + first_row(), source_col) + row * view.row_stride);
          patch.words[row][col / Input::kPerWord] |= bits << col % Input::kPerWord * 8 * kBytes;
        };
        read(grad, problem_.grad);
        read(gate, problem_.x);
        read(up, problem_.up);
      }
    }
  }

  // Calls body(gated unit, row, col) for each element of a patch.
  template <class Body>
  TW_DEVICE void for_each_activation(Body&& body) const {
    with_gated_unit(problem_.activation, INFINITY, [&](auto unit) {
#pragma unroll
      for (int index = 0; index < kPatchRows * kPatchCols; ++index) body(unit, index / kPatchCols, index % kPatchCols);
    });
  }

  TW_DEVICE void quantize_gated() const {
    const Input gate = load(problem_.x), up = load(problem_.up);
    quantizer_.prefetch_shared_sectors();
    Floats result;
    for_each_activation([&](auto unit, int row, int col) {
      result.words[row][col] = to_bits(unit.forward(gate.value(row, col), up.value(row, col)));
    });
    quantizer_.quantize(result);
  }

  // An aligned tile lies in the gate's half and yields its twin in the other too. Any other may straddle the two.
  TW_DEVICE void quantize_gradients() const {
    const int first_half =
        at_most(larger<int64_t>(problem_.x.cols - quantizer_.tile().col - first_col(), 0), kPatchCols);
    Input grad{}, gate{}, up{};
    if constexpr (kAligned) {
      grad = load(problem_.grad), gate = load(problem_.x), up = load(problem_.up);
    } else if (first_half % kPatchCols == 0) {
      // In the second half the inputs start again, and the gradient of `up` does not depend on `up`.
      const int64_t shift = first_half ? 0 : problem_.x.cols;
      grad = load_anywhere(problem_.grad, shift), gate = load_anywhere(problem_.x, shift);
      up = load_anywhere(problem_.up, 0, first_half);
    } else {
      gather(first_half, grad, gate, up);
    }
    quantizer_.prefetch_shared_sectors();
    const auto twin_quantizer = quantizer_.shifted(problem_.x.cols);
    if constexpr (kAligned) twin_quantizer.prefetch_shared_sectors();
    Floats own, twin;
    for_each_activation([&](auto unit, int row, int col) {
      const auto [activated, of_gate, of_up] =
          unit.backward(gate.value(row, col), up.value(row, col), grad.value(row, col));
      own.words[row][col] = to_bits(kAligned || col < first_half ? of_gate : of_up);
      twin.words[row][col] = to_bits(of_up);
    });
    quantizer_.quantize(own);
    if constexpr (kAligned) {
      __syncthreads();
      twin_quantizer.quantize(twin);
    }
  }

  // Each band of 32 rows is summed as one binary tree, whatever the size of a patch or a warp.
  TW_DEVICE static void share_sums(const Input& x) {
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const auto four = [&](int row) {
        return (x.value(row, col) + x.value(row + 1, col)) + (x.value(row + 2, col) + x.value(row + 3, col));
      };
      float sum = four(0);
      if constexpr (kPatchRows == 8) sum += four(4);
#pragma unroll
      for (int distance = kLanesAcross; distance < kWarpLanes; distance *= 2) {
        sum += from_other_lane(sum, distance);
      }
      if (lane_down() == 0) band_sums()[band()][first_col() + col] = sum;
    }
  }

  TW_DEVICE void store_sums() const {
    const Tile tile = quantizer_.tile();
    const int64_t part = tile.layer * ceil_div(problem_.extents.rows, kRows) + tile.row / kRows;
    for (int col = threadIdx.x; col < tile.cols; col += kThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& of_band : band_sums()) sum += of_band[col];
      job_.partial_sums[part * problem_.extents.cols + tile.col + col] = sum;
    }
  }

  const Job& job_;
  const Quantize& problem_;
  const TileQuantizer<kGeometry, kAligned> quantizer_;
};

template <class Worker>
__global__ void TW_LAUNCH_BOUNDS(Worker::kThreads, Worker::kResident) quantize_kernel(const __grid_constant__ Job job) {
  Worker(job).run();
}

template <Mode kMode>
void launch_quantize(const Job& job, const Plan& plan, Gpu& gpu) {
  const LaunchShape shape = pdl_launch(plan.tiles, plan.geometry.threads());
  with_float_dtype(job.problem.x.dtype, [&]<DType kInput>() {
    with_constant<Config::kSmall, Config::kLarge, Config::kAnyLayout>(plan.config, [&]<Config kConfig>() {
      launch<quantize_kernel<TileWorker<kMode, kInput, kConfig>>>(gpu, shape, job);
    });
  });
}

}  // namespace tilewright::mxfp8
