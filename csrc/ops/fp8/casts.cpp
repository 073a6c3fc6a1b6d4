// The casts with one scale per tensor, and the plain transpose: schemas, argument checks and allocation.
#include <torch/csrc/stable/library.h>

#include "ops/fp8/call.h"

namespace tilewright::ops {
namespace {

using fp8::Mode;
using OptionalType = std::optional<ScalarType>;

std::array<int64_t, 2> transposed_shape(const Tensor& x) {
  const Flat flat = as_flat(x);
  return {flat.cols, flat.rows};
}

Plane checked_out(Fp8Call& call, const Argument& out, const Tensor& x, ScalarType dtype) {
  call.shape(out, x.sizes(), "[..., C]");
  return call.output(out, dtype).plane;
}

Plane checked_out_t(Fp8Call& call, const Argument& out_t, const Tensor& x, ScalarType dtype) {
  call.shape(out_t, transposed_shape(x), "[C, R]");
  return call.output(out_t, dtype).plane;
}

// A cast of one tensor, put together output by output.
class CastCall : public Fp8Call {
 public:
  CastCall(const char* op, const Argument& x) : Fp8Call(op, x), x_(x.tensor), dtype_(x.tensor.scalar_type()) {
    problem.operands = operands_of(input(x));
    problem.pinned_candidate = pinned_candidate;
  }

  CastCall(const char* op, const Argument& x, const Tensor& scale, OptionalType dtype, const OptionalTensor& amax)
      : CastCall(op, x) {
    dtype_ = fp8_dtype(dtype);
    problem.options.mode = Mode::kScale;
    problem.options.input = element(x);
    problem.options.format = format("dtype", dtype_);
    problem.operands.scale = scalar({"scale", scale});
    problem.operands.amax = scalar("amax", amax, Access::kRaise);
  }

  Tensor new_out() {
    Tensor out = allocator(dtype_).shaped(x_.sizes());
    problem.operands.out = as_flat(out).plane;
    return out;
  }

  Tensor new_out_t() {
    Tensor out_t = allocator(dtype_).empty(problem.operands.cols, problem.operands.rows);
    problem.operands.out_t = as_flat(out_t).plane;
    return out_t;
  }

  void set_out(const Argument& out) { problem.operands.out = checked_out(*this, out, x_, dtype_); }
  void set_out_t(const Argument& out_t) { problem.operands.out_t = checked_out_t(*this, out_t, x_, dtype_); }

  void finish(const OptionalTensor& noop = std::nullopt) {
    problem.options.noop = scalar("noop", noop);
    run(problem);
  }

  std::tuple<Tensor, Tensor, Tensor> finish_with_sums(Mode mode) {
    problem.options.mode = mode;
    std::tuple results{new_out(), new_out_t(), Allocator::like(x_).empty(problem.operands.cols)};
    problem.column_sums = as_flat(std::get<2>(results)).plane.data;
    finish();
    return results;
  }

  fp8::Cast problem{};

 private:
  const Tensor& x_;
  ScalarType dtype_;
};

Tensor fp8_cast(const Tensor& x, const Tensor& scale, OptionalType dtype, const OptionalTensor& amax) {
  CastCall call("fp8_cast", {"x", x}, scale, dtype, amax);
  Tensor out = call.new_out();
  call.finish();
  return out;
}

void fp8_cast_out(const Tensor& x, const Tensor& scale, OptionalType dtype, const OptionalTensor& amax,
                  const OptionalTensor& noop, const Tensor& out) {
  CastCall call("fp8_cast", {"x", x}, scale, dtype, amax);
  call.set_out({"out", out});
  call.finish(noop);
}

std::tuple<Tensor, Tensor> fp8_cast_transpose(const Tensor& x, const Tensor& scale, OptionalType dtype,
                                              const OptionalTensor& amax) {
  CastCall call("fp8_cast_transpose", {"x", x}, scale, dtype, amax);
  std::tuple results{call.new_out(), call.new_out_t()};
  call.finish();
  return results;
}

void fp8_cast_transpose_out(const Tensor& x, const Tensor& scale, OptionalType dtype, const OptionalTensor& amax,
                            const OptionalTensor& noop, const Tensor& out, const Tensor& out_t) {
  CastCall call("fp8_cast_transpose", {"x", x}, scale, dtype, amax);
  call.set_out({"out", out});
  call.set_out_t({"out_t", out_t});
  call.finish(noop);
}

std::tuple<Tensor, Tensor, Tensor> fp8_cast_transpose_dbias(const Tensor& grad, const Tensor& scale, OptionalType dtype,
                                                            const OptionalTensor& amax) {
  return CastCall("fp8_cast_transpose_dbias", {"grad", grad}, scale, dtype, amax).finish_with_sums(Mode::kSums);
}

std::tuple<Tensor, Tensor, Tensor> fp8_cast_transpose_dact_dbias(const Tensor& grad, const Tensor& x,
                                                                 const std::string& activation, const Tensor& scale,
                                                                 OptionalType dtype, const OptionalTensor& amax) {
  CastCall call("fp8_cast_transpose_dact_dbias", {"grad", grad}, scale, dtype, amax);
  call.same_dtype_and_device({"x", x}, {"grad", grad});
  call.shape({"x", x}, grad.sizes(), "[..., C]");
  call.problem.options.activation = parse_activation(call, activation);
  call.problem.options.activation_input = call.input({"x", x}).plane;
  return call.finish_with_sums(Mode::kActivationSums);
}

void fp8_amax_out(const Tensor& x, const Tensor& amax) {
  CastCall call("fp8_amax", {"x", x});
  call.problem.options.mode = Mode::kScale;
  call.problem.options.input = call.element({"x", x});
  call.problem.operands.amax = call.scalar({"amax", amax}, Access::kRaise);
  call.finish();
}

Tensor fp8_amax(const Tensor& x) {
  Tensor amax = zeroed(Allocator::like(x).of(ScalarType::Float).empty());
  fp8_amax_out(x, amax);
  return amax;
}

// The cast of Float8Linear's per-tensor recipes. The first pass finds the amax, and casts too if there is a guess at
// the scale. The second casts with the right scale, or returns at once if the guess was good. An infinity becomes NaN.
// Returns the data, its transpose, the columns' sums, scale_inv and the amax. What is not asked for is empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fp8_quantize(const Tensor& x, ScalarType dtype,
                                                                const OptionalTensor& guess, int64_t margin,
                                                                bool transposed, bool with_sums) {
  Fp8Call call("_fp8_quantize", {"x", x});
  fp8::Cast measure{{}, operands_of(call.input({"x", x})), nullptr, pinned_candidate};
  measure.options.mode = Mode::kScale;
  measure.options.input = call.element({"x", x});
  measure.options.format = call.format("dtype", dtype);
  measure.options.infinity_is_nan = true;

  const Allocator bytes = call.allocator(dtype), floats = call.allocator(ScalarType::Float);
  const int64_t rows = measure.operands.rows, cols = measure.operands.cols;
  const Tensor out = bytes.shaped(x.sizes()), out_t = transposed ? bytes.empty(cols, rows) : bytes.empty(0);
  const Tensor sums = Allocator::like(x).empty(with_sums ? cols : 0);
  const Tensor amax = zeroed(floats.empty()), scale_inv = floats.empty(), choice = floats.empty(2);
  float *const scale = choice.mutable_data_ptr<float>(), *const kept = scale + 1;

  fp8::Cast cast = measure;
  cast.operands.out = as_flat(out).plane;
  if (transposed) cast.operands.out_t = as_flat(out_t).plane;
  if (guess) measure = cast;
  measure.operands.scale = call.scalar("guess", guess);
  measure.operands.amax = amax.mutable_data_ptr<float>();
  cast.operands.scale = scale;
  if (guess) cast.options.noop = kept;
  if (with_sums) {
    fp8::Cast& summing = guess ? measure : cast;
    summing.options.mode = Mode::kSums;
    summing.column_sums = as_flat(sums).plane.data;
  }

  const fp8::ScaleChoice choose{measure.operands.amax,
                                measure.operands.scale,
                                measure.options.format,
                                call.rule(dtype, margin, false),
                                scale,
                                scale_inv.mutable_data_ptr<float>(),
                                kept};
  call.run(measure, choose, cast);
  return {out, out_t, sums, scale_inv, amax};
}

// The kernels move bits, so any type stands for all of its size.
CastCall transpose_call(const Tensor& x) {
  CastCall call("transpose", {"x", x});
  const size_t bytes = x.element_size();
  if (bytes > 4) call.fail("x must have a dtype of 1, 2 or 4 bytes, got ", dtype_text(x));
  call.problem.options.mode = Mode::kMove;
  call.problem.options.input = bytes == 1 ? Element::kByte : bytes == 2 ? Element::kBFloat16 : Element::kFloat32;
  return call;
}

Tensor transpose(const Tensor& x) {
  CastCall call = transpose_call(x);
  Tensor out = call.new_out_t();
  call.finish();
  return out;
}

void transpose_out(const Tensor& x, const OptionalTensor& noop, const Tensor& out) {
  CastCall call = transpose_call(x);
  call.set_out_t({"out", out});
  call.finish(noop);
}

void fp8_multi_cast_transpose_out(const Tensors& xs, const Tensors& scales, OptionalType optional_dtype,
                                  const std::optional<Tensors>& amaxes, const OptionalTensor& noop, const Tensors& outs,
                                  const Tensors& outs_t) {
  const Checks check{"fp8_multi_cast_transpose"};
  const int64_t count = std::ssize(xs);
  check.same_length("scales", std::ssize(scales), "xs", count);
  if (amaxes) check.same_length("amaxes", std::ssize(*amaxes), "xs", count);
  check.same_length("outs", std::ssize(outs), "xs", count);
  check.same_length("outs_t", std::ssize(outs_t), "xs", count);
  if (count == 0) return;

  const Argument model{"xs", xs[0], 0};
  const ScalarType dtype = fp8_dtype(optional_dtype);
  Fp8Call call(check.op, model);
  fp8::CastBatch problem{{}, {}, pinned_candidate};
  problem.options.mode = Mode::kScale;
  problem.options.input = call.element(model);
  problem.options.format = call.format("dtype", dtype);
  problem.options.noop = call.scalar("noop", noop);
  for (int64_t index = 0; index < count; ++index) {
    const Argument x{"xs", xs[index], index};
    call.same_dtype_and_device(x, model);
    fp8::Operands& operands = problem.operands.emplace_back(operands_of(call.input(x)));
    operands.scale = call.scalar({"scales", scales[index], index});
    if (amaxes) operands.amax = call.scalar({"amaxes", (*amaxes)[index], index}, Access::kRaise);
    operands.out = checked_out(call, {"outs", outs[index], index}, x.tensor, dtype);
    operands.out_t = checked_out_t(call, {"outs_t", outs_t[index], index}, x.tensor, dtype);
  }
  call.run(problem);
}

std::tuple<Tensors, Tensors> fp8_multi_cast_transpose(const Tensors& xs, const Tensors& scales, OptionalType dtype) {
  Tensors outs, outs_t;
  for (const Tensor& x : xs) {
    Checks{"fp8_multi_cast_transpose"}.dense({"xs", x, std::ssize(outs)});  // transposed_shape reads its strides
    const Allocator allocator = Allocator::like(x).of(fp8_dtype(dtype));
    outs.push_back(allocator.shaped(x.sizes()));
    outs_t.push_back(allocator.shaped(transposed_shape(x)));
  }
  fp8_multi_cast_transpose_out(xs, scales, dtype, std::nullopt, std::nullopt, outs, outs_t);
  return {std::move(outs), std::move(outs_t)};
}

// Makes this thread's casts run the planner's candidate of this index, so that benchmarks and tests can try each.
// -1 undoes it.
void fp8_pin_candidate(int64_t index) { pinned_candidate = index; }

}  // namespace

// A dtype of None means float8_e4m3fn.
STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  library.def("fp8_cast(Tensor x, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> Tensor");
  library.def(
      "fp8_cast_out(Tensor x, Tensor scale, ScalarType? dtype, Tensor(a!)? amax, Tensor? noop, Tensor(b!) out) -> ()");
  library.def(
      "fp8_cast_transpose(Tensor x, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> (Tensor, Tensor)");
  library.def(
      "fp8_cast_transpose_out(Tensor x, Tensor scale, ScalarType? dtype, Tensor(a!)? amax, Tensor? noop, "
      "Tensor(b!) out, Tensor(c!) out_t) -> ()");
  library.def(
      "fp8_cast_transpose_dbias(Tensor grad, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> "
      "(Tensor, Tensor, Tensor)");
  library.def(
      "fp8_cast_transpose_dact_dbias(Tensor grad, Tensor x, str activation, Tensor scale, ScalarType? dtype=None, "
      "Tensor(a!)? amax=None) -> (Tensor, Tensor, Tensor)");
  // No amaxes: torch.compile refuses an operator that both writes to an argument and returns a list.
  library.def("fp8_multi_cast_transpose(Tensor[] xs, Tensor[] scales, ScalarType? dtype=None) -> (Tensor[], Tensor[])");
  // "-> *" keeps TorchScript from dropping a call that only writes to lists.
  library.def(
      "fp8_multi_cast_transpose_out(Tensor[] xs, Tensor[] scales, ScalarType? dtype, Tensor(a!)[]? amaxes, "
      "Tensor? noop, Tensor(b! -> *)[] outs, Tensor(c!)[] outs_t) -> ()");
  library.def("fp8_amax(Tensor x) -> Tensor");
  library.def("fp8_amax_out(Tensor x, Tensor(a!) amax) -> ()");
  library.def(
      "_fp8_quantize(Tensor x, ScalarType dtype, Tensor? guess, int margin, bool transposed, bool with_sums) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def("transpose(Tensor x) -> Tensor");
  library.def("transpose_out(Tensor x, Tensor? noop, Tensor(a!) out) -> ()");
  library.def("_fp8_pin_candidate(int index) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("fp8_cast", TORCH_BOX(&fp8_cast));
  library.impl("fp8_cast_out", TORCH_BOX(&fp8_cast_out));
  library.impl("fp8_cast_transpose", TORCH_BOX(&fp8_cast_transpose));
  library.impl("fp8_cast_transpose_out", TORCH_BOX(&fp8_cast_transpose_out));
  library.impl("fp8_cast_transpose_dbias", TORCH_BOX(&fp8_cast_transpose_dbias));
  library.impl("fp8_cast_transpose_dact_dbias", TORCH_BOX(&fp8_cast_transpose_dact_dbias));
  library.impl("fp8_multi_cast_transpose", TORCH_BOX(&fp8_multi_cast_transpose));
  library.impl("fp8_multi_cast_transpose_out", TORCH_BOX(&fp8_multi_cast_transpose_out));
  library.impl("fp8_amax", TORCH_BOX(&fp8_amax));
  library.impl("fp8_amax_out", TORCH_BOX(&fp8_amax_out));
  library.impl("_fp8_quantize", TORCH_BOX(&fp8_quantize));
  library.impl("transpose", TORCH_BOX(&transpose));
  library.impl("transpose_out", TORCH_BOX(&transpose_out));
  library.impl("_fp8_pin_candidate", TORCH_BOX(&fp8_pin_candidate));
}

}  // namespace tilewright::ops
