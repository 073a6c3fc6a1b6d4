// wgmma: a warpgroup's asynchronous 64 x N tile over 32 bytes of K. For T = float the operands are
// TF32, for uint8_t E4M3, and for E5M2Code E5M2.
//
// Thread t holds rows 16 * (t / 32) + t % 32 / 4 + 8 * h and columns 8 * j + 2 * (t % 4) + e of the accumulator, in
// element 4 * j + 2 * h + e.
#pragma once

// Every N that is a multiple of 8.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cute/layout.hpp>

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "arch/conversions.cuh"

namespace tilewright {

// An operand in swizzled 128-byte lines. The lines run along K or, if kTransposed (16-bit types
// only), along the other dimension, in TMA tiles 64 wide that are `tma_tile_bytes` apart.
template <bool kTransposed>
struct SharedOperand {
  uint32_t low_word;

  TW_DEVICE explicit SharedOperand(uint32_t address, uint32_t tma_tile_bytes = 8192)
      : low_word((address & 0x3ffff) / 16 | tma_tile_bytes / 16 << 16) {}

  TW_DEVICE SharedOperand shifted(uint32_t bytes) const {
    SharedOperand other = *this;
    other.low_word += bytes / 16;
    return other;
  }

  // The descriptor for the `step`th 32 bytes of K.
  TW_DEVICE uint64_t at(int step) const {
    constexpr uint64_t kEightLines = 1024 / 16, kSwizzle128 = 1;
    return (low_word + step * (kTransposed ? 16 * 128 : 32) / 16) | kEightLines << 32 | kSwizzle128 << 62;
  }
};

enum class E5M2Code : uint8_t {};

namespace detail {

cute::half_t cute_type(Float16);
cute::bfloat16_t cute_type(BFloat16);
cute::tfloat32_t cute_type(float);
cute::float_e4m3_t cute_type(uint8_t);
cute::float_e5m2_t cute_type(E5M2Code);

template <class T>
using CuteType = decltype(cute_type(T{}));

template <class T, int kCols>
using WgmmaShape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<32 / sizeof(T)>>;

template <bool kTransposed>
inline constexpr auto kMajor = kTransposed ? cute::SM90::GMMA::Major::MN : cute::SM90::GMMA::Major::K;

template <class Atom, int... kIndex, class... Operands>
TW_DEVICE void issue(std::integer_sequence<int, kIndex...>, float* accumulator, bool accumulate, Operands... operands) {
  Atom::fma(operands..., accumulator[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(accumulate));
}

}  // namespace detail

// Uses the first kCols / 2 elements of `accumulator`.
template <class T, int kCols, class TypeOfB = T, bool kTransposedA, bool kTransposedB>
TW_DEVICE void wgmma(float* accumulator, SharedOperand<kTransposedA> a, SharedOperand<kTransposedB> b, int step,
                     bool accumulate) {
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<detail::CuteType<T>, detail::CuteType<TypeOfB>, float,
                                                         detail::WgmmaShape<T, kCols>, detail::kMajor<kTransposedA>,
                                                         detail::kMajor<kTransposedB>>());
  detail::issue<Atom>(std::make_integer_sequence<int, kCols / 2>{}, accumulator, accumulate, a.at(step), b.at(step));
}

// The same with A in registers, laid out as for warp_mma.
template <class T, int kCols, bool kTransposedB>
TW_DEVICE void wgmma(float* accumulator, const uint32_t (&a)[4], SharedOperand<kTransposedB> b, int step,
                     bool accumulate) {
  using Atom = decltype(cute::SM90::GMMA::rs_op_selector<detail::CuteType<T>, detail::CuteType<T>, float,
                                                         detail::WgmmaShape<T, kCols>, detail::kMajor<false>,
                                                         detail::kMajor<kTransposedB>>());
  detail::issue<Atom>(std::make_integer_sequence<int, kCols / 2>{}, accumulator, accumulate, a[0], a[1], a[2], a[3],
                      b.at(step));
}

TW_DEVICE void wgmma_begin() { cute::warpgroup_arrive(); }
TW_DEVICE void wgmma_commit() { cute::warpgroup_commit_batch(); }

template <int kPending>
TW_DEVICE void wgmma_wait() {
  cute::warpgroup_wait<kPending>();
}

// Stops the compiler from moving uses of these registers across the asynchronous instructions around them.
template <int kCount, class Register>
TW_DEVICE void pin_registers(Register* registers) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) cute::warpgroup_fence_operand(registers[index]);
}

// Stores this thread's accumulator to rows `row` and `row + row_gap` of `out`, as far as it reaches. Its rows hold
// whole pairs.
template <class Out, int kCols>
TW_DEVICE void store_accumulator(const float (&accumulator)[kCols / 2], const TensorView& out, int row, int row_gap) {
  const int col = threadIdx.x % 4 * 2, cols_left = at_most(out.cols, kCols) - col;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (row + half * row_gap >= out.rows) continue;
    auto* const line = reinterpret_cast<Vector<Out, 2>*>(&element<Out>(out, row + half * row_gap, col));
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      if (8 * j < cols_left)
        line[4 * j] = {static_cast<Out>(accumulator[4 * j + 2 * half]),
                       static_cast<Out>(accumulator[4 * j + 2 * half + 1])};
    }
  }
}

// The counterpart of load_matrices<false>.
TW_DEVICE void store_matrices(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The counterpart of load_matrices<true>.
TW_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace tilewright
