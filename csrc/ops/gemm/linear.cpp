// linear: its schema, argument checks and allocation.
#include "gemm/planner.h"

#include "ops/call.h"

namespace tilewright::ops {
namespace {

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, std::optional<bool> allow_tf32) {
  const Argument rows{"x", x};
  Call call("linear", rows);
  call.has_rows(rows);
  call.floating(rows);
  call.rank({"weight", weight}, 2, "[N, K]");
  Sizes sizes = sizes_of(x);
  const int64_t n = weight.size(0), k = std::exchange(sizes.back(), n);
  call.operand("weight", weight, {n, k}, "[N, K]");
  call.operand("bias", bias, {n}, "[N]");
  if (as_flat(x).rows > kMaxIndices)
    call.fail("x must have at most ", kMaxIndices, " rows, got shape ", shape_text(x.sizes()));

  // The kernel must depend neither on where the rows lie, nor on the stride that a single row happens to have.
  TensorView inputs = call.aligned_input(rows, 16);
  if (inputs.rows == 1) inputs.row_stride = k * inputs.bytes();
  Tensor out = call.allocator.shaped(sizes);
  call.run(gemm::BatchInvariantGemm{{Offsets::one_group(inputs.rows), inputs, as_view(weight).transposed(),
                                     as_view(bias), dense_view(out, inputs.rows, n), allow_tf32.value_or(false)}});
  return out;
}

const Operators operators{
    {"linear(Tensor x, Tensor weight, Tensor? bias=None, bool? allow_tf32=None) -> Tensor", kernel<linear>()},
};

}  // namespace
}  // namespace tilewright::ops
