// A warp's MMA on two matrices of 16 lines in shared memory: accumulator[i][j] += dot(a[i], b[j]). It uses AMD's MFMA
// or WMMA where they have the type, and scalar FMAs elsewhere. Each lane holds some rows of column lane % 16.
#pragma once

#include "arch/conversions.cuh"
#include "arch/shuffle.cuh"

namespace tilewright {

inline constexpr int kFragmentLines = 16;

TW_DEVICE int fragment_col() { return threadIdx.x % kFragmentLines; }
TW_DEVICE int fragment_quarter() { return threadIdx.x % kWarpLanes / kFragmentLines; }

// In each of these, line_at(i) points to kTileK elements of line i, on a multiple of 16 bytes.
template <class T>
struct ScalarMma {
  static constexpr int kTileK = 16 / sizeof(T), kRows = kFragmentLines * kFragmentLines / kWarpLanes;
  using Accumulator = Vector<AccumulatorOf<T>, kRows>;

  struct A {
    Vector<T> rows[kRows];
  };
  using B = Vector<T>;

  TW_DEVICE static int row(int index) { return kRows * fragment_quarter() + index; }

  template <class LineAt>
  TW_DEVICE static A load_a(LineAt line_at) {
    A a;
#pragma unroll
    for (int index = 0; index < kRows; ++index) a.rows[index] = *reinterpret_cast<const B*>(line_at(row(index)));
    return a;
  }

  template <class LineAt>
  TW_DEVICE static B load_b(LineAt line_at) {
    return *reinterpret_cast<const B*>(line_at(fragment_col()));
  }

  TW_DEVICE static void add(Accumulator& accumulator, const A& a, const B& b) {
    using Sum = AccumulatorOf<T>;
#pragma unroll
    for (int index = 0; index < kTileK * kRows; ++index) {
      const int step = index / kRows;
      Sum& sum = accumulator.values[index % kRows];
      sum = std::fma(static_cast<Sum>(a.rows[index % kRows].values[step]), static_cast<Sum>(b.values[step]), sum);
    }
  }
};

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define TW_MFMA 1
#endif

#if defined(TW_MFMA) || defined(__GFX11__)

// With MFMA, each quarter of the warp holds a quarter of K. With gfx11's WMMA, each half holds all of it.
template <class T>
struct MatrixCoreMma {
  static constexpr int kTileK = 16, kRows = kFragmentLines * kFragmentLines / kWarpLanes;
  static constexpr int kHeld = kWarpLanes == 64 ? 4 : 16;
  using Accumulator = Vector<AccumulatorOf<T>, kRows>;
  using A = Vector<T, kHeld>;
  using B = A;

  TW_DEVICE static int row(int index) {
    const bool interleaved = kWarpLanes == 32 || sizeof(T) == 8;
    return interleaved ? index * (kFragmentLines / kRows) + fragment_quarter() : kRows * fragment_quarter() + index;
  }

  template <class LineAt>
  TW_DEVICE static A load_a(LineAt line_at) {
    return *reinterpret_cast<const A*>(line_at(fragment_col()) + fragment_quarter() * kHeld % kTileK);
  }

  template <class LineAt>
  TW_DEVICE static B load_b(LineAt line_at) {
    return load_a(line_at);
  }

  TW_DEVICE static void add(Accumulator& accumulator, const A& a, const B& b) {
    auto total = as_register<AccumulatorOf<T>>(accumulator);
#if defined(TW_MFMA)
    if constexpr (std::is_same_v<T, BFloat16>) {
      total = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_register<short>(a), as_register<short>(b), total, 0, 0, 0);
    } else if constexpr (std::is_same_v<T, Float16>) {
      total = __builtin_amdgcn_mfma_f32_16x16x16f16(as_register<_Float16>(a), as_register<_Float16>(b), total, 0, 0, 0);
    } else {
#pragma unroll
      for (int step = 0; step < kHeld; ++step) {
        if constexpr (sizeof(T) == 4) {
          total = __builtin_amdgcn_mfma_f32_16x16x4f32(a.values[step], b.values[step], total, 0, 0, 0);
        } else {
          total = __builtin_amdgcn_mfma_f64_16x16x4f64(a.values[step], b.values[step], total, 0, 0, 0);
        }
      }
    }
#else
    if constexpr (std::is_same_v<T, BFloat16>) {
      total = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_register<short>(a), as_register<short>(b), total);
    } else {
      total = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_register<_Float16>(a), as_register<_Float16>(b), total);
    }
#endif
    __builtin_memcpy(&accumulator, &total, sizeof accumulator);
  }

 private:
  template <class Scalar, class Values>
  TW_DEVICE static auto as_register(const Values& values) {
    typedef Scalar Register __attribute__((vector_size(sizeof(Values))));
    Register result;
    __builtin_memcpy(&result, &values, sizeof result);
    return result;
  }
};

template <class T>
using WarpMma = std::conditional_t<kWarpLanes == 64 || sizeof(T) == 2, MatrixCoreMma<T>, ScalarMma<T>>;

#else

template <class T>
using WarpMma = ScalarMma<T>;

#endif

}  // namespace tilewright
