// The CPU's GEMM whose rows keep their bits. ATen's chooses its order of summation by the number of rows.
//
// Every output is the same chain of operations: for each k-tile, one fused multiply-add per vector lane and step, then
// the sum of the lanes.
#include <memory>

#include "gemm/problem.h"
#include "runtime/cpu.h"

#if defined(__x86_64__)
#define TW_WITH_FMA __attribute__((target_clones("fma", "default"), flatten))
#else
#define TW_WITH_FMA
#endif

namespace tilewright::gemm {
namespace {

constexpr int kTileRows = 96, kTileCols = 64, kTileK = 512;
// Twelve accumulators, with their operands, fill sixteen vector registers.
constexpr int kRegisterRows = 3, kRegisterCols = 4;

template <DType kDType>
class TileBuffer {
 public:
  TW_WITH_FMA void multiply(const Gemm& tile) {
    const int rows = tile.out.rows, cols = tile.out.cols;
    std::fill_n(accumulator_[0], rows * kTileCols, 0);
    for (int64_t first = 0; first < tile.a.cols; first += kTileK) {
      const int k = at_most(tile.a.cols - first, kTileK);
      widen_lines(a_, tile.a.slice_cols(first, k));
      for (int col = 0; col < cols; col += kRegisterCols) {
        widen_lines(b_, tile.b.transposed().slice_rows(col, smaller(cols - col, kRegisterCols)).slice_cols(first, k));
        int row = 0;
        for (; row + kRegisterRows <= rows; row += kRegisterRows) add_products<kRegisterRows>(row, col, k);
        for (; row < rows; ++row) add_products<1>(row, col, k);
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        const Real bias = tile.bias.data ? load_element<kDType>(tile.bias.at(0, col)) : 0;
        store_element<kDType>(tile.out.at(row, col), accumulator_[row][col] + bias);
      }
    }
  }

 private:
  using Real = RealOf<kDType>;
  static constexpr int kBytes = element_bytes(kDType), kLanes = 32 / sizeof(Real);
  using Line = Real[kTileK + 2 * kLanes];  // padded, or all lines would share the same sets of the cache

  static void widen_lines(Line* lines, const TensorView& view) {
    const int k = view.cols;
    for (int row = 0; row < view.rows; ++row) {
      Real* const __restrict line = lines[row];
      char* const first = view.at(row, 0);
      if (view.has_contiguous_rows()) {
        for (int index = 0; index < k; ++index) line[index] = load_element<kDType>(first + index * kBytes);
      } else {
        for (int index = 0; index < k; ++index) line[index] = load_element<kDType>(view.at(row, index));
      }
      std::fill(line + k, line + round_up(k, kLanes), 0);
    }
  }

  template <int kRows>
  void add_products(int row, int col, int k) {
    using Lanes [[gnu::vector_size(32)]] = Real;
    Lanes sums[kRows][kRegisterCols] = {};
    for (int first = 0; first < k; first += kLanes) {
#pragma GCC unroll 12
      for (int index = 0; index < kRows * kRegisterCols; ++index) {
        const Real *a = a_[row + index % kRows] + first, *b = b_[index / kRows] + first;
        Lanes &sum = sums[index % kRows][index / kRows], next;
#pragma GCC unroll 8
        for (int lane = 0; lane < kLanes; ++lane) next[lane] = std::fma(a[lane], b[lane], sum[lane]);
        sum = next;
      }
    }
#pragma GCC unroll 12
    for (int index = 0; index < kRows * kRegisterCols; ++index) {
      const Lanes sum = sums[index / kRegisterCols][index % kRegisterCols];
      Real total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
      accumulator_[row + index / kRegisterCols][col + index % kRegisterCols] += total;
    }
  }

  alignas(32) Line a_[kTileRows];
  alignas(32) Line b_[kRegisterCols] = {};
  Real accumulator_[kTileRows][kTileCols];
};

}  // namespace

void run_on_cpu(const BatchInvariantGemm& problem) {
  const TensorView& out = problem.out;
  if (out.rows == 0) return;
  const int64_t col_tiles = ceil_div(out.cols, kTileCols), tiles = ceil_div(out.rows, kTileRows) * col_tiles;
  const int64_t work = at_most(out.rows, kTileRows) * kTileCols * larger<int64_t>(problem.inputs.cols, 1);
  with_real_dtype(out.dtype, [&]<DType kDType>() {
    cpu::parallel_for(tiles, ceil_div(4 * cpu::kElementsPerTask, work), [&](int64_t begin, int64_t end) {
      const std::unique_ptr<TileBuffer<kDType>> buffer(new TileBuffer<kDType>);
      for (int64_t index = begin; index < end; ++index) {
        const int64_t row = index / col_tiles * kTileRows, col = index % col_tiles * kTileCols;
        const int rows = at_most(out.rows - row, kTileRows), cols = at_most(out.cols - col, kTileCols);
        buffer->multiply({problem.inputs.slice_rows(row, rows), problem.weights.slice_cols(col, cols),
                          problem.bias.slice_cols(col, cols), out.slice_rows(row, rows).slice_cols(col, cols)});
      }
    });
  });
}

}  // namespace tilewright::gemm
