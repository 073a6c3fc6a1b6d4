"""The kernels that AMD's GPUs get, run on the CPU with 64 and with 32 lanes, against the CPU path."""

import pytest
import torch

from tests.emulation.build import CHIPS
from tests.fp8.reference import (
    E4M3,
    E5M2,
    FORMATS,
    assert_sums_columns,
    every_format,
    every_input,
    random_values,
    scalar,
)
from tests.gemm.cases import Segments, every_precision
from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import assert_same_bits, layouts
from tests.mxfp8.reference import either_layout

CPU = torch.ops.tilewright


def assert_equals_cpu(emulated, run):
    assert_same_bits(run(emulated), run(CPU))


def with_special_values(x):
    specials = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0]).to(x.dtype)
    x.view(-1)[torch.randint(x.numel(), [6])] = specials
    return x


# Small tiles, large tiles, transposed rows that are not aligned, nothing aligned, and a batch.
SHAPES = [(48, 96), (272, 192), (131, 264), (133, 131), (2, 64, 128)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@every_input
@either_layout
@every_shape
def test_mxfp8(emulated, source, swizzle, shape):
    x = with_special_values(random_values(shape, source, "cpu"))

    def run(ops):
        results = list(ops.mxfp8_quantize_both(x, E5M2, "floor", swizzle))
        for dim in (-1, -2):
            pair = ops.mxfp8_quantize(x, E4M3, dim, "ceil", swizzle)
            results += [*pair, ops.mxfp8_dequantize(*pair, source, dim, swizzle)]
        return results

    assert_equals_cpu(emulated, run)


@every_input
@either_layout
@every_shape
def test_mxfp8_fused(emulated, source, swizzle, shape):
    grad, x = torch.randn(shape).to(source), torch.randn(*shape[:-1], 2 * shape[-1]).to(source)
    options = (E4M3, "ceil", swizzle)
    *casts, sums = emulated.mxfp8_quantize_both_dbias(grad, *options)
    assert_same_bits(casts, CPU.mxfp8_quantize_both(grad, *options))
    assert_sums_columns(sums, grad)
    assert_equals_cpu(emulated, lambda ops: ops.mxfp8_quantize_both_gated(x, "gelu", *options))
    assert_equals_cpu(emulated, lambda ops: ops.mxfp8_quantize_both_gated_backward(grad, x, "silu", *options))


def test_mxfp8_sums_do_not_depend_on_the_lanes_or_the_tile(libraries):
    grad = torch.randn(400, 256)
    views = [grad, layouts(grad)["offset"]]
    sums = [getattr(torch.ops, chip).mxfp8_quantize_dbias(view)[2] for chip in CHIPS for view in views]
    assert_same_bits(sums, sums[:1] * 4)


def test_layouts(emulated):
    scale = scalar(3, "cpu")
    for x in layouts(random_values([160, 96], torch.bfloat16, "cpu")).values():
        assert_equals_cpu(emulated, lambda ops, x=x: ops.mxfp8_quantize_both(x))
        assert_equals_cpu(emulated, lambda ops, x=x: ops.mxfp8_quantize(x, None, -2))
        assert_equals_cpu(emulated, lambda ops, x=x: ops.fp8_cast_transpose(x, scale))


@every_format
def test_every_fp8_conversion(emulated, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    codes, one = torch.arange(256).to(torch.uint8).view(dtype), scalar(1, "cpu")
    assert_equals_cpu(
        emulated, lambda ops: [ops.fp8_cast(x, one, dtype), ops.fp8_dequantize(codes, one, torch.float32)]
    )


@every_input
@every_shape
def test_fp8_casts(emulated, source, shape):
    x, scale = with_special_values(random_values(shape, source, "cpu")), scalar(3, "cpu")

    def run(ops):
        amax = scalar(0, "cpu")
        data, data_t = ops.fp8_cast_transpose(x, scale, FORMATS[2], amax)
        results = [data, data_t, amax, ops.fp8_cast(x, scale), ops.fp8_amax(x), ops.transpose(x), ops.transpose(data)]
        for block in ([1, 128], [128, 128], [1, -1]):
            pair = ops.fp8_quantize_blockwise(x, E4M3, block)
            results += [*pair, ops.fp8_dequantize(*pair, source), *ops.fp8_quantize_blockwise_both(x, E5M2, block)]
        return results

    assert_equals_cpu(emulated, run)


@pytest.mark.parametrize("cols", [8, 1024, 2048, 4096])
def test_fp8_rows_within_and_across_warps(emulated, cols):
    x = random_values([9, cols], torch.bfloat16, "cpu")
    assert_equals_cpu(emulated, lambda ops: ops.fp8_quantize_blockwise(x, E4M3, [1, -1]))


@every_input
@pytest.mark.parametrize("shape", [(272, 192), (133, 131)], ids=str)
def test_fp8_column_sums(emulated, source, shape):
    (grad, x), scale = torch.randn(2, *shape).to(source), scalar(3, "cpu")
    *casts, sums = emulated.fp8_cast_transpose_dbias(grad, scale)
    assert_same_bits(casts, CPU.fp8_cast_transpose(grad, scale))
    assert_sums_columns(sums, grad)
    assert_equals_cpu(emulated, lambda ops: ops.fp8_cast_transpose_dact_dbias(grad, x, "gelu", scale)[:2])


def test_lists_longer_than_one_launch_takes(emulated):
    xs = [torch.randn(3 + index, 16) for index in range(60)]
    histories = torch.rand(60, 300)

    def run(ops):
        amaxes = [ops.fp8_amax(x) for x in xs]
        scales, shifted = [ops.fp8_scale_from_amax(amax) for amax in amaxes], histories.clone()
        outs, outs_t = ops.fp8_multi_cast_transpose(xs, scales)
        ops.fp8_update_scales(amaxes, list(shifted), scales)
        return [*outs, *outs_t, *amaxes, *scales, shifted]

    assert_equals_cpu(emulated, run)


def differentiable(ops, case):
    """The chip's segment_matmul, with its own gradients."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, other, bias):
            ctx.save_for_backward(inputs, other)
            return ops.segment_matmul(inputs, case.ptr, other, bias, case.tf32)

        @staticmethod
        def backward(ctx, grad):
            return ops._segment_matmul_backward(grad, case.ptr, *ctx.saved_tensors, True, False, case.tf32)

    return lambda *operands: [Product.apply(*operands)]


@every_precision
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [([5, 0, 70, 1], 40, 24), ([150, 3], 72, 136), ([33, 90], 67, 13), ([900], 16, 8), ([4], 0, 3)],
    ids=str,
)
def test_segment_matmul_and_its_gradients(emulated, precision, sizes, k, n):
    case = Segments.random("cpu", precision, sizes, k, n, before=2, after=3)
    case.operator = differentiable(emulated, case)
    case.check()


@every_precision
def test_a_row_of_linear_keeps_its_bits_in_either_tile(emulated, precision):
    case = Segments.random("cpu", precision, [70], 152, 72)
    x, weight, bias = case.inputs, case.other[0].T.contiguous(), case.bias[0]
    assert_same_bits([emulated.linear(x[5], weight, bias)], [emulated.linear(x, weight, bias)[5]])


@every_precision
def test_grouped_matmul_in_any_layout(emulated, precision):
    case = Segments.random("cpu", precision, [70], 48, 72)
    a, b = case.inputs, case.other[0]
    lefts, rights = (list(layouts(matrix).values()) for matrix in (a, b))
    for out in emulated.grouped_matmul([*lefts, a], [b, *rights], None, False):
        assert_error_rule(out, a.double() @ b.double(), a @ b, a.double().abs() @ b.double().abs())
