// moe_experts with all six GEMMs in FP8: the order of its steps.
#pragma once

#include "kernels/fp8/config.h"
#include "ops/moe/experts.h"

namespace tilewright::ops {

class Fp8ExpertsCall : public ExpertsCall {
 public:
  Fp8ExpertsCall(const char* op, const Argument& tokens, const Operands& operands) : ExpertsCall(op, tokens, operands) {
    narrow_floating(tokens);
    if (width_ % 16 || inner_ % 16 || width_ == 0 || inner_ == 0)
      fail("with recipe 'blockwise', H and I must be positive multiples of 16, got H = ", width_, " and I = ", inner_);
    const int64_t widest = larger(2 * inner_, width_);
    if (blocks_ > kMaxIndices / gemm::kScaleBlock ||
        !gemm::tiles_countable(larger(rows_, experts_ * widest), widest, experts_))
      fail("with recipe 'blockwise', T * k + 128 * E and the number of 128 x 128 tiles must each be at most ",
           kMaxIndices, ", got T * k = ", rows_, ", E = ", experts_, ", H = ", width_, " and I = ", inner_);
  }

  Kept forward(bool keep_first) {
    route(false);
    OptionalTensor rows =
        multiply("first product", cast_tokens(tokens_, kByRows).rows, gate_up, kForward, gate_up_bias);
    const Casts kept = empty_casts(2 * inner_, keep_first ? kByRows : 0);
    Casts activated = empty_casts(inner_, kByRows);
    if (moe::casts_in_gate(layer(), executor.info)) {
      run(moe::CastGate{{}, ptr_, blocks_, gating_, as_view(rows), kept.views(), activated.views()}, nullptr);
    } else {
      if (keep_first) cast_blocks(*rows, fp8::Block::kRun, kept.rows, kForward);
      cast_rows({as_view(gated(*rows))}, activated);
    }
    rows.reset();
    rows = multiply("second product", std::exchange(activated.rows, {}), down, kForward, down_bias);
    return {combine(*rows, routing_.positions, top_k_weights), kept.rows.codes, kept.rows.scales};
  }

  // The weight gradients come last, and the smaller one after the larger, which keeps the peak of memory low.
  Gradients backward(const Tensor& first, const Tensor& first_scales, const OptionalTensor& hidden,
                     const Wanted& wanted) {
    shape({"first", first}, {rows_, 2 * inner_}, "[T * k, 2I]");
    shape({"first_scales", first_scales}, {rows_, scale_count(2 * inner_)}, "[T * k, ceil(2I / 128)]");
    dtype({"first", first}, kCodes);
    dtype({"first_scales", first_scales}, ScalarType::Float);
    operand("hidden", hidden, {top_k_index.size(0), width_}, "[T, H]");
    Gradients gradients = begin_backward(wanted);
    auto& [of_hidden, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias] = gradients;

    Casts grad = cast_tokens(tokens_, kByRows | wanted.down * kByColumns);
    OptionalTensor grad_activated = multiply("gate gradient", std::exchange(grad.rows, {}), down, kBackward);
    Casts grad_first = empty_casts(2 * inner_, wanted.hidden * kByRows | hidden.has_value() * kByColumns);
    const Casts weighted = empty_casts(inner_, wanted.down * kByColumns);
    const moe::RowCasts kept{aligned_input({"first", first}, 16), input({"first_scales", first_scales}), {}};
    const Tensor dots = empty_dots();
    if (moe::casts_in_gate(layer(), executor.info) && !wanted.gate_up_bias) {
      run(moe::CastGateBackward{{},
                                ptr_,
                                blocks_,
                                gating_,
                                kept,
                                as_view(grad_activated),
                                as_view(routing_.sources.weights),
                                as_view(dots),
                                grad_first.views(),
                                weighted.views()},
          nullptr);
    } else {
      const Tensor rows = dequantized(kept);
      run(gate_backward(rows, rows, *grad_activated, dots), nullptr);  // in place
      if (wanted.gate_up_bias) of_gate_up_bias = sums_by_expert(rows);
      cast_rows({as_view(rows)}, grad_first);
      cast_rows({as_view(grad_activated)}, weighted);
    }
    grad_activated.reset();
    if (wanted.top_k_weights) of_weights = slot_dots(dots);
    if (wanted.hidden)
      of_hidden = combine(multiply("hidden gradient", std::exchange(grad_first.rows, {}), gate_up, kBackward),
                          routing_.positions);
    if (hidden) {
      of_gate_up = wgrad("gate_up gradient", gate_up, std::exchange(grad_first.columns, {}),
                         cast_tokens(with_plain_rows(*hidden), kByColumns).columns);
    }
    if (wanted.down) of_down = wgrad("down gradient", down, grad.columns, weighted.columns);
    return gradients;
  }

 private:
  static constexpr ScalarType kCodes = ScalarType::Float8_e4m3fn;
  static constexpr int kByRows = 1, kByColumns = 2;
  enum Pass { kForward, kBackward };

  struct Quantized {
    OptionalTensor codes, scales;

    gemm::Fp8Columns as_columns() const { return {as_view(codes), as_view(scales)}; }
  };

  struct Casts {
    Quantized rows, columns;

    moe::RowCasts views() const { return {as_view(rows.codes), as_view(rows.scales), columns.as_columns()}; }
  };

  static int64_t scale_count(int64_t length) { return ceil_div(length, gemm::kScaleBlock); }

  // The scales of neighbouring rows are neighbours, as a GEMM reads them.
  Quantized empty_cast(int64_t rows, int64_t cols) const {
    return {allocator.of(kCodes).empty(rows, cols),
            allocator.of(ScalarType::Float).shaped(std::array{rows, scale_count(cols)}, true)};
  }

  Casts empty_casts(int64_t cols, int ways) const {
    return {ways & kByRows ? empty_cast(rows_, cols) : Quantized{},
            ways & kByColumns ? empty_cast(cols, blocks_ * gemm::kScaleBlock) : Quantized{}};
  }

  void cast_rows(const gemm::GatheredRows& rows, const Casts& out) {
    run(moe::CastRows{ptr_, blocks_, rows, out.views()}, nullptr);
  }

  Casts cast_tokens(const Tensor& tokens, int ways) {
    const Casts casts = empty_casts(width_, ways);
    cast_rows(routed(tokens, std::nullopt), casts);
    return casts;
  }

  void cast_blocks(const Tensor& values, fp8::Block block, const Quantized& out, Pass pass) {
    fp8::Cast problem = fp8::Cast::of_blocks(pass == kBackward ? as_view(values).transposed() : as_view(values),
                                             moe::kCastFormat, block, moe::kCastRule);
    problem.operands.out = as_view(out.codes);
    problem.options.scales.inverse = as_view(out.scales);
    run(problem, nullptr);
  }

  Tensor dequantized(const moe::RowCasts& kept) {
    const Tensor out = allocator.empty(rows_, 2 * inner_);
    run(fp8::Dequantize::of_blocks(kept.codes, kept.scales, fp8::Block::kRun, as_view(out)), nullptr);
    return out;
  }

  // inputs @ weights.T or, backward, inputs @ weights. Casts of the weights would take too much memory to keep.
  Tensor multiply(const char* step, const Quantized& inputs, const Tensor& weights, Pass pass,
                  const OptionalTensor& bias = std::nullopt) {
    const int64_t n = weights.size(pass == kBackward ? 2 : 1), k = weights.size(pass == kBackward ? 1 : 2);
    const Quantized cast{allocator.of(kCodes).empty(experts_, n, k),
                         allocator.of(ScalarType::Float).empty(experts_, scale_count(n), scale_count(k))};
    cast_blocks(weights, fp8::Block::kSquare, cast, pass);
    const Tensor out = allocator.empty(rows_, n);
    run(gemm::Fp8SegmentGemm{{ptr_, as_view(inputs.codes), as_view(cast.codes).transposed(), as_view(bias),
                              as_view(out)},
                             as_view(inputs.scales),
                             as_view(cast.scales).transposed()},
        step);
    return out;
  }

  Tensor wgrad(const char* step, const Tensor& weights, const Quantized& left, const Quantized& right) {
    const Tensor out = empty_gradient(weights);
    gemm::Fp8SegmentWgrad problem{ptr_, rows_, left.as_columns(), right.as_columns(), as_view(out)};
    if (problem.out.is_transposed()) problem = {ptr_, rows_, problem.right, problem.left, problem.out.transposed()};
    run(problem, step);
    return out;
  }

  const int64_t blocks_ = gemm::Fp8Columns::blocks_for(rows_, experts_);
};

}  // namespace tilewright::ops
