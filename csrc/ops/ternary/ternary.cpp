// Packed ternary weights: schemas, argument checks, allocation, and the GEMMs that go through slabs.
#include "gemm/problem.h"
#include "kernels/ternary/config.h"
#include "ops/call.h"

namespace tilewright::ops {
namespace {

using ternary::Packed;

class PackedCall : public Call {
 public:
  PackedCall(const char* op, const Argument& model, int64_t group, int64_t bits)
      : Call(op, model), format{static_cast<int>(group), static_cast<int>(bits)} {
    if (group != 64 && group != 128) fail("group must be 64 or 128, got ", group);
    if (bits != 2 && (bits != 1 || group != 128))
      fail("bits must be 2, or 1 with a group of 128, got ", bits, " with ", group);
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
    if (tensor.size(1) % format.group_bytes()) {
      fail("packed must have rows of ", format.group_bytes(), " bytes for each ", format.group, " weights, got shape ",
           shape_text(tensor.sizes()));
    }
    const int64_t rows = tensor.size(0), cols = tensor.size(1) / format.group_bytes() * format.group;
    check_size(argument, rows, cols);
    const TensorView bytes = aligned_input(argument, 2);
    return {bytes.data, bytes.row_stride, rows, cols, format};
  }

  TensorView contiguous_bytes(const Argument& argument) {
    dtype(argument, ScalarType::Byte);
    rank(argument, 2, "[N, bytes]");
    if (!argument.tensor.is_contiguous())
      fail(argument, " must be contiguous, got strides ", shape_text(argument.tensor.strides()));
    TensorView bytes = input(argument);
    bytes.row_stride = bytes.cols;
    return bytes;
  }

  // The rows of an activation that must be `width` wide.
  TensorView tokens(const Argument& argument, int64_t width, const char* what) {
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

  const ternary::Format format;
};

Tensor new_with_width(const Tensor& model, int64_t width) {
  Sizes sizes = sizes_of(model);
  sizes.back() = width;
  return Allocator::like(model).shaped(sizes);
}

Tensor pq2_quantize(const Tensor& weight, int64_t group) {
  const Argument argument{"weight", weight};
  PackedCall call("pq2_quantize", argument, group, 2);
  call.rank(argument, 2, "[N, K]");
  call.narrow_floating(argument);
  const TensorView flat = call.input(argument);
  if (flat.cols % group)
    call.fail("weight must have a width that ", group, " divides, got shape ", shape_text(weight.sizes()));
  call.check_size(argument, flat.rows, flat.cols);
  Tensor out = call.allocator.of(ScalarType::Byte).empty(flat.rows, flat.cols / group * call.format.group_bytes());
  call.run(ternary::Quantize{flat, {data_of(out), out.size(1), flat.rows, flat.cols, call.format}});
  return out;
}

// `sizes` are those of the ids.
Tensor unpack(PackedCall& call, const Packed& packed, const IndexView& ids, Sizes sizes, OptionalType dtype) {
  const ScalarType type = dtype.value_or(ScalarType::Float);
  call.narrow_floating("dtype", type);
  sizes.push_back(packed.cols);
  Tensor out = call.allocator.of(type).shaped(sizes);
  call.run(ternary::Dequantize{packed, ids, 0, as_flat(out)});
  return out;
}

Tensor pq2_dequantize(const Tensor& packed, OptionalType dtype, int64_t group, int64_t bits) {
  PackedCall call("pq2_dequantize", {"packed", packed}, group, bits);
  const Packed weights = call.packed(packed);
  return unpack(call, weights, {}, {weights.rows}, dtype);
}

IndexView as_ids(const Tensor& contiguous) {
  return {data_of(contiguous), contiguous.scalar_type() == ScalarType::Long};
}

Tensor pq2_embedding(const Tensor& ids, const Tensor& packed, OptionalType dtype, int64_t group, int64_t bits) {
  PackedCall call("pq2_embedding", {"packed", packed}, group, bits);
  const Packed weights = call.packed(packed);
  call.indices({"ids", ids});
  call.device({"ids", ids}, {"packed", packed});
  const Tensor in_order = as_contiguous(ids);
  if (const OptionalTensor readable = values_to_check(in_order)) {
    const IndexView values = as_ids(*readable);
    for (int64_t index = 0, count = ids.numel(); index < count; ++index) {
      if (values[index] >= 0 && values[index] < weights.rows) continue;
      call.fail("ids must be within 0..N - 1 = 0..", weights.rows - 1, ", got ", values[index], " at position ", index);
    }
  }
  return unpack(call, weights, as_ids(in_order), sizes_of(ids), dtype);
}

// out = x @ weights + bias, where `weights` is packed^T, or packed itself in the backward pass. Each slab gives some
// columns of `out` whole, so nothing is rounded twice.
void multiply_in_slabs(Call& call, TensorView x, const Packed& packed, const TensorView& bias, const TensorView& out,
                       bool backward) {
  const int64_t k = x.cols, line_bytes = k * x.bytes();
  const int64_t lines = ternary::slab_lines(out.cols, line_bytes,
                                            call.executor.on_gpu() ? ternary::kGpuSlabBytes : ternary::kCpuSlabBytes);
  if (dry_run) {
    return call.executor.explain(backward ? "input gradient" : "forward", [&](Report& report) {
      report.kernel("slabs").grid(lines, x.rows, ceil_div(out.cols, lines), lines * line_bytes);
    });
  }
  const Tensor slab = call.allocator.empty(lines * k);
  x.row_stride = larger(x.row_stride, line_bytes);
  for (int64_t first = 0; first < out.cols; first += lines) {
    const int64_t count = std::min(lines, out.cols - first);
    const TensorView weights = dense_view(slab, backward ? k : count, backward ? count : k);
    call.run(
        ternary::Dequantize{backward ? packed : packed.slice_rows(first, count), {}, backward ? first : 0, weights});
    call.run(gemm::Gemm{x, backward ? weights : weights.transposed(), bias.slice_cols(first, count),
                        out.slice_cols(first, count)}
                 .as_one_segment());
  }
}

Tensor linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t group, int64_t bits,
              bool frozen, const OptionalTensor& digits, const OptionalTensor& following) {
  PackedCall call("pq2_linear", {"x", x}, group, bits);
  call.narrow_floating({"x", x});
  const Packed weights = call.packed(packed);
  call.operand("bias", bias, {weights.rows}, "[N]");
  const TensorView tokens = call.tokens({"x", x}, weights.cols, "weights in a row");

  Tensor out = new_with_width(x, weights.rows);
  // A copy of the weights would still be on its way.
  ternary::Linear problem{tokens, weights, as_view(bias), data_of(out), frozen && weights.data == data_of(packed)};
  if (digits && digits->numel() > 0) {
    call.shape({"digits", *digits}, {weights.groups(), Digits::slot_bytes(group)}, "[groups, bytes]");
    problem.digits = call.contiguous_bytes({"digits", *digits}).data;
    if (tokens.rows != 1 || reinterpret_cast<uintptr_t>(problem.digits) % 16)
      call.fail("digits must be those of one token, from a multiple of 16 bytes, got ", tokens.rows,
                " tokens and offset ", digits->storage_offset());
  }
  if (following) problem.following = call.contiguous_bytes({"following", *following});
  const Executor& executor = call.executor;
  if (!problem.empty() && (executor.on_gpu() ? takes_slabs_on_gpu(problem, executor.info)
                                             : takes_slabs_on_cpu(problem) || batch_invariant)) {
    multiply_in_slabs(call, tokens, weights, problem.bias, dense_view(out, tokens.rows, weights.rows),
                      /*backward=*/false);
  } else {
    call.run(problem);
  }
  return out;
}

Tensor pq2_linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t group, int64_t bits) {
  return linear(x, packed, bias, group, bits, /*frozen=*/false, std::nullopt, std::nullopt);
}

Tensor pq2_frozen_linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t group, int64_t bits,
                         const OptionalTensor& digits, const OptionalTensor& following) {
  return linear(x, packed, bias, group, bits, /*frozen=*/true, digits, following);
}

Tensor pq2_linear_backward(const Tensor& grad, const Tensor& packed, int64_t group, int64_t bits) {
  PackedCall call("pq2_linear's backward pass", {"grad", grad}, group, bits);
  call.narrow_floating({"grad", grad});
  const Packed weights = call.packed(packed);
  const TensorView tokens = call.tokens({"grad", grad}, weights.rows, "rows");

  Tensor out = new_with_width(grad, weights.cols);
  if (out.numel() == 0) {
    call.executor.skip("input gradient");
  } else {
    multiply_in_slabs(call, tokens, weights, {}, dense_view(out, tokens.rows, weights.cols), /*backward=*/true);
  }
  return out;
}

// A dtype of None means float32.
const Operators operators{
    {"pq2_quantize(Tensor weight, int group=128) -> Tensor", kernel<pq2_quantize>()},
    {"pq2_dequantize(Tensor packed, ScalarType? dtype=None, int group=128, int bits=2) -> Tensor",
     kernel<pq2_dequantize>()},
    {"pq2_embedding(Tensor ids, Tensor packed, ScalarType? dtype=None, int group=128, int bits=2) -> Tensor",
     kernel<pq2_embedding>()},
    {"pq2_linear(Tensor x, Tensor packed, Tensor? bias=None, int group=128, int bits=2) -> Tensor",
     kernel<pq2_linear>()},
    // For a loaded model: see Linear::frozen.
    {"_pq2_frozen_linear(Tensor x, Tensor packed, Tensor? bias, int group, int bits, Tensor? digits, Tensor? "
     "following) -> Tensor",
     kernel<pq2_frozen_linear>()},
    {"_pq2_linear_backward(Tensor grad, Tensor packed, int group, int bits=2) -> Tensor",
     kernel<pq2_linear_backward>()},
};

}  // namespace

}  // namespace tilewright::ops
