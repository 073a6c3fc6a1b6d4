// Packed ternary weights: schemas, argument checks, allocation, and the GEMMs that go through slabs.
#include "kernels/ternary/ternary.h"

#include <torch/csrc/stable/library.h>

#include "gemm/problem.h"
#include "kernels/ternary/config.h"
#include "ops/call.h"

namespace tilewright::ops {
namespace {

using ternary::group_bytes;
using ternary::Packed;

class PackedCall : public Call {
 public:
  PackedCall(const char* op, const Argument& model, int64_t group) : Call(op, model), group_(group) {
    if (group != 64 && group != 128) fail("group must be 64 or 128, got ", group);
  }

  void check_size(const Argument& argument, int64_t rows, int64_t cols) const {
    if (rows > ternary::kMaxRows || cols > ternary::kMaxCols) {
      fail(argument, " must hold at most ", ternary::kMaxRows, " rows of ", ternary::kMaxCols, " weights, got ", rows,
           " of ", cols);
    }
  }

  Packed packed(const Tensor& tensor) {
    const Argument argument{"packed", tensor};
    dtype(argument, ScalarType::Byte);
    rank(argument, 2, "[N, bytes]");
    if (tensor.size(1) % group_bytes(group_)) {
      fail("packed must have rows of ", group_bytes(group_), " bytes for each ", group_, " weights, got shape ",
           shape_text(tensor.sizes()));
    }
    const int64_t rows = tensor.size(0), cols = tensor.size(1) / group_bytes(group_) * group_;
    check_size(argument, rows, cols);
    const Plane plane = aligned_input(argument, 2).plane;
    return {plane.data, plane.row_stride, rows, cols, group_};
  }

  // The rows of an activation that must be `width` wide.
  Flat tokens(const Argument& argument, int64_t width, const char* what) {
    has_rows(argument);
    const auto sizes = argument.tensor.sizes();
    if (sizes.back() != width) {
      fail(argument, " must be as wide as packed has ", what, ", ", width, ", got shape ", shape_text(sizes));
    }
    if (const int64_t count = as_flat(argument.tensor).rows; count > ternary::kMaxRows) {
      fail(argument, " must have at most ", ternary::kMaxRows, " rows, got ", count);
    }
    return aligned_input(argument, 16);
  }

 private:
  int group_;
};

char* data_of(const Tensor& tensor) { return static_cast<char*>(tensor.mutable_data_ptr()); }

Tensor new_with_width(const Tensor& model, int64_t width) {
  Sizes sizes = sizes_of(model);
  sizes.back() = width;
  return Allocator::like(model).shaped(sizes);
}

Tensor pq2_quantize(const Tensor& weight, int64_t group) {
  const Argument argument{"weight", weight};
  PackedCall call("pq2_quantize", argument, group);
  call.rank(argument, 2, "[N, K]");
  const Element element = call.element(argument);
  const Flat flat = call.input(argument);
  if (flat.cols % group)
    call.fail("weight must have a width that ", group, " divides, got shape ", shape_text(weight.sizes()));
  call.check_size(argument, flat.rows, flat.cols);
  Tensor out = call.allocator(ScalarType::Byte).empty(flat.rows, flat.cols / group * group_bytes(group));
  call.run(ternary::Quantize{
      element, flat.plane, {data_of(out), out.size(1), flat.rows, flat.cols, static_cast<int>(group)}});
  return out;
}

// `sizes` are those of the ids.
Tensor unpack(PackedCall& call, const Packed& packed, const ternary::RowIds& ids, Sizes sizes,
              std::optional<ScalarType> dtype) {
  const ScalarType type = dtype.value_or(ScalarType::Float);
  const Element element = call.element("dtype", type);
  sizes.push_back(packed.cols);
  Tensor out = call.allocator(type).shaped(sizes);
  call.run(ternary::Dequantize{packed, ids, as_flat(out).rows, 0, packed.cols, element, data_of(out)});
  return out;
}

Tensor pq2_dequantize(const Tensor& packed, std::optional<ScalarType> dtype, int64_t group) {
  PackedCall call("pq2_dequantize", {"packed", packed}, group);
  const Packed weights = call.packed(packed);
  return unpack(call, weights, {}, {weights.rows}, dtype);
}

ternary::RowIds as_ids(const Tensor& contiguous) {
  return {contiguous.const_data_ptr(), contiguous.scalar_type() == ScalarType::Long};
}

Tensor pq2_embedding(const Tensor& ids, const Tensor& packed, std::optional<ScalarType> dtype, int64_t group) {
  PackedCall call("pq2_embedding", {"packed", packed}, group);
  const Packed weights = call.packed(packed);
  call.indices({"ids", ids});
  call.device({"ids", ids}, {"packed", packed});
  const Tensor in_order = as_contiguous(ids);
  if (const OptionalTensor readable = values_to_check(in_order)) {
    const ternary::RowIds values = as_ids(*readable);
    for (int64_t index = 0, count = ids.numel(); index < count; ++index) {
      if (values[index] >= 0 && values[index] < weights.rows) continue;
      call.fail("ids must be within 0..N - 1 = 0..", weights.rows - 1, ", got ", values[index], " at position ", index);
    }
  }
  return unpack(call, weights, as_ids(in_order), sizes_of(ids), dtype);
}

// out = x @ weights + bias, where `weights` is packed^T, or packed itself in the backward pass. Each slab gives some
// columns of `out` whole, so nothing is rounded twice.
void multiply_in_slabs(Executor& executor, const ternary::Linear& problem, const Tensor& out, bool backward) {
  const Packed& packed = problem.packed;
  const int bytes = element_bytes(problem.element);
  const int64_t k = backward ? packed.rows : packed.cols, width = backward ? packed.cols : packed.rows;
  const int64_t lines =
      ternary::slab_lines(width, k * bytes, executor.on_gpu() ? ternary::kGpuSlabBytes : ternary::kCpuSlabBytes);
  const Tensor slab = Allocator::like(out).empty(lines * k);

  const DType dtype = *floating_dtype(out);
  const Matrix x{problem.x.data, dtype, problem.tokens, k, larger(problem.x.row_stride / bytes, k), 1};
  const Matrix bias{problem.bias.data, dtype, 1, width, 0, problem.bias.col_stride / bytes};
  const Matrix all_out = Matrix::dense(problem.out, dtype, problem.tokens, width);
  const int64_t one_segment[] = {0, problem.tokens};
  const gemm::Offsets ptr{executor.on_gpu() ? executor.upload(one_segment, sizeof one_segment) : one_segment, 1, 1};
  for (int64_t first = 0; first < width; first += lines) {
    const int64_t count = std::min(lines, width - first);
    const ternary::Dequantize part =
        backward
            ? ternary::Dequantize{packed, {}, k, first, count, problem.element, data_of(slab)}
            : ternary::Dequantize{packed.slice_rows(first, count), {}, count, 0, k, problem.element, data_of(slab)};
    executor.run(part);
    const Matrix weights = Matrix::dense(part.out, dtype, part.rows, part.cols);
    executor.run(gemm::SegmentGemm{ptr,
                                   x,
                                   {backward ? weights : weights.transposed(), 0},
                                   bias.slice_cols(first, count),
                                   all_out.slice_cols(first, count)});
  }
}

Tensor linear_with_row_tile(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t group,
                            int64_t row_tile) {
  PackedCall call("pq2_linear", {"x", x}, group);
  const Element element = call.element({"x", x});
  const Packed weights = call.packed(packed);
  Plane biases{};
  if (bias) {
    call.shape({"bias", *bias}, {weights.rows}, "[N]");
    call.same_dtype_and_device({"bias", *bias}, {"x", x});
    biases = call.input({"bias", *bias}).plane;
  }
  const Flat flat = call.tokens({"x", x}, weights.cols, "weights in a row");

  Executor executor(call.op, x);
  Tensor out = new_with_width(x, weights.rows);
  if (out.numel() == 0) return out;
  const ternary::Linear problem{
      element, flat.rows, flat.plane, weights, biases, data_of(out), at_most(row_tile, INT32_MAX)};
  if (executor.on_gpu() ? takes_slabs_on_gpu(problem, executor.info) : takes_slabs_on_cpu(problem)) {
    multiply_in_slabs(executor, problem, out, /*backward=*/false);
  } else {
    executor.run(problem);
  }
  return out;
}

Tensor pq2_linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t group) {
  return linear_with_row_tile(x, packed, bias, group, 0);
}

Tensor pq2_linear_backward(const Tensor& grad, const Tensor& packed, int64_t group) {
  PackedCall call("pq2_linear's backward pass", {"grad", grad}, group);
  const Element element = call.element({"grad", grad});
  const Packed weights = call.packed(packed);
  const Flat flat = call.tokens({"grad", grad}, weights.rows, "rows");
  Executor executor(call.op, grad);
  Tensor out = new_with_width(grad, weights.cols);
  if (out.numel() == 0) return out;
  multiply_in_slabs(executor, {element, flat.rows, flat.plane, weights, {}, data_of(out), 0}, out, /*backward=*/true);
  return out;
}

}  // namespace

// A dtype of None means float32.
STABLE_TORCH_LIBRARY_FRAGMENT(tilewright, library) {
  library.def("pq2_quantize(Tensor weight, int group=128) -> Tensor");
  library.def("pq2_dequantize(Tensor packed, ScalarType? dtype=None, int group=128) -> Tensor");
  library.def("pq2_embedding(Tensor ids, Tensor packed, ScalarType? dtype=None, int group=128) -> Tensor");
  library.def("pq2_linear(Tensor x, Tensor packed, Tensor? bias=None, int group=128) -> Tensor");
  library.def("_pq2_linear_backward(Tensor grad, Tensor packed, int group) -> Tensor");
  // For tests and benchmarks: the mat-vec takes the largest row tile up to this one that fits.
  library.def("_pq2_linear_with_row_tile(Tensor x, Tensor packed, Tensor? bias, int group, int row_tile) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(tilewright, CompositeExplicitAutograd, library) {
  library.impl("pq2_quantize", TORCH_BOX(&pq2_quantize));
  library.impl("pq2_dequantize", TORCH_BOX(&pq2_dequantize));
  library.impl("pq2_embedding", TORCH_BOX(&pq2_embedding));
  library.impl("pq2_linear", TORCH_BOX(&pq2_linear));
  library.impl("_pq2_linear_backward", TORCH_BOX(&pq2_linear_backward));
  library.impl("_pq2_linear_with_row_tile", TORCH_BOX(&linear_with_row_tile));
}

}  // namespace tilewright::ops
