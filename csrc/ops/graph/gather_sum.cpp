// gather_sum: schema, argument checks, allocation and dispatch.
#include "kernels/graph/graph.h"
#include "ops/offsets.h"

namespace tilewright::ops {
namespace {

void check_index_values(const Checks& check, const Tensor& index, const Offsets& ptr, int64_t rows) {
  const IndexView entries = as_indices(index);
  for (int entry = ptr[0], end = ptr[ptr.groups()]; entry < end; ++entry) {
    if (entries[entry] < 0 || entries[entry] >= rows)
      check.fail("index[", entry, "] must name one of the ", rows, " rows of values, got ", entries[entry]);
  }
}

Tensor gather_sum(const Tensor& values, const Tensor& index, const Tensor& ptr, const OptionalTensor& weights) {
  const Argument model{"values", values};
  Call call("gather_sum", model, "[R, H]");
  if (call.executor.on_gpu()) call.refuse_invariance("a GPU cuts its sums by their places among all entries");
  const auto check_length = [&](const Argument& argument) {
    if (argument.tensor.size(0) > kMaxIndices)
      call.fail(argument, " must have a length of at most ", kMaxIndices, ", got ", argument.tensor.size(0));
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
  call.run(graph::GatherSum{as_view(rows), as_indices(index), as_offsets(ptr), as_view(weights), as_view(out)});
  return out;
}

const Operators operators{
    {"gather_sum(Tensor values, Tensor index, Tensor ptr, Tensor? weights=None) -> Tensor", kernel<gather_sum>()},
};

}  // namespace

}  // namespace tilewright::ops
