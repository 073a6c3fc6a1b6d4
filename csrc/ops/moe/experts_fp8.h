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
        multiply("first product", *cast(tokens_, true, true, false).rows, gate_up, false, gate_up_bias);
    const Quantized kept = keep_first ? cast_to_keep(*rows) : Quantized{};
    rows = gated(*rows);
    const Quantized activated = *cast(*rows, false, true, false).rows;
    rows.reset();
    rows = multiply("second product", activated, down, false, down_bias);
    return {combine(*rows, routing_.positions, top_k_weights), kept.codes, kept.scales};
  }

  // The weight gradients come last, and the smaller one after the larger, which keeps the peak of memory low.
  Gradients backward(const Tensor& first, const Tensor& first_scales, const OptionalTensor& hidden,
                     const Wanted& wanted) {
    shape({"first", first}, {rows_, 2 * inner_}, "[T * k, 2I]");
    shape({"first_scales", first_scales}, {rows_, scale_count(2 * inner_)}, "[T * k, ceil(2I / 128)]");
    dtype({"first", first}, kCodes);
    dtype({"first_scales", first_scales}, ScalarType::Float);
    Gradients gradients = begin_backward(hidden, wanted);
    auto& [of_hidden, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias] = gradients;

    Casts grad = cast(tokens_, true, true, wanted.down), grad_first, weighted;
    {
      const Tensor weighted_rows = multiply("gate gradient", *std::exchange(grad.rows, {}), down, true);
      const Tensor grad_rows = dequantized(first, first_scales), dots = empty_dots();
      run(gate_backward(grad_rows, grad_rows, weighted_rows, dots), nullptr);  // in place
      if (wanted.top_k_weights) of_weights = slot_dots(dots);
      if (wanted.gate_up_bias) of_gate_up_bias = sums_by_expert(grad_rows);
      grad_first = cast(grad_rows, false, wanted.hidden, hidden.has_value());
      weighted = cast(weighted_rows, false, false, wanted.down);
    }
    if (wanted.hidden)
      of_hidden =
          combine(multiply("hidden gradient", *std::exchange(grad_first.rows, {}), gate_up, true), routing_.positions);
    if (hidden) {
      of_gate_up = wgrad("gate_up gradient", *std::exchange(grad_first.columns, {}),
                         *cast(with_plain_rows(*hidden), true, false, true).columns);
    }
    if (wanted.down) of_down = wgrad("down gradient", *grad.columns, *weighted.columns);
    return gradients;
  }

 private:
  static constexpr ScalarType kCodes = ScalarType::Float8_e4m3fn;

  struct Quantized {
    OptionalTensor codes, scales;

    gemm::Fp8Columns as_columns() const { return {as_view(codes), as_view(scales)}; }
  };

  struct Casts {
    std::optional<Quantized> rows, columns;
  };

  static int64_t scale_count(int64_t length) { return ceil_div(length, gemm::kScaleBlock); }

  // The scales of neighbouring rows are neighbours, as a GEMM reads them.
  Quantized empty_cast(int64_t rows, int64_t cols) const {
    return {allocator.of(kCodes).empty(rows, cols),
            allocator.of(ScalarType::Float).shaped(std::array{rows, scale_count(cols)}, true)};
  }

  // Of sorted rows or, if `of_tokens`, of the rows that they come from.
  Casts cast(const Tensor& values, bool of_tokens, bool rows, bool columns) {
    Casts casts;
    if (rows) casts.rows = empty_cast(rows_, values.size(1));
    if (columns) casts.columns = empty_cast(values.size(1), blocks_ * gemm::kScaleBlock);
    const Quantized of_rows = casts.rows.value_or(Quantized{});
    run(moe::CastRows{ptr_, routed(values, of_tokens ? std::nullopt : OptionalTensor(values)), blocks_,
                      as_view(of_rows.codes), as_view(of_rows.scales),
                      casts.columns.value_or(Quantized{}).as_columns()},
        nullptr);
    return casts;
  }

  void cast_blocks(const Tensor& values, fp8::Block block, const Quantized& out, bool transposed) {
    fp8::Cast problem{};
    problem.options.mode = fp8::Mode::kBlocks;
    problem.options.input = dtype_of(values);
    problem.options.format = moe::kCastFormat;
    problem.options.block = block;
    problem.options.rule = moe::kCastRule;
    problem.operands.x = transposed ? as_view(values).transposed() : as_view(values);
    problem.operands.out = as_view(out.codes);
    problem.options.scales.inverse = as_view(out.scales);
    run(problem, nullptr);
  }

  Quantized cast_to_keep(const Tensor& first) {
    const Quantized kept = empty_cast(rows_, 2 * inner_);
    cast_blocks(first, fp8::Block::kRun, kept, false);
    return kept;
  }

  Tensor dequantized(const Tensor& codes, const Tensor& scales) {
    const Tensor out = allocator.empty(rows_, 2 * inner_);
    constexpr int kShift = std::countr_zero(unsigned{gemm::kScaleBlock});
    run(fp8::Dequantize{input({"first", codes}), input({"first_scales", scales}), 0, kShift, as_view(out)}, nullptr);
    return out;
  }

  // inputs @ weights.T or, for a gradient, inputs @ weights. Casts of the weights would take too much memory to keep.
  Tensor multiply(const char* step, const Quantized& inputs, const Tensor& weights, bool gradient,
                  const OptionalTensor& bias = std::nullopt) {
    const int64_t n = weights.size(gradient ? 2 : 1), k = weights.size(gradient ? 1 : 2);
    const Quantized cast{allocator.of(kCodes).empty(experts_, n, k),
                         allocator.of(ScalarType::Float).empty(experts_, scale_count(n), scale_count(k))};
    cast_blocks(weights, fp8::Block::kSquare, cast, gradient);
    const Tensor out = allocator.empty(rows_, n);
    run(gemm::Fp8SegmentGemm{{ptr_, as_view(inputs.codes), as_view(cast.codes).transposed(), as_view(bias),
                              as_view(out)},
                             as_view(inputs.scales),
                             as_view(cast.scales).transposed()},
        step);
    return out;
  }

  Tensor wgrad(const char* step, const Quantized& left, const Quantized& right) {
    const Tensor out = allocator.empty(experts_, left.codes->size(0), right.codes->size(0));
    run(gemm::Fp8SegmentWgrad{ptr_, rows_, left.as_columns(), right.as_columns(), as_view(out)}, step);
    return out;
  }

  const int64_t blocks_ = gemm::Fp8Columns::blocks_for(rows_, experts_);
};

}  // namespace tilewright::ops
