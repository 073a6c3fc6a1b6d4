// What a decoding step does before attention: the norms of q's and k's heads, RoPE, and the writes to the cache.
#pragma once

#include "core/activation.h"
#include "kernels/attention/attention.h"

namespace tilewright::attention {

// A sequence's heads are counted through q, k and v.
struct Append {
  Layout layout;            // with one query
  Heads sources[3];         // of q, k and v
  Heads targets[3];         // the turned q, and the two caches
  const float* weights[2];  // of the norms of q and k, or null for none
  float eps;
  // Feature i turns with feature i + pairs, by the position times frequencies[i], and both grow by the amplitude.
  const float* frequencies;
  int pairs;
  float amplitude;
  const int64_t* positions;
  int32_t* key_ends;  // a result, and within the cache whatever the positions

  struct Head {
    char* source;
    const float* weights;
    int pairs;
    int tensor;
    int index;
  };

  TW_HOST_DEVICE int heads() const { return layout.query_heads + 2 * layout.key_heads; }

  TW_HOST_DEVICE Head head(int sequence, int index) const {
    const int tensor = (index >= layout.query_heads) + (index >= layout.query_heads + layout.key_heads);
    if (tensor > 0) index -= layout.query_heads + (tensor - 1) * layout.key_heads;
    return {sources[tensor].at(sequence, 0, index), tensor < 2 ? weights[tensor] : nullptr, tensor < 2 ? pairs : 0,
            tensor, index};
  }

  // A feature, and the one that it turns with.
  struct Pair {
    float values[2];
    float weights[2];
    float frequency;
  };

  template <DType kDType>
  TW_HOST_DEVICE Pair load(const Head& head, int feature) const {
    const bool turns = feature < 2 * head.pairs;
    const int other = !turns ? feature : feature < head.pairs ? feature + head.pairs : feature - head.pairs;
    constexpr int kBytes = element_bytes(kDType);
    return {{load_element<kDType>(head.source + feature * kBytes), load_element<kDType>(head.source + other * kBytes)},
            {head.weights ? head.weights[feature] : 1, head.weights ? head.weights[other] : 1},
            turns ? frequencies[smaller(feature, other)] : 0};
  }

  TW_HOST_DEVICE int position(int sequence) const {
    return at_most(larger<int64_t>(positions[sequence], 0), layout.key_rows - 1);
  }

  // `squares` is the sum over the head. The norm is rounded, as an operator of its own would round it.
  template <DType kDType>
  TW_HOST_DEVICE void store(int sequence, const Head& head, int feature, Pair pair, float squares, int position) const {
    const float factor = head.weights ? math::reciprocal_root(squares / layout.dim + eps) : 1;
    for (int index = 0; index < 2; ++index)
      pair.values[index] = widen<kDType>(
          narrow<kDType>(math::multiply(math::multiply(pair.values[index], factor), pair.weights[index])));
    float result = pair.values[0];
    if (feature < 2 * head.pairs) {
      // Whole turns go in float64. A GPU's sine is then within 2^-21.
      constexpr double kTurn = 6.283185307179586;
      const double turns = math::multiply(position, pair.frequency) * (1 / kTurn);
      const float angle = (turns - rint(turns)) * kTurn;
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
      const float sine = __sinf(angle), cosine = __cosf(angle);
#else
      const float sine = std::sin(angle), cosine = std::cos(angle);
#endif
      result = amplitude *
               math::multiply_add(pair.values[1], feature < head.pairs ? -sine : sine, math::multiply(result, cosine));
    }
    store_element<kDType>(
        targets[head.tensor].at(sequence, head.tensor ? position : 0, head.index) + feature * element_bytes(kDType),
        result);
    if (head.tensor == 0 && head.index == 0 && feature == 0) key_ends[sequence] = position + 1;
  }
};

void run_on_cpu(const Append& problem);
void run_on_gpu(const Append& problem, Gpu& gpu);

}  // namespace tilewright::attention
