// The mat-vec on the CPU. Each lane of a vector holds neighbouring codes of a group, and shifts them out one by one.
#include "kernels/ternary/ternary.h"
#include "kernels/ternary/vectors_cpu.h"

namespace tilewright::ternary {
namespace {

// So many tokens share each unpacked vector.
constexpr int kTokensAtOnce = 4;

// Converting a scale would take a third of a group's instructions. A model's scales lie in a small part of this table.
const float* scale_table() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = widen<DType::kFloat16>(bits);
    return values;
  }();
  return table.data();
}

template <int kGroup>
struct alignas(64) GroupOfX {
  float values[kGroup];  // in the order in which the lanes yield their codes
};

template <DType kDType, int kGroup, int kLanes>
std::vector<GroupOfX<kGroup>> interleaved_tokens(const Linear& problem) {
  const int64_t groups = problem.packed.groups();
  std::vector<GroupOfX<kGroup>> x(problem.tokens() * groups);
  for (int64_t at = 0; at < std::ssize(x); ++at) {
    char* const first = problem.x.at(0, at / groups, at % groups * kGroup);
    for (int index = 0; index < kGroup; ++index) {
      const int col = index % kLanes * (kGroup / kLanes) + index / kLanes;
      x[at].values[index] = load_element<kDType>(first + col * element_bytes(kDType));
    }
  }
  return x;
}

// Each token's arithmetic is the same for any kTokens.
template <Format kFormat, int kLanes, int kTokens>
void multiply_row(char* row, const GroupOfX<kFormat.group>* x, int64_t groups, float* out) {
  constexpr int kLaneCodes = kFormat.group / kLanes, kChains = 2;
  using Floats = typename VectorOf<float, kLanes>::Type;
  const float* const scales = scale_table();
  Floats table, totals[kTokens] = {};
  for (int lane = 0; lane < kLanes; ++lane) table[lane] = kFormat.bits == 1 ? lane % 2 * 2 - 1 : lane % 4 - 1;
  for (int64_t group = 0; group < groups; ++group, row += kFormat.group_bytes()) {
    typename VectorOf<Bits<kLaneCodes * kFormat.bits / 8>, kLanes>::Type stored;
    std::memcpy(&stored, row + 2, sizeof stored);
    const auto codes = __builtin_convertvector(stored, typename VectorOf<uint32_t, kLanes>::Type);
    Floats sums[kTokens][kChains] = {}, levels, values;
#pragma GCC unroll 16
    for (int index = 0; index < kLaneCodes; ++index) {
      look_up(levels, table, codes >> kFormat.bits * index);
#pragma GCC unroll 4
      for (int token = 0; token < kTokens; ++token) {
        std::memcpy(&values, x[token * groups + group].values + index * kLanes, sizeof values);
        sums[token][index % kChains] += levels * values;
      }
    }
    const float scale = scales[bits_at<2>(row)];
#pragma GCC unroll 4
    for (int token = 0; token < kTokens; ++token) totals[token] += (sums[token][0] + sums[token][1]) * scale;
  }
  for (int token = 0; token < kTokens; ++token) {
    out[token] = 0;
    for (int lane = 0; lane < kLanes; ++lane) out[token] += totals[token][lane];
  }
}

template <Format kFormat, int kLanes>
void multiply_tokens(char* row, const GroupOfX<kFormat.group>* x, int64_t groups, int tokens, float* out) {
  if (tokens == kTokensAtOnce) return multiply_row<kFormat, kLanes, kTokensAtOnce>(row, x, groups, out);
  for (int token = 0; token < tokens; ++token)
    multiply_row<kFormat, kLanes, 1>(row, x + token * groups, groups, out + token);
}

// `multiply` is multiply_tokens, compiled for this CPU.
template <Format kFormat, int kLanes, class Multiply>
void run(const Linear& problem, Multiply multiply) {
  const Packed& packed = problem.packed;
  with_float_dtype(problem.x.dtype, [&]<DType kDType>() {
    const auto x = interleaved_tokens<kDType, kFormat.group, kLanes>(problem);
    cpu::for_each_row(packed.rows, packed.cols * problem.tokens(), [&](int64_t row) {
      for (int64_t first = 0; first < problem.tokens(); first += kTokensAtOnce) {
        const int tokens = at_most(problem.tokens() - first, kTokensAtOnce);
        float sums[kTokensAtOnce];
        multiply(packed.row(row), &x[first * packed.groups()], packed.groups(), tokens, sums);
        for (int token = 0; token < tokens; ++token) {
          store_element<kDType>(problem.out_at(first + token, row, element_bytes(kDType)),
                                sums[token] + problem.bias_of<kDType>(row));
        }
      }
    });
  });
}

#if defined(__x86_64__)
template <Format kFormat>
[[gnu::target("avx2,fma"), gnu::flatten]] void multiply_with_avx2(char* row, const GroupOfX<kFormat.group>* x,
                                                                  int64_t groups, int tokens, float* out) {
  multiply_tokens<kFormat, 8>(row, x, groups, tokens, out);
}

template <Format kFormat>
[[gnu::target("avx512f,fma"), gnu::flatten]] void multiply_with_avx512(char* row, const GroupOfX<128>* x,
                                                                       int64_t groups, int tokens, float* out) {
  multiply_tokens<kFormat, 16>(row, x, groups, tokens, out);
}
#endif

}  // namespace

void run_on_cpu(const Linear& problem) {
  with_format(problem.packed.format, [&]<Format kFormat>() {
#if defined(__x86_64__)
    if constexpr (kFormat.group == 128) {
      if (__builtin_cpu_supports("avx512f")) return run<kFormat, 16>(problem, multiply_with_avx512<kFormat>);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      return run<kFormat, 8>(problem, multiply_with_avx2<kFormat>);
#endif
    run<kFormat, 8>(problem, multiply_tokens<kFormat, 8>);
  });
}

}  // namespace tilewright::ternary
