// The MXFP8 casts: schemas, argument checks and allocation.
#include "ops/fp8/call.h"
#include "ops/mxfp8/blocking.h"

namespace tilewright::ops {
namespace {

using mxfp8::Mode;
using mxfp8::Scales;
using Two = std::tuple<Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

void check_blocks(const Checks& check, const Argument& argument, int64_t dim, bool needs_matrix) {
  if (dim != -1 && dim != -2) check.fail("dim must be -1 or -2, got ", dim);
  const int rank = needs_matrix || dim == -2 ? 2 : 1;
  if (argument.tensor.dim() < rank) {
    check.fail(argument, " must have ", rank == 2 ? "two dimensions" : "one dimension", " or more, got shape ",
               shape_text(argument.tensor.sizes()));
  }
}

DType ocp_format(const Checks& check, const char* name, ScalarType type) {
  if (type == ScalarType::Float8_e4m3fn) return DType::kE4M3;
  if (type == ScalarType::Float8_e5m2) return DType::kE5M2;
  check.fail(name, " must be float8_e4m3fn or float8_e5m2, got ", dtype_text(type));
}

class QuantizeCall : public Fp8Call {
 public:
  QuantizeCall(const char* op, const Argument& x, OptionalType dtype, const std::string& rounding, bool swizzle)
      : Fp8Call(op, x), dtype_(fp8_dtype(dtype)), swizzle_(swizzle), sizes_(sizes_of(x.tensor)) {
    narrow_floating(x);
    problem_.format = ocp_format(*this, "dtype", dtype_);
    if (rounding != "ceil" && rounding != "floor") fail("rounding must be ceil or floor, got '", rounding, "'");
    problem_.choose_scale = {problem_.format, rounding == "ceil" ? mxfp8::Rounding::kCeil : mxfp8::Rounding::kFloor};
  }

  // The order of a sum depends on where matrices end, so they are joined whatever the layout, if the blocks allow it.
  QuantizeCall& with_sums(bool both_ways) {
    problem_.mode = Mode::kSums;
    if (!both_ways && !swizzle_) form_ = Flatten::kToMatrix;
    return *this;
  }

  QuantizeCall& gated(const std::string& activation) {
    if (sizes_.empty() || sizes_.back() % 2) fail("x must have shape [..., 2 * H], got ", shape_text(sizes_));
    problem_.mode = Mode::kGated;
    problem_.activation = parse_gate_activation(*this, activation);
    sizes_.back() /= 2;
    return *this;
  }

  QuantizeCall& gated_backward(const Argument& grad, const std::string& activation) {
    gated(activation);
    same_dtype_and_device(grad, model_);
    shape(grad, sizes_, "[..., H]");
    problem_.mode = Mode::kGatedBackward;
    problem_.grad = input(grad, form_);
    sizes_.back() *= 2;
    return *this;
  }

  Two one_way(int64_t dim = -1) {
    check_blocks(*this, model_, dim, swizzle_);
    const Two results = allocate({sizes_, dim, swizzle_}, dim == -1 ? problem_.along_rows : problem_.along_cols);
    finish();
    return results;
  }

  Four both_ways() {
    check_blocks(*this, model_, -1, true);
    Sizes swapped = sizes_;
    std::swap(swapped.end()[-2], swapped.end()[-1]);
    const Two plain = allocate({sizes_, -1, swizzle_}, problem_.along_rows);
    const Two transposed = allocate({swapped, -1, swizzle_}, problem_.along_cols);
    problem_.along_cols.transposed = true;
    finish();
    return std::tuple_cat(plain, transposed);
  }

  template <class Results>
  auto and_sums(const Results& results) const {
    return std::tuple_cat(results, std::tuple(*sums_));
  }

 private:
  Two allocate(const Blocking& blocking, mxfp8::Output& output) const {
    Tensor data = allocator.of(dtype_).shaped(blocking.data_shape());
    Tensor scales = allocator.of(ScalarType::Float8_e8m0fnu).shaped(blocking.scale_shape());
    output = {as_flat(data, form_), false, blocking.view(as_flat(scales, blocking.scale_form(form_)))};
    return {data, scales};
  }

  void finish() {
    const TensorView x = problem_.x = input(model_, form_);
    if (problem_.mode >= Mode::kGated) {
      problem_.x = x.slice_cols(0, x.cols / 2);
      problem_.up = x.slice_cols(x.cols / 2, x.cols / 2);
    }
    if (problem_.mode == Mode::kSums) problem_.column_sums = as_view(sums_.emplace(allocator.empty(x.cols)));
    run(problem_);
  }

  ScalarType dtype_;
  bool swizzle_;
  Sizes sizes_;  // of the values that are quantised
  Flatten form_ = Flatten::kToStack;
  mxfp8::Quantize problem_{};
  OptionalTensor sums_;
};

Two quantize(const Tensor& x, OptionalType dtype, int64_t dim, const std::string& rounding, bool swizzle) {
  return QuantizeCall("mxfp8_quantize", {"x", x}, dtype, rounding, swizzle).one_way(dim);
}

Four quantize_both(const Tensor& x, OptionalType dtype, const std::string& rounding, bool swizzle) {
  return QuantizeCall("mxfp8_quantize_both", {"x", x}, dtype, rounding, swizzle).both_ways();
}

auto quantize_dbias(const Tensor& grad, OptionalType dtype, const std::string& rounding, bool swizzle) {
  QuantizeCall call("mxfp8_quantize_dbias", {"grad", grad}, dtype, rounding, swizzle);
  return call.and_sums(call.with_sums(false).one_way());
}

auto quantize_both_dbias(const Tensor& grad, OptionalType dtype, const std::string& rounding, bool swizzle) {
  QuantizeCall call("mxfp8_quantize_both_dbias", {"grad", grad}, dtype, rounding, swizzle);
  return call.and_sums(call.with_sums(true).both_ways());
}

Two quantize_gated(const Tensor& x, const std::string& activation, OptionalType dtype, const std::string& rounding,
                   bool swizzle) {
  return QuantizeCall("mxfp8_quantize_gated", {"x", x}, dtype, rounding, swizzle).gated(activation).one_way();
}

Four quantize_both_gated(const Tensor& x, const std::string& activation, OptionalType dtype,
                         const std::string& rounding, bool swizzle) {
  return QuantizeCall("mxfp8_quantize_both_gated", {"x", x}, dtype, rounding, swizzle).gated(activation).both_ways();
}

Two quantize_gated_backward(const Tensor& grad, const Tensor& x, const std::string& activation, OptionalType dtype,
                            const std::string& rounding, bool swizzle) {
  QuantizeCall call("mxfp8_quantize_gated_backward", {"x", x}, dtype, rounding, swizzle);
  return call.gated_backward({"grad", grad}, activation).one_way();
}

Four quantize_both_gated_backward(const Tensor& grad, const Tensor& x, const std::string& activation,
                                  OptionalType dtype, const std::string& rounding, bool swizzle) {
  QuantizeCall call("mxfp8_quantize_both_gated_backward", {"x", x}, dtype, rounding, swizzle);
  return call.gated_backward({"grad", grad}, activation).both_ways();
}

Tensor dequantize(const Tensor& data, const Tensor& scales, OptionalType optional_dtype, int64_t dim, bool swizzle) {
  Fp8Call call("mxfp8_dequantize", {"data", data});
  const ScalarType dtype = optional_dtype.value_or(ScalarType::BFloat16);
  ocp_format(call, "data", data.scalar_type());
  call.narrow_floating("dtype", dtype);
  check_blocks(call, {"data", data}, dim, swizzle);
  const Blocking blocking(sizes_of(data), dim, swizzle);
  call.dtype({"scales", scales}, ScalarType::Float8_e8m0fnu);
  if (sizes_of(scales) != blocking.scale_shape()) {
    call.fail("scales must have shape ", shape_text(blocking.scale_shape()), " for data of shape ",
              shape_text(data.sizes()), ", dim=", dim, " and swizzle=", swizzle ? "True" : "False", ", got ",
              shape_text(scales.sizes()));
  }
  const TensorView codes = call.input({"data", data}, Flatten::kToStack);
  const Scales view = blocking.view(call.input({"scales", scales}, blocking.scale_form(Flatten::kToStack)));
  Tensor out = call.allocator.of(dtype).shaped(data.sizes());
  call.run(mxfp8::Dequantize{codes, view, dim == -2, as_flat(out, Flatten::kToStack)});
  return out;
}

const std::string kOptions = "ScalarType? dtype=None, str rounding='ceil', bool swizzle=False) -> ";

// A dtype of None means float8_e4m3fn, or bfloat16 when dequantising.
const Operators operators{
    {"mxfp8_quantize(Tensor x, ScalarType? dtype=None, int dim=-1, str rounding='ceil', bool swizzle=False) -> "
     "(Tensor, Tensor)",
     kernel<quantize>()},
    {"mxfp8_dequantize(Tensor data, Tensor scales, ScalarType? dtype=None, int dim=-1, bool swizzle=False) -> Tensor",
     kernel<dequantize>()},

    {"mxfp8_quantize_both(Tensor x, " + kOptions + "(Tensor, Tensor, Tensor, Tensor)", kernel<quantize_both>()},
    {"mxfp8_quantize_dbias(Tensor grad, " + kOptions + "(Tensor, Tensor, Tensor)", kernel<quantize_dbias>()},
    {"mxfp8_quantize_both_dbias(Tensor grad, " + kOptions + "(Tensor, Tensor, Tensor, Tensor, Tensor)",
     kernel<quantize_both_dbias>()},
    {"mxfp8_quantize_gated(Tensor x, str activation, " + kOptions + "(Tensor, Tensor)", kernel<quantize_gated>()},
    {"mxfp8_quantize_both_gated(Tensor x, str activation, " + kOptions + "(Tensor, Tensor, Tensor, Tensor)",
     kernel<quantize_both_gated>()},
    {"mxfp8_quantize_gated_backward(Tensor grad, Tensor x, str activation, " + kOptions + "(Tensor, Tensor)",
     kernel<quantize_gated_backward>()},
    {"mxfp8_quantize_both_gated_backward(Tensor grad, Tensor x, str activation, " + kOptions +
         "(Tensor, Tensor, Tensor, Tensor)",
     kernel<quantize_both_gated_backward>()},
};

}  // namespace

}  // namespace tilewright::ops
