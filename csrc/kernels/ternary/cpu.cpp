// The CPU path. Threads take rows.
#include "kernels/common/cpu.h"

#include "kernels/ternary/ternary.h"

namespace tilewright::ternary {
namespace {

template <class Body>
void for_each_row(int64_t rows, int64_t work_per_row, Body&& body) {
  if (work_per_row == 0) return;
  cpu::parallel_for(rows, ceil_div(kElementsPerTask, work_per_row), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

template <Element kElement>
TW_VECTORISED void quantize_row(const Quantize& problem, int64_t row) {
  const Packed& out = problem.out;
  const int group = out.group;
  for (int64_t first = 0; first < out.cols; first += group) {
    float weights[128];
    uint32_t largest = 0;
    const Window window{problem.weight.at(0, row, first), 0, problem.weight.col_stride, 1, group};
    for_each_element<element_bytes(kElement)>(window, 0, [&](int64_t col, uint32_t bits) {
      weights[col] = widen<kElement>(bits);
      largest = larger(largest, to_bits(weights[col]) & kMagnitudeBits);
    });
    store_element<Element::kFloat16>(out.row(row) + out.scale_offset(first), from_bits(largest));
    const float reciprocal = reciprocal_scale(largest);
    char* const bytes = out.row(row) + out.codes_offset(first);
    for (int byte = 0; byte < group / 4; ++byte) {
      uint32_t codes = 0;
      for (int index = 0; index < 4; ++index) codes |= code_of(weights[4 * byte + index], reciprocal) << 2 * index;
      bytes[byte] = codes;
    }
  }
}

// A vector register: each lane has one word of a group's codes, or the eight weights of a halfword.
template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};

// Replaces `values` with the entries of `table` that the two lowest bits of each lane of `codes` name.
template <class Values, class Words>
void look_up(Values& values, const Values& table, const Words& codes) {
#if defined(__clang__)
  for (size_t lane = 0; lane < sizeof(Words) / 4; ++lane) values[lane] = table[codes[lane] & 3];
#else
  values = __builtin_shuffle(table, codes);
#endif
}

template <Element kElement>
TW_VECTORISED void dequantize_row(const Dequantize& problem, int64_t row) {
  using Words = VectorOf<uint32_t, kHalfwordCodes>::Type;
  using Elements = typename VectorOf<typename Unsigned<element_bytes(kElement)>::Type, kHalfwordCodes>::Type;
  const Packed packed = problem.packed;
  char* const source = packed.row(problem.ids[row]);
  char* out = problem.out + row * problem.cols * element_bytes(kElement);
  for (int64_t col = problem.first_col, end = col + problem.cols; col < end;) {
    const float scale = load_element<Element::kFloat16>(source + packed.scale_offset(col));
    Words table, weights;
    for (int lane = 0; lane < kHalfwordCodes; ++lane) table[lane] = narrow<kElement>((lane % 4 - 1) * scale);
    char* codes = source + packed.codes_offset(col);
    for (const int64_t stop = smaller((col | (packed.group - 1)) + 1, end); col < stop; col += kHalfwordCodes) {
      look_up(weights, table, (Words{} + bits_at<2>(codes)) >> Words{0, 2, 4, 6, 8, 10, 12, 14});
      const Elements elements = __builtin_convertvector(weights, Elements);
      std::memcpy(out, &elements, sizeof elements);
      out += sizeof elements;
      codes += 2;
    }
  }
}

constexpr int kWordCodes = 16;

// The tokens in fp32, each group in the order in which shifting its words yields the codes.
template <Element kElement>
std::vector<float> interleaved_tokens(const Linear& problem) {
  const int64_t cols = problem.packed.cols;
  const int group = problem.packed.group, words = group / kWordCodes;
  std::vector<float> values(problem.tokens * cols);
  float* next = values.data();
  for (int64_t token = 0; token < problem.tokens; ++token) {
    for (int64_t first = 0; first < cols; first += group) {
      for (int index = 0; index < kWordCodes; ++index) {
        for (int word = 0; word < words; ++word) {
          *next++ = load_element<kElement>(problem.x.at(0, token, first + word * kWordCodes + index));
        }
      }
    }
  }
  return values;
}

template <int kGroup>
TW_VECTORISED float dot(char* row, const float* x, int64_t groups) {
  constexpr int kLanes = kGroup / kWordCodes, kChains = 4;
  using Floats = typename VectorOf<float, kLanes>::Type;
  Floats table, total = {};
  for (int lane = 0; lane < kLanes; ++lane) table[lane] = lane % 4 - 1;
  for (; groups > 0; --groups, row += group_bytes(kGroup), x += kGroup) {
    typename VectorOf<uint32_t, kLanes>::Type codes;
    std::memcpy(&codes, row + 2, sizeof codes);
    Floats sums[kChains], levels, values;
#pragma GCC unroll 16
    for (int index = 0; index < kWordCodes; ++index) {
      look_up(levels, table, codes >> 2 * index);
      std::memcpy(&values, x + index * kLanes, sizeof values);
      sums[index % kChains] = index < kChains ? levels * values : sums[index % kChains] + levels * values;
    }
    total += ((sums[0] + sums[1]) + (sums[2] + sums[3])) * load_element<Element::kFloat16>(row);
  }
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
  return sum;
}

}  // namespace

void run_on_cpu(const Quantize& problem) {
  with_float_element(problem.element, [&]<Element kElement>() {
    for_each_row(problem.out.rows, problem.out.cols, [&](int64_t row) { quantize_row<kElement>(problem, row); });
  });
}

// Takes valid ids.
void run_on_cpu(const Dequantize& problem) {
  with_float_element(problem.element, [&]<Element kElement>() {
    for_each_row(problem.rows, problem.cols, [&](int64_t row) { dequantize_row<kElement>(problem, row); });
  });
}

void run_on_cpu(const Linear& problem) {
  const Packed& packed = problem.packed;
  const auto dot_of_group = packed.group == 64 ? dot<64> : dot<128>;
  with_float_element(problem.element, [&]<Element kElement>() {
    const std::vector<float> x = interleaved_tokens<kElement>(problem);
    for_each_row(packed.rows, packed.cols * problem.tokens, [&](int64_t row) {
      for (int64_t token = 0; token < problem.tokens; ++token) {
        const float sum = dot_of_group(packed.row(row), x.data() + token * packed.cols, packed.groups());
        store_element<kElement>(problem.out_at(token, row, element_bytes(kElement)),
                                sum + problem.bias_of<kElement>(row));
      }
    });
  });
}

}  // namespace tilewright::ternary
