// What the GEMMs with gathered rows and a gate in their epilogue share.
#pragma once

#include "gemm/loader/gathered_sm90.cuh"
#include "kernels/moe/gate_runs.cuh"

namespace tilewright::moe {

using gemm::kTmaTile;
using gemm::Work;
using gemm::WsAccumulator;
using gemm::WsOutput;

template <class T>
using RunOf = RegTile<kDTypeOf<T>, 1, 8>;

struct GatedEpilogue : gemm::WsGatheredGemm {
  static constexpr bool kLongEpilogue = true;
};

// A matrix from some element on, as far as 32-bit offsets reach, which take a third of the instructions.
struct NearbyRows {
  char* corner;
  uint32_t row_stride;
  uint32_t cols;  // of the whole

  TW_DEVICE NearbyRows(const TensorView& matrix, int row, int col, int bytes)
      : corner(as_base_address(matrix.byte_in_row(row, col * bytes))),
        row_stride(matrix.row_stride),
        cols(matrix.cols) {}

  TW_DEVICE char* byte_in_row(uint32_t row, uint32_t byte) const { return corner + (row * row_stride + byte); }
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

template <class R>
TW_DEVICE R staged_run(const char* tma_tile, int line, int unit) {
  return *reinterpret_cast<const R*>(tma_tile + swizzled(line, unit));
}

// Launches Policy<T, whether the gate is interleaved>{the GEMM, rest...}.
template <template <class, bool> class Policy, class Problem, class... Rest>
void launch_gated(const Problem& problem, Gpu& gpu, const Rest&... rest) {
  const gemm::Plan plan = gated_plan(problem, gpu.info);
  const TensorView& values = problem.inputs.values;
  const bool interleaved = problem.gate.gating.interleaved;
  const TensorView weights = interleaved ? problem.weights.transposed() : problem.weights;
  const GatedEpilogue gemm{{{problem.ptr, values, weights, problem.cols(), plan}, problem.inputs}};
  const auto shape = gemm::WsShape::of_gemm(plan, problem.rows(), problem.cols(), problem.ptr.groups(), gpu);
  with_half_dtype(values.dtype, [&]<DType kDType>() {
    with_constant<false, true>(interleaved, [&]<bool kInterleaved>() {
      gemm::launch_ws(Policy<TypeOf<kDType>, kInterleaved>{gemm, rest...}, shape, plan, gpu);
    });
  });
}

}  // namespace tilewright::moe
