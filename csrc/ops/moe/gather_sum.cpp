// gather_sum: schema, argument checks, allocation and dispatch.
#include <torch/csrc/stable/library.h>

#include "kernels/moe/gather_sum.h"
#include "ops/moe/routing.h"
#include "ops/offsets.h"

namespace tilewright::ops {
namespace {

void check_index_values(const Checks& check, const Tensor& index, const gemm::Offsets& ptr, int64_t rows) {
  const gemm::Offsets entries = as_offsets(index);
  for (int entry = ptr[0], end = ptr[ptr.groups]; entry < end; ++entry) {
    if (entries[entry] < 0 || entries[entry] >= rows)
      check.fail("index[", entry, "] must name one of the ", rows, " rows of values, got ", entries[entry]);
  }
}

Tensor gather_sum(const Tensor& values, const Tensor& index, const Tensor& ptr, const OptionalTensor& weights) {
  const Argument model{"values", values};
  RoutingCall call("gather_sum", model, "[R, H]");
  const auto check_length = [&](const Argument& argument) {
    if (argument.tensor.size(0) > moe::kMaxRows)
      call.fail(argument, " must have a length of at most ", moe::kMaxRows, ", got ", argument.tensor.size(0));
  };
  const auto check_integers = [&](const Argument& argument, const char* dims) {
    call.device(argument, model);
    call.rank(argument, 1, dims);
    call.indices(argument);
    check_length(argument);
  };
  check_length(model);
  check_integers({"index", index}, "[M]");
  check_integers({"ptr", ptr}, "[S + 1]");
  if (ptr.size(0) == 0) call.fail("ptr must have one entry more than there are segments, got none");
  if (weights) {
    const Argument argument{"weights", *weights};
    call.floating(argument);
    call.device(argument, model);
    call.shape(argument, index.sizes(), "[M]");
  }
  if (const auto readable = values_to_check(ptr)) {
    check_ptr_values(call, as_offsets(*readable), index.size(0));
    check_index_values(call, *values_to_check(index), as_offsets(*readable), values.size(0));
  }

  const Tensor rows = with_plain_rows(values), out = call.allocator.empty(ptr.size(0) - 1, values.size(1));
  const moe::Indices entries{
      index.const_data_ptr(), index.size(0), 1, index.stride(0), 0, index.scalar_type() == ScalarType::Long};
  call.executor.run(moe::GatherSum{as_matrix(rows), entries, as_offsets(ptr), as_matrix(weights), as_matrix(out)});
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  library.def("gather_sum(Tensor values, Tensor index, Tensor ptr, Tensor? weights=None) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("gather_sum", TORCH_BOX(&gather_sum));
}

}  // namespace tilewright::ops
