// Packs, unpacks and pads weights. Each thread takes the eight of one halfword, or pads eight halfwords.
#include "kernels/ternary/launchers.cuh"
#include "tile/reg_tile.cuh"

namespace tilewright::ternary {
namespace {

constexpr int kThreads = 256;

struct Halfword {
  int64_t row;
  int64_t col;
};

TW_DEVICE Halfword place_of_thread(int64_t cols) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint32_t halfwords = cols / kHalfwordCodes;
  const uint64_t row = index >> 32 ? index / halfwords : static_cast<uint32_t>(index) / halfwords;
  return {static_cast<int64_t>(row), static_cast<int64_t>(index - row * halfwords) * kHalfwordCodes};
}

LaunchShape shape_for(int64_t rows, int64_t cols) {
  return pdl_launch(ceil_div(rows * (cols / kHalfwordCodes), kThreads), kThreads);
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const Quantize problem, bool aligned) {
  const Packed& out = problem.out;
  const auto [row, col] = place_of_thread(out.cols);
  pdl_launch_dependents();
  pdl_wait();

  using Elements = RegTile<kDType, 1, 8>;
  char* const first = problem.weight.at(0, row, col);
  const int count = row < out.rows ? kHalfwordCodes : 0;
  const Vector<float, 8> weights =
      (aligned ? Elements::template load_run<true>(first, 0, count)
               : Elements::template load_run<false>(first, problem.weight.col_stride, count))
          .widened();
  uint32_t largest = 0;
  for (const float weight : weights.values) largest = larger(largest, to_bits(weight) & kMagnitudeBits);
  largest = max_over_lanes(largest, out.format.group / kHalfwordCodes);
  if (count == 0) return;

  const float reciprocal = reciprocal_scale(largest);
  uint32_t codes = 0;
#pragma unroll
  for (int index = 0; index < kHalfwordCodes; ++index) codes |= code_of(weights[index], reciprocal) << 2 * index;
  bits_at<2>(out.row(row) + out.codes_offset(col)) = codes;
  if ((col & (out.format.group - 1)) == 0)
    store_element<DType::kFloat16>(out.row(row) + out.scale_offset(col), from_bits(largest));
}

// A thread takes the same columns of so many rows, which keeps enough loads in flight.
constexpr int kRowsPerThread = 4;

template <DType kDType>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const Dequantize problem) {
  const Packed& packed = problem.packed;
  const auto [band, col] = place_of_thread(problem.out.cols);
  const int64_t first_row = band * kRowsPerThread;
  const int rows = at_most(problem.out.rows - first_row, kRowsPerThread);
  pdl_launch_dependents();
  pdl_wait();

  uint32_t scales[kRowsPerThread], codes[kRowsPerThread] = {};
#pragma unroll
  for (int row = 0; row < kRowsPerThread; ++row) {
    scales[row] = 0x7fff;  // NaN
    if (const int64_t id = row < rows ? problem.ids[first_row + row] : -1; id >= 0 && id < packed.rows) {
      scales[row] = bits_at<2>(packed.row(id) + packed.scale_offset(problem.first_col + col));
      codes[row] = packed.codes_at(packed.row(id) + packed.codes_offset(problem.first_col + col));
    }
  }
#pragma unroll
  for (int row = 0; row < kRowsPerThread; ++row) {
    const float scale = widen<DType::kFloat16>(scales[row]);
    Vector<float, 8> weights;
#pragma unroll
    for (int index = 0; index < kHalfwordCodes; ++index) weights[index] = level_of(codes[row], index) * scale;
    char* const out = problem.out.byte_in_row(first_row + row, col * element_bytes(kDType));
    RegTile<kDType, 1, 8>::nearest(weights).template store_run<true>(out, rows - row);
  }
}

__global__ void __launch_bounds__(kThreads) pad_kernel(const Packed packed, const Packed out) {
  const auto [row, halfword] = place_of_thread(out.row_stride / 2);
  pdl_launch_dependents();
  pdl_wait();
  if (row >= packed.rows) return;
  RegTile<dtype_of_size(2), 1, 8> patch;
  patch.load<kAnyAlignment>({packed.row(row) + 2 * halfword, 0, 2, 1, int(packed.row_bytes() / 2 - halfword)});
  store_words<16>(out.row(row) + 2 * halfword, patch.words[0]);
}

}  // namespace

Packed padded_copy(const Packed& packed, Gpu& gpu) {
  const int64_t stride = padded_row_bytes(packed);
  const Packed out{static_cast<char*>(gpu.scratch(packed.rows * stride)), stride, packed.rows, packed.cols,
                   packed.format};
  launch<pad_kernel>(gpu, shape_for(packed.rows, stride / 2), packed, out);
  return out;
}

void run_on_gpu(const Quantize& problem, Gpu& gpu) {
  const Packed& out = problem.out;
  const bool aligned = problem.weight.alignment() >= 16;
  with_float_dtype(problem.weight.dtype, [&]<DType kDType>() {
    launch<quantize_kernel<kDType>>(gpu, shape_for(out.rows, out.cols), problem, aligned);
  });
}

void run_on_gpu(const Dequantize& problem, Gpu& gpu) {
  with_float_dtype(problem.out.dtype, [&]<DType kDType>() {
    launch<dequantize_kernel<kDType>>(gpu, shape_for(ceil_div(problem.out.rows, kRowsPerThread), problem.out.cols),
                                      problem);
  });
}

}  // namespace tilewright::ternary
