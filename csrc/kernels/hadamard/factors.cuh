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
    weights_ = computed_here(problem.weight.at(0, 0, col));
    more_weights_ = computed_here(weights_ + (problem.weight_element == Element::kFloat32 ? 16 : 0));
    signs_ = computed_here(signs.data + col * signs.bytes);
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
    // Wider signs would take too many registers, and are loaded where they are used.
    const int bytes = job_.problem.signs.bytes;
    if (bytes == 1 || bytes == 2) load_words<8>(sign_words_, signs_);
    if (bytes == 2) load_words<8>(sign_words_ + 2, signs_ + 8);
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
    const Signs& signs = job_.problem.signs;
    // A branch costs a kernel for few rows 5% of its time. So signs of one byte are doubled to two, and zeros stand in
    // for absent or wider ones.
    const bool doubles = signs.bytes == 1;
    const auto [first, second, third, fourth] = sign_words_;
    const uint32_t halfwords[] = {
        __byte_perm(first, 0, doubles ? 0x1100 : 0x3210), __byte_perm(first, second, doubles ? 0x3322 : 0x7654),
        __byte_perm(second, third, doubles ? 0x1100 : 0x7654), __byte_perm(second, fourth, doubles ? 0x3322 : 0x7654)};
    apply_signs<2>(factors, halfwords, job_.halfword_plus, job_.halfword_minus);
    if (signs.bytes > 2) {
      signs.bytes == 4 ? load_and_apply_signs<4>(factors, signs_, signs)
                       : load_and_apply_signs<8>(factors, signs_, signs);
    }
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
  uint32_t sign_words_[4] = {};
};

}  // namespace tilewright::hadamard
