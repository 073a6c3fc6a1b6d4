// The Hadamard transform, the RMS norm and SwiGLU: schemas, argument checks and allocation.
#include "kernels/hadamard/config.h"

#include <bit>

#include "kernels/hadamard/gradients.h"
#include "ops/call.h"

namespace tilewright::ops {
namespace {

using hadamard::Source;

// Builds one operator from its stages.
class TransformCall : Call {
 public:
  TransformCall(const char* op, const Argument& x) : Call(op, x) {
    has_rows(x);
    narrow_floating(x);
    problem_.x = input(x);
    problem_.block = 1;
  }

  TransformCall& with_other(Source source, const Argument& other) {
    problem_.source = source;
    problem_.other = like_x(other);
    return *this;
  }

  TransformCall& with_norm(const Tensor& weight, double eps) {
    if (problem_.x.cols > hadamard::kMaxNormWidth) {
      fail(model_, " must be at most ", hadamard::kMaxNormWidth, " wide, got shape ",
           shape_text(model_.tensor.sizes()));
    }
    shape({"weight", weight}, {problem_.x.cols}, "[width]");
    take_weight(weight, eps);
    if (problem_.source == Source::kPlain) problem_.source = Source::kNorm;
    return *this;
  }

  TransformCall& with_head_norm(const Tensor& weight, double eps) {
    rank({"weight", weight}, 1, "[head]");
    const int64_t head = weight.size(0);
    if (head < hadamard::kLaneCols || head > hadamard::kChunkCols || !std::has_single_bit(uint64_t(head)) ||
        problem_.x.cols % head) {
      fail("weight must have a power of two from ", hadamard::kLaneCols, " to ", hadamard::kChunkCols,
           " values that divides ", problem_.x.cols, ", got ", head);
    }
    take_weight(weight, eps);
    return *this;
  }

  TransformCall& with_hadamard(int64_t block, const OptionalTensor& signs, bool inverse = false) {
    if (block < hadamard::kMinBlock || block > hadamard::kMaxBlock || !std::has_single_bit(uint64_t(block))) {
      fail("block must be a power of two from ", hadamard::kMinBlock, " to ", hadamard::kMaxBlock, ", got ", block);
    }
    if (problem_.x.cols % block)
      fail("block must divide the width of ", model_, ", ", problem_.x.cols, ", got ", block);
    problem_.block = block;
    problem_.inverse = inverse;
    if (signs) {
      const TensorView row = per_column({"signs", *signs});
      const auto [plus, minus] = bits_of_ones(*signs);
      check_signs(*signs);
      problem_.signs = {row.data, row.col_stride, static_cast<int>(signs->element_size()), plus, minus};
    }
    return *this;
  }

  Tensor run() {
    Tensor out = new_output(problem_.out);
    Call::run(problem_);
    return out;
  }

  // The result, the sum and the digits, of which the last two may be empty.
  std::tuple<Tensor, Tensor, Tensor> run_for_layer(int64_t group, int64_t bits) {
    if (is_output_gate(problem_.source)) {
      if (problem_.block > hadamard::kMaxShortBlock)
        fail("block must be at most ", hadamard::kMaxShortBlock, ", got ", problem_.block);
      if (!is_aligned(problem_))
        fail("every row must be contiguous from a multiple of 16 bytes, and hold a multiple of 8 values");
    }
    if (group && !(group == 128 && bits == 1) && !((group == 128 || group == 64) && bits == 2))
      fail("group and bits must be those of a packed format, got ", group, " and ", bits);
    const bool with_digits = group && executor.on_gpu() && makes_digits(problem_, group, executor.info);
    Tensor digits =
        allocator.of(ScalarType::Byte).empty(with_digits ? problem_.x.cols / group : 0, Digits::slot_bytes(group));
    if (with_digits) problem_.digits = {data_of(digits), static_cast<int>(group), static_cast<int>(bits)};
    Tensor sum = problem_.source == Source::kAddNorm ? new_output(problem_.sum) : allocator.empty(0);
    return {run(), sum, digits};
  }

  std::tuple<Tensor, Tensor> run_keeping_sum() {
    Tensor sum = new_output(problem_.sum);
    return {run(), sum};
  }

  // The gradients of x and of the second argument, in place of the result.
  std::tuple<Tensor, Tensor> run_swiglu_backward(const Tensor& grad) {
    hadamard::SwigluBackward backward{backward_of(grad), problem_.other, nullptr};
    const std::tuple gradients{new_output(backward.grad_x), new_output(backward.grad_up)};
    Call::run(backward);
    return gradients;
  }

  std::tuple<Tensor, Tensor> run_norm_backward(const Tensor& grad, bool of_weight) {
    Tensor grad_weight = allocator.of(ScalarType::Float).empty(of_weight ? problem_.x.cols : 0);
    hadamard::NormBackward backward{backward_of(grad), problem_.weight, problem_.eps,
                                    of_weight ? as_view(grad_weight) : TensorView{}};
    Tensor grad_x = new_output(backward.grad_x);
    Call::run(backward);
    return {grad_x, grad_weight};
  }

 private:
  void take_weight(const Tensor& weight, double eps) {
    if (!(eps >= 0 && eps < INFINITY)) fail("eps must be finite and not negative, got ", eps);
    problem_.weight = input({"weight", weight});
    narrow_floating({"weight", weight});
    problem_.eps = eps;
  }

  TensorView like_x(const Argument& argument) {
    same_dtype_and_device(argument, model_);
    shape(argument, model_.tensor.sizes(), (std::string(model_.name) + ".shape").c_str());
    return input(argument);
  }

  hadamard::Backward backward_of(const Tensor& grad) { return {like_x({"grad", grad}), problem_.x, nullptr}; }

  TensorView per_column(const Argument& argument) {
    shape(argument, {problem_.x.cols}, "[width]");
    return input(argument);
  }

  // Of +1 and of -1.
  std::pair<uint64_t, uint64_t> bits_of_ones(const Tensor& signs) const {
    const int bits = 8 * signs.element_size();
    const auto floating = [bits](uint64_t one) { return std::pair{one, one | uint64_t{1} << (bits - 1)}; };
    switch (signs.scalar_type()) {
      using enum ScalarType;
      case Bool:
      case Byte:
      case UInt16:
      case UInt32:
      case UInt64:
        return {1, 1};
      case Char:
      case Short:
      case Int:
      case Long:
        return {1, ~uint64_t{0} >> (64 - bits)};
      case Float8_e4m3fn:
        return floating(0x38);
      case Float8_e5m2:
        return floating(0x3c);
      case Float8_e4m3fnuz:
      case Float8_e5m2fnuz:
        return floating(0x40);
      case Half:
        return floating(0x3c00);
      case BFloat16:
        return floating(0x3f80);
      case Float:
        return floating(std::bit_cast<uint32_t>(1.f));
      case Double:
        return floating(std::bit_cast<uint64_t>(1.));
      default:
        fail("signs must have a real dtype that has a sign, got ", dtype_text(signs));
    }
  }

  void check_signs(const Tensor& signs) const {
    const OptionalTensor readable = values_to_check(signs);
    if (!readable) return;
    const Tensor values = as_contiguous(torch::stable::to(*readable, ScalarType::Double));
    const std::span all(values.const_data_ptr<double>(), values.numel());
    const auto bad = std::ranges::find_if(all, [](double sign) { return std::abs(sign) != 1; });
    if (bad != all.end()) fail("signs[", bad - all.begin(), "] must be +1 or -1, got ", *bad);
  }

  Tensor new_output(char*& data) const {
    Tensor tensor = dense_like(model_.tensor);
    data = data_of(tensor);
    return tensor;
  }

  hadamard::Transform problem_{};
};

Tensor plain_hadamard(const Tensor& x, int64_t block, const OptionalTensor& signs, bool inverse) {
  return TransformCall("hadamard", {"x", x}).with_hadamard(block, signs, inverse).run();
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return TransformCall("rms_norm", {"x", x}).with_norm(weight, eps).run();
}

Tensor rms_norm_hadamard(const Tensor& x, const Tensor& weight, double eps, int64_t block,
                         const OptionalTensor& signs) {
  return TransformCall("rms_norm_hadamard", {"x", x}).with_norm(weight, eps).with_hadamard(block, signs).run();
}

std::tuple<Tensor, Tensor> add_rms_norm_hadamard(const Tensor& x, const Tensor& residual, const Tensor& weight,
                                                 double eps, int64_t block, const OptionalTensor& signs) {
  return TransformCall("add_rms_norm_hadamard", {"x", x})
      .with_other(Source::kAddNorm, {"residual", residual})
      .with_norm(weight, eps)
      .with_hadamard(block, signs)
      .run_keeping_sum();
}

std::tuple<Tensor, Tensor, Tensor> layer_input(int64_t kind, const Tensor& x, const OptionalTensor& other,
                                               const OptionalTensor& weight, double eps, std::optional<int64_t> block,
                                               const OptionalTensor& signs, int64_t group, int64_t bits) {
  const Checks check{"layer_input"};
  const auto source = static_cast<Source>(kind);
  if (kind < 0 || source > Source::kGatedNorm)
    check.fail("source must be from 0 to ", static_cast<int>(Source::kGatedNorm), ", got ", kind);
  if (has_other(source) != other.has_value() || has_weight(source) != weight.has_value())
    check.fail("source ", kind, " takes ", has_other(source) ? "other" : "no other", " and ",
               has_weight(source) ? "a weight" : "no weight");
  TransformCall call(check.op, {"x", x});
  if (other) call.with_other(source, {"other", *other});
  if (weight) is_norm(source) ? call.with_norm(*weight, eps) : call.with_head_norm(*weight, eps);
  if (block) call.with_hadamard(*block, signs);
  return call.run_for_layer(group, bits);
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  return TransformCall("swiglu", {"gate", gate}).with_other(Source::kSwiglu, {"up", up}).run();
}

Tensor swiglu_hadamard(const Tensor& gate, const Tensor& up, int64_t block, const OptionalTensor& signs) {
  return TransformCall("swiglu_hadamard", {"gate", gate})
      .with_other(Source::kSwiglu, {"up", up})
      .with_hadamard(block, signs)
      .run();
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& weight, double eps,
                                             bool of_weight) {
  const Checks check{"rms_norm's backward pass"};
  check.dtype({"weight", weight}, ScalarType::Float);
  const Tensor aligned = as_view(weight).rows_aligned(16) ? weight : dense_copy(weight);
  return TransformCall(check.op, {"x", x}).with_norm(aligned, eps).run_norm_backward(grad, of_weight);
}

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up) {
  return TransformCall("swiglu's backward pass", {"gate", gate})
      .with_other(Source::kSwiglu, {"up", up})
      .run_swiglu_backward(grad);
}

const Operators operators{
    {"hadamard(Tensor x, int block=1024, Tensor? signs=None, bool inverse=False) -> Tensor", kernel<plain_hadamard>()},
    {"rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor", kernel<rms_norm>()},
    {"rms_norm_hadamard(Tensor x, Tensor weight, float eps=1e-06, int block=1024, Tensor? signs=None) -> Tensor",
     kernel<rms_norm_hadamard>()},
    {"add_rms_norm_hadamard(Tensor x, Tensor residual, Tensor weight, float eps=1e-06, int block=1024, "
     "Tensor? signs=None) -> (Tensor, Tensor)",
     kernel<add_rms_norm_hadamard>()},
    {"swiglu(Tensor gate, Tensor up) -> Tensor", kernel<swiglu>()},
    {"swiglu_hadamard(Tensor gate, Tensor up, int block=1024, Tensor? signs=None) -> Tensor",
     kernel<swiglu_hadamard>()},
    // Any hadamard::Source, in front of a model's layer. A group of 0 asks for no digits.
    {"_layer_input(int source, Tensor x, Tensor? other, Tensor? weight, float eps, int? block, Tensor? signs, "
     "int group, int bits) -> (Tensor, Tensor, Tensor)",
     kernel<layer_input>()},
    // The weight and its gradient are float32. Without `of_weight`, that gradient is empty.
    {"_rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps, bool of_weight) -> (Tensor, Tensor)",
     kernel<rms_norm_backward>()},
    {"_swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)", kernel<swiglu_backward>()},
};

}  // namespace

}  // namespace tilewright::ops
