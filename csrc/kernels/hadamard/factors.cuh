// The weights and signs of a lane's eight columns, from aligned rows.
#pragma once

#include "kernels/hadamard/signs.cuh"
#include "kernels/hadamard/stages.cuh"

namespace tilewright::hadamard {

template <Source kSource>
class Factors {
 public:
  TW_DEVICE Factors(const Job& job, int64_t col) : job_(job) {
    const Transform& problem = job.problem;
    const Signs& signs = problem.signs;
    weights_ =
        computed_here(problem.weight.at(0, 0, kSource == Source::kGatedNorm ? col & (problem.weight.cols - 1) : col));
    more_weights_ = computed_here(weights_ + (problem.weight.dtype == DType::kFloat32 ? 16 : 0));
    signs_ = computed_here(signs.data + col * signs.bytes);
  }

  // For few blocks only: L2 serves requests for one line one after another.
  TW_DEVICE void prefetch() const {
    if (has_weight(kSource)) prefetch_to_l2(weights_);
    if (job_.problem.signs.data) prefetch_to_l2(signs_);
  }

  TW_DEVICE void load() {
    if constexpr (has_weight(kSource)) {
      load_words<16>(weight_words_, weights_);
      load_words<16>(weight_words_ + 4, more_weights_);
    }
    // Signs of more than 2 bytes would take too many registers, and are loaded where they are used.
    if (job_.problem.signs.bytes == 1) load_signs<1>(sign_words_, signs_);
    if (job_.problem.signs.bytes == 2) load_signs<2>(sign_words_, signs_);
  }

  TW_DEVICE ChunkValues values() const {
    const DType stored = job_.problem.weight.dtype;
    ChunkValues factors;
    if constexpr (!has_weight(kSource)) {
      for (float& factor : factors.values) factor = factor_without_norm<kSource>(job_);
    } else if (stored == DType::kFloat16) {
      factors = widened<DType::kFloat16>();
    } else {
      factors = stored == DType::kFloat32 ? widened<DType::kFloat32>() : widened<DType::kBFloat16>();
    }
    const Signs& signs = job_.problem.signs;
    if (signs.bytes == 2) {
      apply_signs<2>(factors, sign_words_, signs);
    } else if (signs.bytes == 1) {
      apply_signs<1>(factors, sign_words_, signs);
    } else if (signs.bytes == 4) {
      load_and_apply_signs<4>(factors, signs_, signs);
    } else if (signs.bytes == 8) {
      load_and_apply_signs<8>(factors, signs_, signs);
    }
    return factors;
  }

 private:
  template <DType kStored>
  TW_DEVICE ChunkValues widened() const {
    Chunk<kStored> stored;
#pragma unroll
    for (int word = 0; word < 2 * element_bytes(kStored); ++word) stored.words[0][word] = weight_words_[word];
    return stored.widened();
  }

  const Job& job_;
  char* weights_;
  char* more_weights_;
  char* signs_;
  uint32_t weight_words_[kLaneCols];
  uint32_t sign_words_[4] = {};
};

}  // namespace tilewright::hadamard
