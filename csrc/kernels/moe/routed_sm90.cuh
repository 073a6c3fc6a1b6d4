// What the GEMMs with gathered rows and a gate in their epilogue share.
#pragma once

#include "arch/cp_async_sm80.cuh"
#include "gemm/ws_policies_sm90.cuh"
#include "kernels/moe/gate_runs.cuh"

namespace tilewright::moe {

using gemm::kTmaTile;
using gemm::Work;
using gemm::WsAccumulator;
using gemm::WsCursor;
using gemm::WsOutput;

template <class T>
using RunOf = Run<Number<std::is_same_v<T, Float16> ? DType::kFloat16 : DType::kBFloat16>, 8>;

// Opaque, or the compiler would keep a 64-bit address for each row.
TW_DEVICE const char* token_address(const char* first, uint32_t token, uint32_t row_bytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(token), "r"(row_bytes));
  return first;
}

struct RoutedGemm : gemm::WsSegmentGemm {
  static constexpr gemm::Copied kCopied = gemm::Copied::kRows;
  static constexpr bool kLongEpilogue = true;

  RoutedRows inputs;

  RoutedGemm(const RoutedRows& inputs, const MatrixStack& weights, const gemm::SegmentScheduler& tiles)
      : WsSegmentGemm(TensorMap::of_stack(weights, tiles.ptr.groups, kTmaTile),
                      TensorMap::ragged(inputs.values, kTmaTile), tiles),
        inputs(inputs) {}

  TW_DEVICE bool copies() const { return inputs.tokens; }

  // A thread copies the same 16 bytes of every eighth row.
  template <class Fill>
  TW_DEVICE void copy(const Work& work, int, Fill&& fill) const {
    constexpr int kOwnRows = gemm::kWsRows / 8;
    const int first_row = threadIdx.x % gemm::kCopierThreads / 8, unit = threadIdx.x % 8;
    const uint32_t row_bytes = 2 * inputs.values.row_stride;
    const int* const own_tokens = inputs.tokens + work.first_row + first_row;
    const int rows_left = work.rows - first_row;
    int tokens[kOwnRows];
#pragma unroll
    for (int index = 0; index < kOwnRows; ++index)
      tokens[index] = 8 * index < rows_left ? own_tokens[8 * index] : Sources::kNone;
#pragma unroll 1
    for (int col = 8 * unit; col - 8 * unit < work.k; col += kTmaTile) {
      fill([&](const WsCursor& cursor) {
        const char* const first = computed_here(inputs.values.data + 2 * col);
        const uint32_t to = cursor.row_tma_tile(0) + swizzled(first_row, unit),
                       absent_from = col < work.k ? INT32_MAX : 0;
#pragma unroll
        for (int index = 0; index < kOwnRows; ++index) {
          if ((index == 2 || index % 8 == 0) && 8 * index >= work.rows) break;
          copy_async_if<16>(to + index * 1024, token_address(first, tokens[index], row_bytes),
                            static_cast<uint32_t>(tokens[index]) < absent_from);
        }
      });
    }
  }
};

// Rounds convert(sum, half), then stages a TMA tile of rows at a time and calls body(its first row, its index). The
// loop stays rolled, for the body is long.
template <class T, class Convert, class Body>
TW_DEVICE void for_each_staged_tma_tile(const WsAccumulator& accumulator, int rows, WsOutput<T>& output,
                                        Convert convert, Body&& body) {
  constexpr int kTmaTileWords = WsOutput<T>::kTmaTileWords, kWords = gemm::kWsRows / 4;
  uint32_t words[kWords];
#pragma unroll
  for (int word = 0; word < kWords; word += kTmaTileWords) output.round(accumulator + 2 * word, words + word, convert);
#pragma unroll 1
  for (int row = 0; row < rows; row += kTmaTile) {
    body(row, output.stage(words));
#pragma unroll
    for (int word = kTmaTileWords; word < kWords; ++word) words[word - kTmaTileWords] = words[word];
  }
}

// The tensor cores wait for an epilogue, so the commonest gate has a copy without the clamps.
template <class Body>
TW_DEVICE void with_quickest_unit(Activation activation, float limit, Body&& body) {
  if (activation == Activation::kSilu && limit == INFINITY) return body(GatedUnit<Activation::kSilu, float>(INFINITY));
  with_gated_unit(activation, limit, body);
}

template <class R>
TW_DEVICE typename R::Stored staged_run(const char* tma_tile, int line, int unit) {
  return *reinterpret_cast<const typename R::Stored*>(tma_tile + swizzled(line, unit));
}

// Launches Policy<T>{routed GEMM, rest...}, whose result is `cols` wide.
template <template <class> class Policy, class... Rest>
void launch_routed(const gemm::Offsets& ptr, const RoutedRows& inputs, const MatrixStack& weights, const Matrix& out,
                   int64_t cols, Gpu& gpu, const Rest&... rest) {
  const gemm::Plan plan = gemm_plan(out, cols, ptr.groups, inputs.tokens, gpu.info);
  const RoutedGemm gemm(inputs, weights, {ptr, plan, cols, inputs.values.cols});
  const auto shape = gemm::WsShape::of_gemm(plan, out.rows, cols, ptr.groups, gpu);
  with_constant<gemm::Math::kBFloat16, gemm::Math::kFloat16>(plan.math, [&]<gemm::Math kMath>() {
    gemm::launch_ws(Policy<gemm::ElementOf<kMath>>{gemm, rest...}, shape, plan, gpu);
  });
}

}  // namespace tilewright::moe
