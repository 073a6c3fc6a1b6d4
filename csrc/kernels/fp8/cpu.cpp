// The family on the CPU. Threads share out tiles, and each tile passes through short loops that the compiler
// vectorises: widen, reduce, encode, store.
#include "kernels/common/cpu.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "kernels/fp8/layout.h"

namespace tilewright::fp8 {
namespace {

constexpr int kTile = kBlockSize;

template <class T>
void raise_to(T& shared, T value) {
  std::atomic_ref<T> maximum(shared);
  for (T seen = maximum.load(); seen < value && !maximum.compare_exchange_weak(seen, value);) {
  }
}

// One thread's working space for a tile.
template <DType kInput>
class TileBuffer {
 public:
  TileBuffer(const Options& options, const Operands& operands) : options_(options), operands_(operands) {}

  TW_VECTORISED void process(const Tile& tile) {
    tile_ = tile;
    if (options_.mode == Mode::kMove) {
      // Through the buffer, whose columns do not evict each other from the cache.
      copy_window<kBytes>(tile.in(operands_.x), buffered<kBytes>());
      store<kBytes>(operands_.out, false);
      store<kBytes>(operands_.out_t, true);
    } else if constexpr (kInput != DType::kByte) {
      load();
      options_.mode == Mode::kBlocks ? cast_blocks() : cast();
    }
  }

 private:
  static constexpr int kBytes = element_bytes(kInput), kPitch = kTile + 16;

  template <int kSize>
  Window buffered() {
    return {bytes_, kPitch * kSize, kSize, tile_.rows, tile_.cols};
  }

  template <int kSize>
  void store(const TensorView& view, bool transposed) {
    if (view.data) store_tile<kSize>(buffered<kSize>(), tile_, view, transposed);
  }

  void load() {
    for (int row = 0; row < tile_.rows; ++row) {
      float* values = values_[row];
      for_each_element<kBytes>(tile_.in(operands_.x), row,
                               [=](int64_t col, uint32_t bits) { values[col] = widen<kInput>(bits); });
      if (options_.infinity_is_nan) {
        for (int col = 0, cols = tile_.cols; col < cols; ++col) values[col] += 0 * values[col];
      }
      if (options_.mode != Mode::kActivationSums) continue;
      with_activation(options_.activation, [&]<Activation kActivation>() {
        for_each_element<kBytes>(tile_.in(options_.activation_input), row, [=](int64_t col, uint32_t bits) {
          values[col] = activation_gradient<kActivation>(values[col], widen<kInput>(bits));
        });
      });
    }
  }

  template <class ScaleOf>
  void encode(ScaleOf scale_of) {
    const DType format = options_.format;
    const int rows = tile_.rows, cols = tile_.cols;
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        bytes_[row * kPitch + col] = encode_fp8(values_[row][col] * scale_of(row, col), format);
      }
    }
  }

  void cast() {
    const int rows = tile_.rows, cols = tile_.cols;
    if (operands_.amax) {
      int largest = 0;
      for (int row = 0; row < rows; ++row) {
        for (int col = 0; col < cols; ++col) {
          const int bits = to_bits(values_[row][col]) & kMagnitudeBits;
          largest = larger(largest, bits & -(bits <= int{kInfinityBits}));
        }
      }
      raise_to(*reinterpret_cast<int*>(operands_.amax), largest);
    }
    if (has_column_sums(options_.mode)) {
      sum_columns(values_, tile_, options_.partial_sums + tile_.row / kTile * operands_.x.cols + tile_.col);
    }
    if (!operands_.scale) return;
    encode([scale = *operands_.scale](int, int) { return scale; });
    store<1>(operands_.out, false);
    store<1>(operands_.out_t, true);
  }

  // Turns the amax of each line's part of the tile into the scale of its block. False on the pass that only searches.
  bool find_scales(const uint32_t* maxima, const Tile& tile, int64_t lines, const BlockScales& record, float* scales) {
    const Block block = options_.block;
    const uint32_t whole_tile = *std::max_element(maxima, maxima + tile.rows);
    for (int line = 0; line < tile.rows; ++line) {
      const int64_t index = tile.layer * lines + tile.row + line;
      if (block == Block::kLineSearch) {
        raise_to(record.maxima[index], maxima[line]);
        continue;
      }
      const uint32_t bits = block == Block::kLine  ? record.maxima[index]
                            : block == Block::kRun ? maxima[line]
                                                   : whole_tile;
      store_block_scale(record, block, tile, line, scales[line] = options_.rule.of_block(bits));
    }
    return block != Block::kLineSearch;
  }

  void cast_blocks() {
    const int rows = tile_.rows, cols = tile_.cols;
    uint32_t of_rows[kTile] = {}, of_cols[kTile] = {};
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        const uint32_t bits = to_bits(values_[row][col]) & kMagnitudeBits;
        of_rows[row] = larger(of_rows[row], bits);
        of_cols[col] = larger(of_cols[col], bits);
      }
    }
    float scales[kTile];
    if (operands_.out.data && find_scales(of_rows, tile_, operands_.x.rows, options_.scales, scales)) {
      encode([&](int row, int) { return scales[row]; });
      store<1>(operands_.out, false);
    }
    if (operands_.out_t.data && find_scales(of_cols, tile_.transposed(), operands_.x.cols, options_.scales_t, scales)) {
      encode([&](int, int col) { return scales[col]; });
      store<1>(operands_.out_t, true);
    }
  }

  const Options& options_;
  const Operands& operands_;
  Tile tile_;
  float values_[kTile][kTile];
  alignas(16) char bytes_[kTile * kPitch * kBytes];
};

void process_tiles(const Options& options, const Operands& operands) {
  with_tile_dtype(options.input, [&]<DType kInput>() {
    for_each_tile<kTile>(operands.x, [&] {
      auto buffer = std::make_unique<TileBuffer<kInput>>(options, operands);
      return [buffer = std::move(buffer)](const Tile& tile) { buffer->process(tile); };
    });
  });
}

template <DType kOutput>
TW_VECTORISED void dequantize_run(const Window& codes, DType format, float scale_inv, char* out) {
  constexpr int kBytes = element_bytes(kOutput);
  const float* decoded = cpu::decoding_table(format);
  float values[kBlockSize];
  for_each_element<1>(codes, 0, [&](int64_t col, uint32_t code) { values[col] = decoded[code]; });
  for (int col = 0, cols = codes.cols; col < cols; ++col)
    store_element<kOutput>(out + col * kBytes, values[col] * scale_inv);
}

}  // namespace

void run_on_cpu(const Cast& problem) {
  Options options = problem.options;
  Operands operands = problem.operands;
  if (options.noop && *options.noop == 1) return;
  orient(options, operands);
  std::vector<float> partial_sums;
  std::vector<uint32_t> maxima;
  if (has_column_sums(options.mode)) {
    partial_sums.resize(ceil_div(operands.x.rows, kTile) * operands.x.cols);
    options.partial_sums = partial_sums.data();
  } else if (options.mode == Mode::kBlocks && options.block == Block::kLine && operands.x.rows * operands.x.cols > 0) {
    maxima.resize(operands.x.layers * (operands.x.rows + operands.x.cols));
    options.scales.maxima = maxima.data();
    options.scales_t.maxima = maxima.data() + operands.x.layers * operands.x.rows;
    Options search = options;
    search.block = Block::kLineSearch;
    process_tiles(search, operands);
  }
  process_tiles(options, operands);
  add_partial_sums(partial_sums, problem.column_sums);
}

void run_on_cpu(const CastBatch& problem) {
  for (const Operands& operands : problem.operands) run_on_cpu(Cast{problem.options, operands});
}

void run_on_cpu(const Dequantize& problem) {
  const int64_t runs_per_row = ceil_div(problem.data.cols, kBlockSize);
  with_float_dtype(problem.out.dtype, [&]<DType kOutput>() {
    const auto convert = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t line = index / runs_per_row, col = index % runs_per_row * kBlockSize;
        const int64_t layer = line / problem.data.rows, row = line % problem.data.rows;
        dequantize_run<kOutput>(
            {problem.data.at(layer, row, col), 0, problem.data.col_stride, 1,
             at_most(problem.data.cols - col, kBlockSize)},
            problem.data.dtype,
            element<float>(problem.scale_inv, layer, row >> problem.row_shift, col >> problem.col_shift),
            problem.out.data + (line * problem.data.cols + col) * element_bytes(kOutput));
      }
    };
    cpu::parallel_for(problem.data.layers * problem.data.rows * runs_per_row, kElementsPerTask / kBlockSize, convert);
  });
}

void run_on_cpu(const ScalesFromAmax& problem) {
  cpu::for_each_row(problem.count(), 1, [&](int64_t index) { problem.compute(index); });
}

void run_on_cpu(const ScaleChoice& problem) { problem.compute(); }

void run_on_cpu(const ScaleUpdate& problem) {
  for (const ScalingState& state : problem.states) {
    for (int index = 0; index < state.count; ++index) {
      float entry = std::exchange(state.amax[index], 0);
      if (!is_positive_and_finite(entry)) continue;
      uint32_t largest = 0;
      for (int age = 0; age < state.history_length; ++age) {
        largest = larger(largest, to_bits(entry) & kMagnitudeBits);
        std::swap(entry, state.history(index)[age]);
      }
      state.set_scale(index, largest, problem.rule);
    }
  }
}

}  // namespace tilewright::fp8
