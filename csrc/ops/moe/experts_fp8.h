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
    return {combine(*rows, positions_, top_k_weights), kept.rows.codes, kept.rows.scales};
  }

  // All but gate_up's gradient, the largest, which comes once the caller has freed what it can. Returns hidden's
  // gradient as rows and their positions; the codes and scales, by columns, of the first result's gradient; and the
  // gradients of top_k_weights, down and the two biases.
  auto backward(const Wanted& wanted, const Tensor& first, const Tensor& first_scales) {
    check_cast({"first", first}, {"first_scales", first_scales}, rows_, 2 * inner_);
    const OptionalTensor of_down_bias = begin_backward(wanted);
    OptionalTensor of_rows, of_weights, of_down, of_gate_up_bias;

    Casts grad = cast_tokens(tokens_, kByRows | wanted.down * kByColumns);
    OptionalTensor grad_activated = multiply("gate gradient", std::exchange(grad.rows, {}), down, kBackward);
    Casts grad_first = empty_casts(2 * inner_, wanted.hidden * kByRows | wanted.gate_up * kByColumns);
    Casts weighted = empty_casts(inner_, wanted.down * kByColumns);
    const moe::RowCasts kept{aligned_input({"first", first}, 16), input({"first_scales", first_scales}), {}};
    const Tensor dots = empty_dots();
    if (moe::casts_in_gate(layer(), executor.info) && !wanted.gate_up_bias) {
      run(moe::CastGateBackward{{},
                                ptr_,
                                blocks_,
                                gating_,
                                kept,
                                as_view(grad_activated),
                                sources_.weights,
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
    if (wanted.down) {
      of_down = empty_gradient(down);
      wgrad("down gradient", std::exchange(grad.columns, {}), std::exchange(weighted.columns, {}), as_view(of_down));
    }
    if (wanted.hidden) of_rows = multiply("hidden gradient", grad_first.rows, gate_up, kBackward);
    return std::tuple(of_rows, positions_tensor(), grad_first.columns.codes, grad_first.columns.scales, of_weights,
                      of_down, of_gate_up_bias, of_down_bias);
  }

  // The tokens are `hidden`. Their cast would outweigh all else that is alive, so it is made a slice at a time.
  Tensor gate_up_gradient(const Wanted&, const Tensor& codes, const Tensor& scales) {
    constexpr int kMostSlices = 4, kSliceMultiple = 256;
    check_cast({"codes", codes}, {"scales", scales}, 2 * inner_, blocks_ * gemm::kScaleBlock);
    if (!codes.is_contiguous() || as_view(codes).alignment() < 16 || scales.stride(0) != 1)
      fail("codes and scales must be laid out as the earlier step returns them, got strides ",
           shape_text(codes.strides()), " and ", shape_text(scales.strides()));
    route(false);
    const Tensor out = empty_gradient(gate_up);
    const int64_t step = round_up(ceil_div(width_, at_most(ceil_div(width_, inner_), kMostSlices)), kSliceMultiple);
    for (int64_t first = 0; first < width_; first += step) {
      const int64_t cols = smaller(step, width_ - first);
      const Casts slice = empty_casts(cols, kByColumns);
      cast_rows({as_view(tokens_).slice_cols(first, cols), sources_.tokens}, slice);
      wgrad(first ? nullptr : "gate_up gradient", {codes, scales}, slice.columns, as_view(out).slice_cols(first, cols));
    }
    return out;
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

  void check_cast(const Argument& codes, const Argument& scales, int64_t rows, int64_t cols) const {
    shape(codes, {rows, cols}, "of the earlier step's");
    shape(scales, {rows, scale_count(cols)}, "of the earlier step's");
    dtype(codes, kCodes);
    dtype(scales, ScalarType::Float);
    for (const Argument& argument : {codes, scales}) device(argument, model_);
  }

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

  void wgrad(const char* step, const Quantized& left, const Quantized& right, const TensorView& out) {
    gemm::Fp8SegmentWgrad problem{ptr_, rows_, left.as_columns(), right.as_columns(), out};
    if (out.is_transposed()) problem = {ptr_, rows_, problem.right, problem.left, out.transposed()};
    run(problem, step);
  }

  const int64_t blocks_ = gemm::Fp8Columns::blocks_for(rows_, experts_);
};

}  // namespace tilewright::ops
