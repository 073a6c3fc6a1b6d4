// The loader that every GPU has: each k-tile is fetched into registers while the one before it is multiplied.
#pragma once

#include "arch/arguments.cuh"
#include "arch/vector.cuh"
#include "gemm/problem.h"

namespace tilewright::gemm {

inline constexpr int kTiledThreads = 256;

// One operand as [M or N, K]. It is read in 16-byte units along whichever is contiguous, and staged along K.
template <class T, int kTile, int kTileK>
class PlainOperand {
  static constexpr int kThreads = kTiledThreads, kPerUnit = 16 / sizeof(T),
                       kPasses = kTile * kTileK / (kPerUnit * kThreads);

 public:
  // The padding after each line, and after each unit's worth of lines, spreads both ways of writing over the banks.
  struct alignas(16) Stage {
    T values[kTile * (kTileK + kPerUnit + 1)];

    TW_DEVICE T* line(int mn) { return values + mn * (kTileK + kPerUnit) + mn / kPerUnit * kPerUnit; }
  };

  TW_DEVICE explicit PlainOperand(const TensorView& operand)
      : mn_major_(operand.is_transposed()), mn_(static_cast<int>(operand.rows)) {
    const TensorView runs = mn_major_ ? operand.transposed() : operand;
    aligned_ = runs.rows_aligned(16);
    next_ = runs.at(first_run(), first_element());
    element_stride_ = runs.col_stride;
    pass_stride_ = runs.row_stride * run_step();
    k_tile_stride_ = kTileK * operand.col_stride;
  }

  // The next k-tile, padded with zeros past `k_left` and past its last row.
  TW_DEVICE void fetch(int64_t k_left) {
    const int k = at_most(k_left, kTileK);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool inside = first_run() + pass * run_step() < (mn_major_ ? k : mn_);
      const int valid = inside ? (mn_major_ ? mn_ : k) - first_element() : 0;
      const char* source = in_global_memory(next_ + pass * pass_stride_);
      if (aligned_ && valid >= kPerUnit) {
        units_[pass] = *reinterpret_cast<const Vector<T>*>(source);
        continue;
      }
#pragma unroll
      for (int index = 0; index < kPerUnit; ++index, source += element_stride_) {
        units_[pass].values[index] = index < valid ? *reinterpret_cast<const T*>(source) : T{};
      }
    }
    next_ += k_tile_stride_;
  }

  TW_DEVICE void put(Stage& stage) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int run = first_run() + pass * run_step();
      if (mn_major_) {
#pragma unroll
        for (int index = 0; index < kPerUnit; ++index)
          stage.line(first_element() + index)[run] = units_[pass].values[index];
      } else {
        *reinterpret_cast<Vector<T>*>(stage.line(run) + first_element()) = units_[pass];
      }
    }
  }

 private:
  static constexpr int kMnUnits = kTile / kPerUnit, kKUnits = kTileK / kPerUnit;

  TW_DEVICE int first_run() const { return mn_major_ ? threadIdx.x / kMnUnits : threadIdx.x / kKUnits; }
  TW_DEVICE int run_step() const { return mn_major_ ? kThreads / kMnUnits : kThreads / kKUnits; }
  TW_DEVICE int first_element() const {
    return (mn_major_ ? threadIdx.x % kMnUnits : threadIdx.x % kKUnits) * kPerUnit;
  }

  bool mn_major_;
  bool aligned_;
  int mn_;
  const char* next_;
  int64_t element_stride_;
  int64_t pass_stride_;
  int64_t k_tile_stride_;
  Vector<T> units_[kPasses];
};

// An operand has fetch(k_left) and put(Stage&), as PlainOperand does. `Shared` has a Stage of each as `a` and `b`.
template <class A, class B, int kTileK, class Shared>
class RegisterLoader {
 public:
  TW_DEVICE explicit RegisterLoader(const Gemm& tile) : a_(tile.a), b_(tile.b.transposed()), k_left_(tile.a.cols) {
    fetch();
  }

  TW_DEVICE bool has_next() const { return k_left_ > 0; }

  TW_DEVICE Shared& next() {
    Shared& shared = Shared::of_block();
    __syncthreads();
    a_.put(shared.a);
    b_.put(shared.b);
    __syncthreads();
    k_left_ -= kTileK;
    fetch();
    return shared;
  }

 private:
  TW_DEVICE void fetch() {
    if (!has_next()) return;
    a_.fetch(k_left_);
    b_.fetch(k_left_);
  }

  A a_;
  B b_;
  int64_t k_left_;
};

}  // namespace tilewright::gemm
