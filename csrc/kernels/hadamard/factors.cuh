// The weights and signs of a lane's eight columns, from aligned rows.
#pragma once

#include "kernels/hadamard/signs.cuh"
#include "kernels/hadamard/stages.cuh"

namespace tilewright::hadamard {

// Absent signs are read from x, which saves a branch, and then ignored.
template <Source kSource>
class Factors {
 public:
  TW_DEVICE Factors(const Job& job, int64_t col) : job_(job) {
    const Transform& problem = job.problem;
    const Signs& signs = problem.signs;
    weights_ = computed_here(problem.weight.at(0, 0, col));
    more_weights_ = computed_here(weights_ + (problem.weight_element == Element::kFloat32 ? 16 : 0));
    signs_ = computed_here(signs.data ? signs.data + (col + 1) * signs.bytes - 1 : problem.x.data);
  }

  // For few blocks only: L2 serves requests for one line one after another.
  TW_DEVICE void prefetch() const {
    if (is_norm(kSource)) prefetch_to_l2(weights_);
    if (job_.problem.signs.data) prefetch_to_l2(signs_);
  }

  TW_DEVICE void load() {
    if constexpr (is_norm(kSource)) {
      load_words<16>(weight_words_, weights_);
      load_words<16>(weight_words_ + 4, more_weights_);
    }
#pragma unroll
    for (int col = 0; col < kLaneCols; ++col)
      sign_bytes_[col] = bits_at<1>(signs_ + uint32_t(col * job_.problem.signs.bytes));
  }

  TW_DEVICE EightValues values() const {
    const Element stored = job_.problem.weight_element;
    EightValues factors;
    if constexpr (!is_norm(kSource)) {
      for (float& factor : factors.values) factor = factor_without_norm<kSource>(job_);
    } else if (stored == Element::kFloat16) {
      factors = widened<Element::kFloat16>();
    } else {
      factors = stored == Element::kFloat32 ? widened<Element::kFloat32>() : widened<Element::kBFloat16>();
    }
    const uint32_t to_top = job_.problem.signs.data ? 1 << 24 : 0;
#pragma unroll
    for (int col = 0; col < kLaneCols; ++col) flip(factors[col], sign_bytes_[col] * to_top);
    return factors;
  }

 private:
  template <Element kStored>
  TW_DEVICE EightValues widened() const {
    EightElements<kStored> stored;
#pragma unroll
    for (int word = 0; word < 2 * element_bytes(kStored); ++word) stored.words[word] = weight_words_[word];
    return stored.widened();
  }

  const Job& job_;
  char* weights_;
  char* more_weights_;
  char* signs_;
  uint32_t weight_words_[kLaneCols];
  uint32_t sign_bytes_[kLaneCols];
};

}  // namespace tilewright::hadamard
