// The casts with one scale per tensor, and the plain transpose: schemas, argument checks and allocation.
#include "ops/fp8/call.h"

namespace tilewright::ops {
namespace {

using fp8::Mode;

std::array<int64_t, 2> transposed_shape(const Tensor& x) {
  const TensorView flat = as_flat(x);
  return {flat.cols, flat.rows};
}

TensorView checked_out(Fp8Call& call, const Argument& out, const Tensor& x, ScalarType dtype) {
  call.shape(out, x.sizes(), "[..., C]");
  return call.output(out, dtype);
}

TensorView checked_out_t(Fp8Call& call, const Argument& out_t, const Tensor& x, ScalarType dtype) {
  call.shape(out_t, transposed_shape(x), "[C, R]");
  return call.output(out_t, dtype);
}

// A cast of one tensor, put together output by output.
class CastCall : public Fp8Call {
 public:
  CastCall(const char* op, const Argument& x) : Fp8Call(op, x), x_(x.tensor), dtype_(x.tensor.scalar_type()) {
    problem.operands.x = input(x);
    problem.options.mode = Mode::kScale;
    problem.options.input = problem.operands.x.dtype;
  }

  CastCall(const char* op, const Argument& x, const Tensor& scale, OptionalType dtype, const OptionalTensor& amax)
      : CastCall(op, x) {
    dtype_ = fp8_dtype(dtype);
    narrow_floating(x);
    problem.options.format = format("dtype", dtype_);
    problem.operands.scale = scalar({"scale", scale});
    problem.operands.amax = scalar("amax", amax, Access::kRaise);
  }

  void only_move() {
    if (x_.element_size() > 4) fail("x must have a dtype of 1, 2 or 4 bytes, got ", dtype_text(x_));
    problem.options.mode = Mode::kMove;
    problem.options.input = dtype_of_size(x_.element_size());
  }

  Tensor new_out() {
    Tensor out = allocator.of(dtype_).shaped(x_.sizes());
    problem.operands.out = as_flat(out);
    return out;
  }

  Tensor new_out_t() {
    Tensor out_t = allocator.of(dtype_).empty(problem.operands.x.cols, problem.operands.x.rows);
    problem.operands.out_t = as_flat(out_t);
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
    std::tuple results{new_out(), new_out_t(), allocator.empty(problem.operands.x.cols)};
    problem.column_sums = as_flat(std::get<2>(results));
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
  call.problem.options.activation_input = call.input({"x", x});
  return call.finish_with_sums(Mode::kActivationSums);
}

void fp8_amax_out(const Tensor& x, const Tensor& amax) {
  CastCall call("fp8_amax", {"x", x});
  call.narrow_floating({"x", x});
  call.problem.operands.amax = call.scalar({"amax", amax}, Access::kRaise);
  call.finish();
}

Tensor fp8_amax(const Tensor& x) {
  Tensor amax = zeroed(Allocator::like(x).of(ScalarType::Float).empty());
  fp8_amax_out(x, amax);
  return amax;
}

// The per-tensor cast in the programs that 0.1.0 exported from a Float8Linear. An infinity becomes NaN.
// Returns the data, its transpose, the columns' sums, scale_inv and the amax. What is not asked for is empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fp8_quantize(const Tensor& x, ScalarType dtype,
                                                                const OptionalTensor& guess, int64_t margin,
                                                                bool transposed, bool with_sums) {
  CastCall call("_fp8_quantize", {"x", x});
  call.narrow_floating({"x", x});
  const Allocator bytes = call.allocator.of(dtype), floats = call.allocator.of(ScalarType::Float);
  const TensorView& values = call.problem.operands.x;
  const Tensor out = bytes.shaped(x.sizes()),
               out_t = transposed ? bytes.empty(values.cols, values.rows) : bytes.empty(0);
  const Tensor sums = call.allocator.empty(with_sums ? values.cols : 0);
  const Tensor amax = zeroed(floats.empty()), scale_inv = floats.empty(), choice = floats.empty(2);
  fp8::Cast cast = fp8::Cast::of_tensor(values, call.format("dtype", dtype), with_sums ? as_flat(sums) : TensorView{});
  cast.operands.out = as_flat(out);
  if (transposed) cast.operands.out_t = as_flat(out_t);
  call.cast_per_tensor(
      cast, call.scalar("guess", guess), call.rule(dtype, margin, false),
      {data_of<float>(amax), data_of<float>(scale_inv), data_of<float>(choice), data_of<float>(choice) + 1});
  return {out, out_t, sums, scale_inv, amax};
}

Tensor transpose(const Tensor& x) {
  CastCall call("transpose", {"x", x});
  call.only_move();
  Tensor out = call.new_out_t();
  call.finish();
  return out;
}

void transpose_out(const Tensor& x, const OptionalTensor& noop, const Tensor& out) {
  CastCall call("transpose", {"x", x});
  call.only_move();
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
  fp8::CastBatch problem{};
  problem.options.mode = Mode::kScale;
  call.narrow_floating(model);
  problem.options.input = dtype_of(xs[0]);
  problem.options.format = call.format("dtype", dtype);
  problem.options.noop = call.scalar("noop", noop);
  for (int64_t index = 0; index < count; ++index) {
    const Argument x{"xs", xs[index], index};
    call.same_dtype_and_device(x, model);
    fp8::Operands operands{};
    operands.x = call.input(x);
    operands.scale = call.scalar({"scales", scales[index], index});
    if (amaxes) operands.amax = call.scalar({"amaxes", (*amaxes)[index], index}, Access::kRaise);
    operands.out = checked_out(call, {"outs", outs[index], index}, x.tensor, dtype);
    operands.out_t = checked_out_t(call, {"outs_t", outs_t[index], index}, x.tensor, dtype);
    if (!operands.x.empty()) problem.operands.push_back(operands);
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

// A dtype of None means float8_e4m3fn.
const Operators operators{
    {"fp8_cast(Tensor x, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> Tensor", kernel<fp8_cast>()},
    {"fp8_cast_out(Tensor x, Tensor scale, ScalarType? dtype, Tensor(a!)? amax, Tensor? noop, Tensor(b!) out) -> ()",
     kernel<fp8_cast_out>()},
    {"fp8_cast_transpose(Tensor x, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> (Tensor, Tensor)",
     kernel<fp8_cast_transpose>()},
    {"fp8_cast_transpose_out(Tensor x, Tensor scale, ScalarType? dtype, Tensor(a!)? amax, Tensor? noop, "
     "Tensor(b!) out, Tensor(c!) out_t) -> ()",
     kernel<fp8_cast_transpose_out>()},
    {"fp8_cast_transpose_dbias(Tensor grad, Tensor scale, ScalarType? dtype=None, Tensor(a!)? amax=None) -> "
     "(Tensor, Tensor, Tensor)",
     kernel<fp8_cast_transpose_dbias>()},
    {"fp8_cast_transpose_dact_dbias(Tensor grad, Tensor x, str activation, Tensor scale, ScalarType? dtype=None, "
     "Tensor(a!)? amax=None) -> (Tensor, Tensor, Tensor)",
     kernel<fp8_cast_transpose_dact_dbias>()},
    // No amaxes: torch.compile refuses an operator that both writes to an argument and returns a list.
    {"fp8_multi_cast_transpose(Tensor[] xs, Tensor[] scales, ScalarType? dtype=None) -> (Tensor[], Tensor[])",
     kernel<fp8_multi_cast_transpose>()},
    // "-> *" keeps TorchScript from dropping a call that only writes to lists.
    {"fp8_multi_cast_transpose_out(Tensor[] xs, Tensor[] scales, ScalarType? dtype, Tensor(a!)[]? amaxes, "
     "Tensor? noop, Tensor(b! -> *)[] outs, Tensor(c!)[] outs_t) -> ()",
     kernel<fp8_multi_cast_transpose_out>()},
    {"fp8_amax(Tensor x) -> Tensor", kernel<fp8_amax>()},
    {"fp8_amax_out(Tensor x, Tensor(a!) amax) -> ()", kernel<fp8_amax_out>()},
    {"_fp8_quantize(Tensor x, ScalarType dtype, Tensor? guess, int margin, bool transposed, bool with_sums) -> "
     "(Tensor, Tensor, Tensor, Tensor, Tensor)",
     kernel<fp8_quantize>()},
    {"transpose(Tensor x) -> Tensor", kernel<transpose>()},
    {"transpose_out(Tensor x, Tensor? noop, Tensor(a!) out) -> ()", kernel<transpose_out>()},
};

}  // namespace

}  // namespace tilewright::ops
