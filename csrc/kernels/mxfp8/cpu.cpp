// The family on the CPU. Threads share out tiles, and each tile passes through short loops that the compiler
// vectorises.
#include "kernels/common/cpu.h"

#include <memory>

#include "kernels/mxfp8/layout.h"

namespace tilewright::mxfp8 {
namespace {

constexpr int kTile = Scales::kPanelLines;  // so that no tile is all padding
static_assert(kTile == kRowsPerPartialSum);

// One thread's working space for a tile.
template <DType kInput>
class TileBuffer {
 public:
  TileBuffer(const Quantize& problem, float* partial_sums) : problem_(problem), partial_sums_(partial_sums) {}

  TW_VECTORISED void process(const Tile& padded) {
    tile_ = padded;
    tile_.rows = at_most(problem_.extents.rows - padded.row, kTile);
    tile_.cols = at_most(problem_.extents.cols - padded.col, kTile);
    for (int row = 0; row < tile_.rows; ++row) {
      load(row);
      std::fill(values_[row] + tile_.cols, values_[row] + round_up(tile_.cols, kBlockSize), 0.f);
    }
    if (problem_.mode == Mode::kSums) {
      const int64_t part = tile_.layer * ceil_div(problem_.extents.rows, kTile) + tile_.row / kTile;
      sum_columns(values_, tile_, partial_sums_ + part * problem_.extents.cols + tile_.col);
    }
    if (problem_.along_rows.data.data) quantize_rows(padded);
    if (problem_.along_cols.data.data) quantize_columns(padded);
  }

 private:
  static constexpr int kBytes = element_bytes(kInput), kPitch = kTile + 16;

  void read(const TensorView& view, int row, int64_t first_col, int cols, float* values) const {
    const Window run{view.at(tile_.layer, tile_.row + row, first_col), 0, view.col_stride, 1, cols};
    for_each_element<kBytes>(run, 0, [=](int64_t col, uint32_t bits) { values[col] = widen<kInput>(bits); });
  }

  void load(int row) {
    float* const values = values_[row];
    const int cols = tile_.cols;
    if (problem_.mode < Mode::kGated) return read(problem_.x, row, tile_.col, cols, values);

    // Columns past the inputs' width are the gradient of `up`, and read the inputs from their start again.
    const int64_t width = problem_.x.cols;
    const int first_half = at_most(larger<int64_t>(width - tile_.col, 0), cols);
    const auto read_halves = [&](const TensorView& view, float* to) {
      read(view, row, tile_.col, first_half, to);
      read(view, row, tile_.col + first_half - width, cols - first_half, to + first_half);
    };
    float gate[kTile], up[kTile];
    read_halves(problem_.x, gate);
    read_halves(problem_.up, up);
    if (problem_.mode == Mode::kGatedBackward) read_halves(problem_.grad, values);
    with_gated_unit(problem_.activation, INFINITY, [&](auto unit) {
      if (problem_.mode == Mode::kGated) {
        for (int col = 0; col < cols; ++col) values[col] = unit.forward(gate[col], up[col]);
        return;
      }
      const auto gradients = [&](int col) { return unit.backward(gate[col], up[col], values[col]); };
      for (int col = 0; col < first_half; ++col) values[col] = gradients(col).gate;
      for (int col = first_half; col < cols; ++col) values[col] = gradients(col).up;
    });
  }

  uint32_t magnitude(int row, int col) const { return to_bits(values_[row][col]) & kMagnitudeBits; }

  void quantize_rows(const Tile& padded) {
    const DType format = problem_.format;
    for (int row = 0; row < padded.rows; ++row) {
      for (int first = 0; first < padded.cols; first += kBlockSize) {
        uint32_t scale = 0;
        if (row < tile_.rows && first < tile_.cols) {
          uint32_t largest = 0;
          for (int col = 0; col < kBlockSize; ++col) largest = larger(largest, magnitude(row, first + col));
          const float inverse = inverse_of(scale = problem_.choose_scale(largest));
          for (int col = 0; col < kBlockSize; ++col) {
            codes_[row * kPitch + first + col] = encode_fp8(values_[row][first + col] * inverse, format);
          }
        }
        *problem_.along_rows.scales.at(tile_.layer, tile_.row + row, (tile_.col + first) / kBlockSize) = scale;
      }
    }
    store(problem_.along_rows);
  }

  void quantize_columns(const Tile& padded) {
    const DType format = problem_.format;
    const int cols = tile_.cols;
    for (int first = 0; first < padded.rows; first += kBlockSize) {
      const int end = smaller(first + kBlockSize, tile_.rows);
      uint32_t largest[kTile] = {};
      for (int row = first; row < end; ++row) {
        for (int col = 0; col < cols; ++col) largest[col] = larger(largest[col], magnitude(row, col));
      }
      float inverses[kTile];
      for (int col = 0; col < padded.cols; ++col) {
        const uint32_t scale = problem_.choose_scale(largest[col]);
        *problem_.along_cols.scales.at(tile_.layer, tile_.col + col, (tile_.row + first) / kBlockSize) = scale;
        inverses[col] = inverse_of(scale);
      }
      for (int row = first; row < end; ++row) {
        for (int col = 0; col < cols; ++col)
          codes_[row * kPitch + col] = encode_fp8(values_[row][col] * inverses[col], format);
      }
    }
    store(problem_.along_cols);
  }

  void store(const Output& output) {
    store_tile<1>({codes_, kPitch, 1, tile_.rows, tile_.cols}, tile_, output.data, output.transposed);
  }

  const Quantize& problem_;
  float* partial_sums_;
  Tile tile_;
  float values_[kTile][kTile];
  char codes_[kTile * kPitch];
};

template <DType kOutput>
TW_VECTORISED void dequantize_tile(const Dequantize& problem, const Tile& tile) {
  constexpr int kBytes = element_bytes(kOutput);
  const float* decoded = cpu::decoding_table(problem.data.dtype);
  const int cols = tile.cols;
  float codes[kTile], scales[kTile];
  for (int row = 0; row < tile.rows; ++row) {
    if (!problem.along_cols) {
      for (int first = 0; first < tile.cols; first += kBlockSize) {
        const uint8_t scale = *problem.scales.at(tile.layer, tile.row + row, (tile.col + first) / kBlockSize);
        std::fill_n(scales + first, kBlockSize, value_of(scale));
      }
    } else if (row % kBlockSize == 0) {
      for (int col = 0; col < tile.cols; ++col) {
        scales[col] = value_of(*problem.scales.at(tile.layer, tile.col + col, (tile.row + row) / kBlockSize));
      }
    }
    char* const out = tile.in(problem.out).at(row, 0);
    for_each_element<1>(tile.in(problem.data), row, [&](int64_t col, uint32_t code) { codes[col] = decoded[code]; });
    for (int col = 0; col < cols; ++col)
      bits_at<kBytes>(out + col * kBytes) = scaled_element<kOutput>(codes[col], scales[col]);
  }
}

}  // namespace

void run_on_cpu(const Quantize& given) {
  Quantize problem = given;
  std::vector<float> partial_sums;
  if (!problem.x.empty()) {
    simplify(problem);
    partial_sums.resize(partial_sum_rows(problem) * problem.extents.cols);
    with_float_dtype(problem.x.dtype, [&]<DType kInput>() {
      for_each_tile<kTile>(problem.padded_extents(), [&] {
        auto buffer = std::make_unique<TileBuffer<kInput>>(problem, partial_sums.data());
        return [buffer = std::move(buffer)](const Tile& tile) { buffer->process(tile); };
      });
    });
  }
  add_partial_sums(partial_sums, problem.column_sums);
}

void run_on_cpu(const Dequantize& given) {
  Dequantize problem = given;
  simplify(problem);
  with_float_dtype(problem.out.dtype, [&]<DType kOutput>() {
    for_each_tile<kTile>(problem.data,
                         [&] { return [&](const Tile& tile) { dequantize_tile<kOutput>(problem, tile); }; });
  });
}

}  // namespace tilewright::mxfp8
