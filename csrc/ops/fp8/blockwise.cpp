// Quantising with a scale per block, and dequantising: schemas, argument checks and allocation.
#include "ops/fp8/call.h"

namespace tilewright::ops {
namespace {

using fp8::Block;
using fp8::kBlockSize;

Block parse_block(const Checks& check, const Sizes& block) {
  if (block == Sizes{1, kBlockSize}) return Block::kRun;
  if (block == Sizes{kBlockSize, kBlockSize}) return Block::kSquare;
  if (block == Sizes{1, -1}) return Block::kLine;
  check.fail("block must be [1, 128], [128, 128] or [1, -1], got ", shape_text(block));
}

class BlockwiseCall : public Fp8Call {
 public:
  BlockwiseCall(const char* op, const Tensor& x, OptionalType dtype, const Sizes& block, bool power_of_two)
      : Fp8Call(op, {"x", x}), dtype_(fp8_dtype(dtype)) {
    if (x.dim() < 2) fail("x must have two dimensions or more, got shape ", shape_text(x.sizes()));
    narrow_floating({"x", x});
    const DType codes = format("dtype", dtype_);
    problem = fp8::Cast::of_blocks(input({"x", x}, Flatten::kToStack), codes, parse_block(*this, block),
                                   rule(dtype_, 0, power_of_two));
  }

  // Data of this shape and its scale_inv, which the problem is to write through `out` and `scales`.
  std::tuple<Tensor, Tensor> allocate(const Sizes& sizes, TensorView& out, fp8::BlockScales& scales) const {
    const Block block = problem.options.block;
    Tensor data = allocator.of(dtype_).shaped(sizes);
    Tensor scale_inv = empty_block_scales(sizes, block);
    if (data.numel() == 0 && scale_inv.numel() > 0) torch::stable::fill_(scale_inv, 1);  // whole rows of nothing
    out = as_flat(data, Flatten::kToStack);
    scales = {as_flat(scale_inv, Flatten::kToStack), nullptr};
    return {data, scale_inv};
  }

  fp8::Cast problem{};

 private:
  ScalarType dtype_;
};

std::tuple<Tensor, Tensor> fp8_quantize_blockwise(const Tensor& x, OptionalType dtype, const Sizes& block,
                                                  bool power_of_two) {
  BlockwiseCall call("fp8_quantize_blockwise", x, dtype, block, power_of_two);
  const auto plain = call.allocate(sizes_of(x), call.problem.operands.out, call.problem.options.scales);
  call.run(call.problem);
  return plain;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fp8_quantize_blockwise_both(const Tensor& x, OptionalType dtype,
                                                                       const Sizes& block, bool power_of_two) {
  BlockwiseCall call("fp8_quantize_blockwise_both", x, dtype, block, power_of_two);
  Sizes sizes = sizes_of(x);
  const auto plain = call.allocate(sizes, call.problem.operands.out, call.problem.options.scales);
  std::swap(sizes.end()[-2], sizes.end()[-1]);
  const auto transposed = call.allocate(sizes, call.problem.operands.out_t, call.problem.options.scales_t);
  call.run(call.problem);
  return std::tuple_cat(plain, transposed);
}

// Where two kinds of block give scales of the same shape, they are the same blocks.
Block block_of_scales(const Checks& check, const Tensor& data, const Tensor& scale_inv) {
  std::string shapes;
  for (const Block block : {Block::kRun, Block::kSquare, Block::kLine}) {
    if (data.dim() < 2) break;
    const Sizes shape = scale_shape(sizes_of(data), block);
    if (shape == sizes_of(scale_inv)) return block;
    shapes += " or shape " + shape_text(shape);
  }
  check.fail("scale_inv must have one element", shapes, ", got shape ", shape_text(scale_inv.sizes()));
}

Tensor fp8_dequantize(const Tensor& data, const Tensor& scale_inv, OptionalType optional_dtype) {
  constexpr int kWhole = fp8::Dequantize::kWhole;
  Fp8Call call("fp8_dequantize", {"data", data});
  const ScalarType dtype = optional_dtype.value_or(ScalarType::BFloat16);
  call.format("data", data.scalar_type());
  call.narrow_floating("dtype", dtype);
  call.dtype({"scale_inv", scale_inv}, ScalarType::Float);
  const bool blocks = scale_inv.numel() != 1;
  const Block block = blocks ? block_of_scales(call, data, scale_inv) : Block{};
  const Flatten form = blocks ? Flatten::kToStack : Flatten::kToMatrix;
  TensorView codes = call.input({"data", data}, form);
  if (form == Flatten::kToMatrix && !codes.empty() && codes.rows_join())
    codes = codes.with_cols(codes.rows * codes.cols);
  const TensorView scales = call.input({"scale_inv", scale_inv}, form);
  Tensor out = call.allocator.of(dtype).shaped(data.sizes());
  call.run(blocks ? fp8::Dequantize::of_blocks(codes, scales, block, as_flat(out))
                  : fp8::Dequantize{codes, scales, kWhole, kWhole, as_flat(out)});
  return out;
}

// A dtype of None means float8_e4m3fn, or bfloat16 when dequantising.
const Operators operators{
    {"fp8_quantize_blockwise(Tensor x, ScalarType? dtype=None, int[] block=[1, 128], bool power_of_two=False) -> "
     "(Tensor, Tensor)",
     kernel<fp8_quantize_blockwise>()},
    {"fp8_quantize_blockwise_both(Tensor x, ScalarType? dtype=None, int[] block=[1, 128], bool power_of_two=False) -> "
     "(Tensor, Tensor, Tensor, Tensor)",
     kernel<fp8_quantize_blockwise_both>()},
    {"fp8_dequantize(Tensor data, Tensor scale_inv, ScalarType? dtype=None) -> Tensor", kernel<fp8_dequantize>()},
};

}  // namespace

}  // namespace tilewright::ops
