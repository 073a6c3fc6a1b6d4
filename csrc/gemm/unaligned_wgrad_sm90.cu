// Weight gradients of rows that start anywhere, on the converting mainloop. Both operands arrive phase by phase, so a
// k-tile sums its rows in that order.
#include "gemm/epilogue/unaligned_output_sm90.cuh"
#include "gemm/loader/phases_sm90.cuh"
#include "gemm/mainloop/convert_sm90.cuh"

namespace tilewright::gemm {
namespace {

template <Math kOwnMath>
struct WgradPolicy {
  static constexpr Math kMath = kOwnMath;
  using T = ElementOf<kMath>;
  // Eight more columns hold the shift, and keep a slot's lines off each other's banks.
  static constexpr int kLines = kTileKBytes / sizeof(T) / kPhases, kLineBytes = (kConvertTile + 8) * sizeof(T);
  using Operand = PhaseMaps<kLines, kLineBytes>;
  using Output = UnalignedOutput;
  static constexpr int kSlotBytes = Operand::kSlotBytes, kRawBytes = Operand::kBytes;
  static constexpr int kRawStages = kMath == Math::kFloat32 ? 3 : 4, kConvertedStages = kRawStages - 1;
  static constexpr int kProducers = 2;  // one thread cannot issue sixteen loads in a k-tile's time

  Operand left;
  Operand right;
  SplitKTarget target;

  // Shifts 16-bit lines into place. Each warp takes two slots, two lines at a time.
  struct Shifter {
    const Operand& right;
    uint32_t units[8][4];

    TW_DEVICE static int slot(int index) { return threadIdx.x / 32 % 4 * 2 + index / 4; }
    TW_DEVICE static int line(int index) { return index % 4 * 2 + threadIdx.x % 32 / 16; }

    TW_DEVICE void load(uint32_t raw) {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const uint32_t address = raw + slot(index) * kSlotBytes + line(index) * kLineBytes + threadIdx.x % 16 * 16;
        const int shift = right.shift(slot(index));
        uint32_t low[4], high[4] = {};
        load_shared(address, low);
        if (shift > 0) load_shared(address + 16, high);
        shift_words(units[index], low, high, shift);
      }
    }

    TW_DEVICE void store(uint32_t converted) const {
      const uint32_t tma_tile = converted + threadIdx.x % 16 / 8 * kConvertedBytes / 2;
#pragma unroll
      for (int index = 0; index < 8; ++index)
        store_shared(tma_tile + swizzled(kLines * slot(index) + line(index), threadIdx.x % 8), units[index]);
      fence_for_async_readers();
      __syncwarp();
    }
  };

  // Makes K-major TF32 terms. Each thread takes a column, of which a slot holds 16 bytes.
  struct Transposer {
    const Operand& right;
    uint32_t units[kPhases][4];

    TW_DEVICE void load(uint32_t raw) {
#pragma unroll
      for (int slot = 0; slot < kPhases; ++slot) {
        const uint32_t address = raw + threadIdx.x % kConvertTile * 4 + right.shift(slot);
#pragma unroll
        for (int line = 0; line < 4; ++line)
          load_shared(address + slot * kSlotBytes + line * kLineBytes, units[slot][line]);
      }
    }

    TW_DEVICE void store(uint32_t converted) const {
#pragma unroll
      for (int slot = 0; slot < kPhases; ++slot)
        store_terms<kMath>(converted + swizzled(threadIdx.x % kConvertTile, slot), kConvertedBytes, units[slot]);
      fence_for_async_readers();
      __syncwarp();
    }
  };

  TW_DEVICE bool begin() const { return begin_split_k(target); }
  TW_DEVICE void schedule(TileScheduler<Work>& scheduler) const {
    schedule_split_k(scheduler, target, kConvertTile, kConvertTile);
  }

  TW_DEVICE void load_a(const Work& work, int k, char* a, Barrier& full) const {
    left.load(a, work.first_k + k, work.first_k + work.k, work.first_row, full);
  }

  TW_DEVICE void load_b(const Work& work, int k, char* b, Barrier& full) const {
    right.load(b, work.first_k + k, work.first_k + work.k, work.first_col, full);
  }

  TW_DEVICE auto converter() const { return std::conditional_t<sizeof(T) == 2, Shifter, Transposer>{right}; }

  // Each slot is half a step of K.
  TW_DEVICE void load_fragments(Fragments& fragments, uint32_t a, int warp) const {
    const uint32_t own =
        a + threadIdx.x % 4 * (kLines / 4) * kLineBytes + (16 * warp + threadIdx.x % 32 / 4) * sizeof(T);
#pragma unroll
    for (int index = 0; index < 2 * kPhases; ++index) {
      const int slot = index / 2;
      const uint32_t address = own + left.shift(slot) + slot * kSlotBytes + index % 2 * 8 * sizeof(T);
      uint32_t& word = fragments[index / 4][index % 4];
      if constexpr (sizeof(T) == 2) {
        word = __byte_perm(load_shared_halfword(address), load_shared_halfword(address + kLineBytes), 0x5410);
      } else {
        load_shared(address, word);
      }
    }
  }

  TW_DEVICE void finish(const Work& work, const ConvertAccumulator& accumulator, int warp, Output& output) const {
    const TensorView out =
        part_of(destination(target, work.group, work.slot), work).slice_rows(16 * warp, work.rows - 16 * warp);
    if (sizeof(T) == 2 && work.slot >= 0) return output.store<float, kConvertTile>(accumulator, out);
    output.store<T, kConvertTile>(accumulator, out);
  }
};

}  // namespace

void launch_unaligned_sm90(const SegmentWgrad& problem, const SplitKTarget& target, const Plan& plan, Gpu& gpu) {
  with_tensor_core_math(plan.math, [&]<Math kMath>() {
    using Operand = typename WgradPolicy<kMath>::Operand;
    launch_convert(WgradPolicy<kMath>{Operand(problem.left), Operand(problem.right), target},
                   split_k_counter(target, plan, gpu), plan, gpu);
  });
}

}  // namespace tilewright::gemm
