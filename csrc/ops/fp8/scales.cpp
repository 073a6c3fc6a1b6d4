// Scales from amaxes, and the update of delayed scaling: schemas, argument checks and allocation.
#include "ops/fp8/call.h"

namespace tilewright::ops {
namespace {

Tensor fp8_scale_from_amax(const Tensor& amax, OptionalType dtype, int64_t margin, bool power_of_two) {
  Fp8Call call("fp8_scale_from_amax", {"amax", amax});
  call.dtype({"amax", amax}, ScalarType::Float);
  const ScaleRule rule = call.rule(fp8_dtype(dtype), margin, power_of_two);
  const TensorView flat = call.input({"amax", amax});
  Tensor scales = dense_like(amax);
  call.run(fp8::ScalesFromAmax{flat, rule, data_of<float>(scales)});
  return scales;
}

fp8::StridedFloats strided(const TensorView& view, int64_t stride) {
  return {reinterpret_cast<float*>(view.data), stride / 4};
}

void fp8_update_scales(const Tensors& amaxes, const Tensors& histories, const Tensors& scales,
                       const std::optional<Tensors>& scale_invs, OptionalType dtype, int64_t margin,
                       bool power_of_two) {
  const Checks check{"fp8_update_scales"};
  const int64_t count = std::ssize(amaxes);
  check.same_length("histories", std::ssize(histories), "amaxes", count);
  check.same_length("scales", std::ssize(scales), "amaxes", count);
  if (scale_invs) check.same_length("scale_invs", std::ssize(*scale_invs), "amaxes", count);
  if (count == 0) return;

  Fp8Call call(check.op, {"amaxes", amaxes[0], 0});
  fp8::ScaleUpdate problem{{}, call.rule(fp8_dtype(dtype), margin, power_of_two)};
  for (int64_t index = 0; index < count; ++index) {
    const Argument history{"histories", histories[index], index};
    const TensorView table = call.output(history, ScalarType::Float);
    if (history.tensor.dim() < 1 || history.tensor.dim() > 2 || table.cols < 1 ||
        std::max(table.rows, table.cols) > INT32_MAX) {
      call.fail(history, " must have shape [H] or [N, H], with H at least 1 and both below 2^31, got ",
                shape_text(history.tensor.sizes()));
    }
    const auto one_per_history = [&](const char* name, const Tensors& tensors) {
      const Argument argument{name, tensors[index], index};
      if (argument.tensor.dim() > 1 || argument.tensor.numel() != table.rows) {
        call.fail(argument, " must have shape [N] = [", table.rows, "], one element for each row of ", history,
                  ", got ", shape_text(argument.tensor.sizes()));
      }
      const TensorView view = call.output(argument, ScalarType::Float);
      return strided(view, view.col_stride);
    };
    problem.states.push_back({static_cast<int>(table.rows), static_cast<int>(table.cols),
                              one_per_history("amaxes", amaxes), one_per_history("scales", scales),
                              scale_invs ? one_per_history("scale_invs", *scale_invs) : fp8::StridedFloats{},
                              strided(table, table.row_stride), table.col_stride / 4});
  }
  call.run(problem);
}

// A dtype of None means float8_e4m3fn.
const Operators operators{
    {"fp8_scale_from_amax(Tensor amax, ScalarType? dtype=None, int margin=0, bool power_of_two=False) -> Tensor",
     kernel<fp8_scale_from_amax>()},
    // "-> *" keeps TorchScript from dropping a call that only writes to lists.
    {"fp8_update_scales(Tensor(a! -> *)[] amaxes, Tensor(b!)[] histories, Tensor(c!)[] scales, "
     "Tensor(d!)[]? scale_invs=None, ScalarType? dtype=None, int margin=0, bool power_of_two=False) -> ()",
     kernel<fp8_update_scales>()},
};

}  // namespace

}  // namespace tilewright::ops
