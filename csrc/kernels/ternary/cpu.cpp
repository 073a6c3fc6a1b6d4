// Packs and unpacks weights on the CPU.
#include "kernels/ternary/ternary.h"
#include "kernels/ternary/vectors_cpu.h"

namespace tilewright::ternary {
namespace {

template <DType kDType>
void quantize_row(const Quantize& problem, int64_t row) {
  const Packed& out = problem.out;
  const int group = out.format.group;
  for (int64_t first = 0; first < out.cols; first += group) {
    float weights[128];
    uint32_t largest = 0;
    const Window window{problem.weight.at(0, row, first), 0, problem.weight.col_stride, 1, group};
    for_each_element<element_bytes(kDType)>(window, 0, [&](int64_t col, uint32_t bits) {
      weights[col] = widen<kDType>(bits);
      largest = larger(largest, to_bits(weights[col]) & kMagnitudeBits);
    });
    store_element<DType::kFloat16>(out.row(row) + out.scale_offset(first), from_bits(largest));
    const float reciprocal = reciprocal_scale(largest);
    char* const bytes = out.row(row) + out.codes_offset(first);
    for (int byte = 0; byte < group / 4; ++byte) {
      uint32_t codes = 0;
      for (int index = 0; index < 4; ++index) codes |= code_of(weights[4 * byte + index], reciprocal) << 2 * index;
      bytes[byte] = codes;
    }
  }
}

template <DType kDType>
void dequantize_row(const Dequantize& problem, int64_t row) {
  using Words = VectorOf<uint32_t, kHalfwordCodes>::Type;
  using Elements = typename VectorOf<Bits<element_bytes(kDType)>, kHalfwordCodes>::Type;
  const Packed packed = problem.packed;
  char* const source = packed.row(problem.ids[row]);
  char* out = problem.out.at(row, 0);
  for (int64_t col = problem.first_col, end = col + problem.out.cols; col < end;) {
    const float scale = load_element<DType::kFloat16>(source + packed.scale_offset(col));
    Words table, weights;
    for (int lane = 0; lane < kHalfwordCodes; ++lane) table[lane] = narrow<kDType>((lane % 4 - 1) * scale);
    char* codes = source + packed.codes_offset(col);
    for (const int64_t stop = smaller((col | (packed.format.group - 1)) + 1, end); col < stop; col += kHalfwordCodes) {
      look_up(weights, table, (Words{} + packed.codes_at(codes)) >> Words{0, 2, 4, 6, 8, 10, 12, 14});
      const Elements elements = __builtin_convertvector(weights, Elements);
      std::memcpy(out, &elements, sizeof elements);
      out += sizeof elements;
      codes += packed.format.bits;
    }
  }
}

}  // namespace

void run_on_cpu(const Quantize& problem) {
  with_float_dtype(problem.weight.dtype, [&]<DType kDType>() {
    cpu::for_each_row(problem.out.rows, problem.out.cols, [&](int64_t row) { quantize_row<kDType>(problem, row); });
  });
}

// Takes valid ids.
void run_on_cpu(const Dequantize& problem) {
  with_float_dtype(problem.out.dtype, [&]<DType kDType>() {
    cpu::for_each_row(problem.out.rows, problem.out.cols, [&](int64_t row) { dequantize_row<kDType>(problem, row); });
  });
}

}  // namespace tilewright::ternary
