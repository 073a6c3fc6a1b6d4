// Every quantisation, one tile to a block. A warp holds 32 rows of the tile, so its lanes agree on the scales of rows
// and of columns by shuffles alone. Plain data leaves from registers; transposed data and the scales are first joined
// in shared memory.
#pragma once

#include "device/dependent_launch.cuh"
#include "device/fp8_words.cuh"
#include "device/staged_tile.cuh"
#include "kernels/mxfp8/launchers.cuh"

namespace tilewright::mxfp8 {

template <Mode kMode, Element kInput, Config kConfig>
class TileWorker {
 public:
  static constexpr Geometry kGeometry = geometry_of(kMode, kInput, kConfig);
  static constexpr int kThreads = kGeometry.threads(), kResident = resident_blocks(kMode, kInput, kConfig);

  TW_DEVICE explicit TileWorker(const Job& job)
      : job_(job), problem_(job.problem), tile_(locate_tile<kRows, kCols, true>(job.covered, blockIdx.x)) {}

  TW_DEVICE void run() const {
    if (kAligned && blockIdx.x < job_.prefetching_blocks) {
      prefetch(problem_.x);
      if constexpr (kMode >= Mode::kGated) prefetch(problem_.up);
      if constexpr (kMode == Mode::kGatedBackward) prefetch(problem_.grad);
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (kMode == Mode::kGatedBackward) {
      quantize_gradients();
    } else if constexpr (kMode == Mode::kGated) {
      quantize_gated();
    } else {
      Input x = load(problem_.x);
      prefetch_shared_sectors();
      // Behind a branch, or the assembler would keep the widened values for the casts, and spill.
      if (kMode == Mode::kSums && job_.partial_sums) share_sums(x);
      quantize<kInput>(x, 0);
      if constexpr (kMode == Mode::kSums) store_sums();
    }
  }

 private:
  static constexpr int kRows = kGeometry.rows, kCols = kGeometry.cols;
  static constexpr bool kAligned = kConfig != Config::kAnyLayout;
  static constexpr int kPatchRows = kGeometry.patch_rows, kBytes = element_bytes(kInput);
  static constexpr int kLanesDown = kBlockSize / kPatchRows, kLanesAcross = kWarpLanes / kLanesDown;
  static constexpr int kWarpsAcross = kCols / (kLanesAcross * kPatchCols), kLanesPerRun = kBlockSize / kPatchCols;
  static_assert(kWarpsAcross > 0 && (kMode != Mode::kSums || kRows == kRowsPerPartialSum));

  using Input = Patch<kPatchRows, kPatchCols, kBytes>;
  using Floats = Patch<kPatchRows, kPatchCols, 4>;
  using Codes = Patch<kPatchRows, kPatchCols, 1>;
  using Staged = StagedTile<kRows, kCols, 0, 1, kPatchRows>;
  using StagedT = StagedTile<kCols, kRows, 0, 1, kPatchCols>;

  struct Shared {
    union {
      Staged plain;
      StagedT transposed;
    };
    alignas(16) uint8_t row_scales[kCols / kBlockSize][kRows];
    alignas(16) uint8_t col_scales[kRows / kBlockSize][kCols];
    alignas(16) float sums[kMode == Mode::kSums ? kRows / kBlockSize : 1][kCols];
  };

  TW_DEVICE static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  TW_DEVICE static unsigned lane_down() { return threadIdx.x / kLanesAcross % kLanesDown; }
  TW_DEVICE static unsigned band() { return threadIdx.x / (kWarpLanes * kWarpsAcross); }
  TW_DEVICE static unsigned first_row() { return band() * kBlockSize + lane_down() * kPatchRows; }
  TW_DEVICE static unsigned first_col() {
    return (threadIdx.x / kWarpLanes % kWarpsAcross * kLanesAcross + threadIdx.x % kLanesAcross) * kPatchCols;
  }

  // The tile without the padding that only scales have.
  TW_DEVICE Tile data_tile() const {
    const int rows = at_most(problem_.extents.rows - tile_.row, tile_.rows);
    const int cols = at_most(problem_.extents.cols - tile_.col, tile_.cols);
    return {tile_.layer, tile_.row, tile_.col, rows, cols, rows, cols};
  }

  TW_DEVICE Window own_patch(Plane plane) const {
    if (kAligned) plane.col_stride = kBytes;
    return data_tile().in(plane).from(first_row(), first_col());
  }

  TW_DEVICE void prefetch(const Plane& plane) const { Input::prefetch(own_patch(plane), first_col()); }

  // Of each row of `window`, the sector that starts in it and that the next tile finishes, if there is one.
  template <int kLines>
  TW_DEVICE static void prefetch_last_sectors(const Window& window) {
#pragma unroll
    for (int first = 0; first < kLines; first += kThreads) {
      const int line = first + threadIdx.x;
      const char* end = window.at(line, 0) + window.cols;
      const int in_sector = reinterpret_cast<uintptr_t>(end) % kSectorBytes;
      if (line < window.rows && in_sector > 0 && in_sector <= window.cols) prefetch_to_l2(end - 1);
    }
  }

  template <int kLines>
  TW_DEVICE static void prefetch_scales(const Output& output, const Tile& tile) {
    const Plane& plane = output.scales.plane;
    const int blocks = ceil_div(tile.cols, kBlockSize);
    if (!output.data.data || output.scales.swizzled || plane.col_stride != 1 || plane.row_stride == blocks) return;
    prefetch_last_sectors<kLines>(
        {plane.at(tile.layer, tile.row, tile.col / kBlockSize), plane.row_stride, 1, tile.rows, blocks});
  }

  // L2 takes a part of a sector much faster if it holds the rest. Several tiles write each sector of the scales, and
  // two write those where unaligned rows of data meet.
  TW_DEVICE void prefetch_shared_sectors() const {
    Tile tile = data_tile();
#pragma unroll
    for (int twin = 0; twin < (kAligned && kMode == Mode::kGatedBackward ? 2 : 1);
         ++twin, tile.col += problem_.input_cols()) {
      prefetch_scales<kRows>(problem_.along_rows, tile);
      prefetch_scales<kCols>(problem_.along_cols, tile.transposed());
      if (job_.transposed.data && problem_.extents.rows % kSectorBytes) {
        prefetch_last_sectors<kCols>(contiguous(job_.transposed, tile.transposed()));
      }
      if (kAligned && job_.plain.data && problem_.extents.cols % kSectorBytes) {
        prefetch_last_sectors<kRows>(contiguous(job_.plain, tile));
      }
    }
  }

  TW_DEVICE Input load(const Plane& plane) const {
    Input patch;
    patch.template load<kAligned ? 16 : kAnyAlignment>(own_patch(plane));
    return patch;
  }

  // Element by element, from inputs that start again after the `first_half` columns of this patch that are the gate's.
  TW_DEVICE void gather(int first_half, Input& grad, Input& gate, Input& up) const {
    const Tile tile = data_tile();
    const int rows = tile.rows - first_row(), cols = tile.cols - first_col();
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const int64_t source_col = tile.col + first_col() + col - (col < first_half ? 0 : problem_.input_cols());
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) {
        if (row >= rows || col >= cols) break;
        const auto read = [&](Input& patch, const Plane& plane) {
          const uint32_t bits =
              bits_at<kBytes>(plane.at(tile.layer, tile.row + first_row(), source_col) + row * plane.row_stride);
          patch.words[row][col / Input::kPerWord] |= bits << col % Input::kPerWord * 8 * kBytes;
        };
        read(grad, problem_.grad);
        read(gate, problem_.x);
        read(up, problem_.up);
      }
    }
  }

  // Calls body.template operator()<kActivation>(row, col) for each element of a patch.
  template <class Body>
  TW_DEVICE void for_each_activation(Body&& body) const {
    with_gate(problem_.activation, [&]<Activation kActivation>() {
#pragma unroll
      for (int index = 0; index < kPatchRows * kPatchCols; ++index) {
        body.template operator()<kActivation>(index / kPatchCols, index % kPatchCols);
      }
    });
  }

  TW_DEVICE static float at(const Input& patch, int row, int col) { return patch.template value<kInput>(row, col); }

  TW_DEVICE void quantize_gated() const {
    const Input gate = load(problem_.x), up = load(problem_.up);
    prefetch_shared_sectors();
    Floats result;
    for_each_activation([&]<Activation kActivation>(int row, int col) {
      result.words[row][col] = to_bits(gated<kActivation>(at(gate, row, col), at(up, row, col)));
    });
    quantize<Element::kFloat32>(result, 0);
  }

  // An aligned tile lies in the gate's half and yields its twin in the other too. Any other may straddle the two.
  TW_DEVICE void quantize_gradients() const {
    const int first_half = at_most(larger<int64_t>(problem_.input_cols() - tile_.col - first_col(), 0), kPatchCols);
    Input grad{}, gate{}, up{};
    if constexpr (kAligned) {
      grad = load(problem_.grad), gate = load(problem_.x), up = load(problem_.up);
    } else {
      gather(first_half, grad, gate, up);
    }
    prefetch_shared_sectors();
    Floats own, twin;
    for_each_activation([&]<Activation kActivation>(int row, int col) {
      const auto [of_gate, of_up] =
          gated_gradients<kActivation>(at(grad, row, col), at(gate, row, col), at(up, row, col));
      own.words[row][col] = to_bits(kAligned || col < first_half ? of_gate : of_up);
      twin.words[row][col] = to_bits(of_up);
    });
    quantize<Element::kFloat32>(own, 0);
    if constexpr (kAligned) {
      __syncthreads();
      quantize<Element::kFloat32>(twin, problem_.input_cols());
    }
  }

  // Each band of 32 rows is summed as one binary tree, whatever the size of a patch or a warp.
  TW_DEVICE static void share_sums(const Input& x) {
#pragma unroll
    for (int col = 0; col < kPatchCols; ++col) {
      const auto four = [&](int row) {
        return (at(x, row, col) + at(x, row + 1, col)) + (at(x, row + 2, col) + at(x, row + 3, col));
      };
      float sum = four(0);
      if constexpr (kPatchRows == 8) sum += four(4);
#pragma unroll
      for (int distance = kLanesAcross; distance < kWarpLanes; distance *= 2) {
        sum += from_bits(from_other_lane(to_bits(sum), distance));
      }
      if (lane_down() == 0) shared().sums[band()][first_col() + col] = sum;
    }
  }

  TW_DEVICE void store_sums() const {
    const Tile tile = data_tile();
    const int64_t part = tile.layer * ceil_div(problem_.extents.rows, kRows) + tile.row / kRows;
    for (int col = threadIdx.x; col < tile.cols; col += kThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& of_band : shared().sums) sum += of_band[col];
      job_.partial_sums[part * problem_.extents.cols + tile.col + col] = sum;
    }
  }

  // From each lane's share of its blocks' magnitudes to the inverses of their scales. The lanes that share a block are
  // kFirst, 2 * kFirst, ... apart, below kEnd.
  template <Element kElement, int kFirst, int kEnd, int kLines, int kSize>
  TW_DEVICE void agree_on_scales(Patch<1, kLines, kSize> magnitudes, uint8_t* record, float (&inverses)[kLines]) const {
#pragma unroll
    for (int distance = kFirst; distance < kEnd; distance *= 2) magnitudes.raise_to_other_lane(distance);
    uint32_t scales[kLines / 4] = {};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const uint32_t scale = problem_.choose_scale(to_bits(magnitudes.template value<kElement>(0, line)));
      inverses[line] = inverse_of(scale);
      scales[line / 4] |= scale << line % 4 * 8;
    }
    if (threadIdx.x % kEnd < kFirst) store_words<kLines>(reinterpret_cast<char*>(record), scales);
  }

  TW_DEVICE static Window contiguous(Plane plane, const Tile& tile) {
    plane.col_stride = 1;
    return tile.in(plane);
  }

  // Returns with the shared tile free.
  TW_DEVICE void store_plain(const Codes& codes, const Tile& tile) const {
    if constexpr (kAligned) {
      codes.template store<kPatchCols>(contiguous(job_.plain, tile).from(first_row(), first_col()));
    } else {
      shared().plain.put(codes, first_row(), first_col());
      __syncthreads();
      shared().plain.template store<kAnyAlignment, kThreads>(contiguous(job_.plain, tile), true);
      __syncthreads();
    }
  }

  // Consecutive threads write scales that are neighbours in memory.
  template <int kBlocks, int kLines>
  TW_DEVICE static void store_scales(const uint8_t (&recorded)[kBlocks][kLines], const Scales& scales,
                                     const Tile& tile) {
    constexpr unsigned kBands = smaller(kLines, Scales::kPanelLines) / kBlockSize, kRun = kBands * kBlockSize;
#pragma unroll
    for (unsigned first = 0; first < kBlocks * kLines; first += kThreads) {
      const unsigned index = first + threadIdx.x;
      unsigned line = index / kBlocks, block = index % kBlocks;
      if (scales.swizzled) {
        line = line / kRun * kRun + line % kBands * kBlockSize + line % kRun / kBands;
      } else if (scales.plane.col_stride != 1) {
        line = index % kLines, block = index / kLines;
      }
      if (static_cast<int>(line) < tile.rows && static_cast<int>(block * kBlockSize) < tile.cols) {
        *scales.at(tile.layer, tile.row + line, tile.col / kBlockSize + block) = recorded[block][line];
      }
    }
  }

  // Quantises the tile that lies `shift` columns to the right of the block's own.
  template <Element kElement, class Values>
  TW_DEVICE void quantize(Values& values, int64_t shift) const {
    const Output &along_rows = problem_.along_rows, &along_cols = problem_.along_cols;
    Tile tile = data_tile(), padded = tile_;
    tile.col = padded.col += shift;

    // The transposed output waits in registers, since the other may need the shared tile first.
    Codes to_transpose{};
    const auto store = [&](const Codes& codes, const Output& output) {
      if (output.transposed) {
        to_transpose = codes;
      } else {
        store_plain(codes, tile);
      }
    };
    if (along_rows.data.data) {
      float inverses[kPatchRows];
      values.forget_widened();
      uint8_t* record = &shared().row_scales[first_col() / kBlockSize][first_row()];
      agree_on_scales<kElement, 1, kLanesPerRun>(values.row_magnitudes(), record, inverses);
      store(encode_patch<kElement>(values, ocp_only(problem_.format), [&](int row, int) { return inverses[row]; }),
            along_rows);
    }
    if (along_cols.data.data) {
      float inverses[kPatchCols];
      values.forget_widened();
      uint8_t* record = &shared().col_scales[band()][first_col()];
      agree_on_scales<kElement, kLanesAcross, kWarpLanes>(values.column_magnitudes(), record, inverses);
      store(encode_patch<kElement>(values, ocp_only(problem_.format), [&](int, int col) { return inverses[col]; }),
            along_cols);
    }

    const Plane& transposed = job_.transposed;
    if (transposed.data) shared().transposed.put(to_transpose.transposed(), first_col(), first_row());
    __syncthreads();
    if (transposed.data) {
      const Window window = contiguous(transposed, tile.transposed());
      if (kAligned && problem_.extents.rows % 16 == 0) {
        shared().transposed.template store<16, kThreads>(window, true);
      } else {
        shared().transposed.template store<kAnyAlignment, kThreads>(window, true);
      }
    }
    if (along_rows.data.data) store_scales(shared().row_scales, along_rows.scales, padded);
    if (along_cols.data.data) store_scales(shared().col_scales, along_cols.scales, padded.transposed());
  }

  const Job& job_;
  const Quantize& problem_;
  const Tile tile_;
};

template <class Worker>
__global__ void TW_LAUNCH_BOUNDS(Worker::kThreads, Worker::kResident) quantize_kernel(const __grid_constant__ Job job) {
  Worker(job).run();
}

template <Mode kMode>
void launch_quantize(const Job& job, const Plan& plan, Gpu& gpu) {
  const LaunchShape shape = early_launch(gpu, plan.tiles, plan.geometry.threads());
  with_float_element(job.problem.input, [&]<Element kInput>() {
    with_constant<Config::kSmall, Config::kLarge, Config::kAnyLayout>(plan.config, [&]<Config kConfig>() {
      launch<quantize_kernel<TileWorker<kMode, kInput, kConfig>>>(gpu, shape, job);
    });
  });
}

}  // namespace tilewright::mxfp8
