"""The results and gradients of the transform, the norm and SwiGLU."""

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import FORMATS
from tests.hadamard import reference
from tests.hadamard.reference import DTYPES, assert_meets_error_rule, every_dtype, every_operator, operands
from tests.helpers.accuracy import assert_error_rule, outputs_and_gradients
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

# Every block, narrow rows that share a GPU block, rows of several pieces, and widths that leave part of a warp idle.
BLOCKS_AND_WIDTHS = [
    *[(32, 32), (32, 288), (64, 1088), (128, 128), (256, 2816), (512, 2560), (512, 9728), (1024, 5120)],
    *[(32, 96), (256, 256), (128, 384), (512, 512)],
    *[(1024, 17408), (2048, 6144), (4096, 12288), (8192, 8192), (8192, 32768), (32, 32768)],
]
every_block_and_width = pytest.mark.parametrize(("block", "width"), BLOCKS_AND_WIDTHS)


def many_rows(device, width):
    """Enough that a GPU takes its kernel for long rows, and that its blocks loop."""
    return 3 if device.type == "cpu" else 4_000_000 // width + 1


@every_dtype
@every_block_and_width
def test_the_error_rule(device, dtype, block, width):
    for rows in {1, many_rows(device, width)}:
        args = (*operands([rows, width], dtype, device), block)
        with poisoned_allocations():
            results = every_operator(tw, *args)
        assert_meets_error_rule(results, *args)


@every_dtype
@every_block_and_width
def test_fused_operators_give_the_bits_of_unfused_ones_in_any_batch(device, dtype, block, width):
    x, other, weight, signs = operands([max(many_rows(device, width), 9), width], dtype, device)
    x[0, : width // 2], x[1, 3], x[2, 5], x[3] = 0, torch.nan, torch.inf, -0.0
    results = every_operator(tw, x, other, weight, signs, block)
    _, _, norm, fused_norm, fused_add, total, gated, fused_gate = results
    unfused = [tw.hadamard(value, block, signs) for value in (norm, tw.rms_norm(total, weight), gated)]
    assert_same_bits([fused_norm, fused_add, fused_gate], unfused)
    torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)
    for rows in (slice(1), slice(8), slice(-1, None)):
        assert_same_bits(every_operator(tw, x[rows], other[rows], weight, signs, block), [r[rows] for r in results])


def test_signs_come_first_and_in_the_inverse_last(device, operator):
    x, signs = torch.ones(64, device=device), torch.tensor([-1] + [1] * 63, device=device)
    assert operator("hadamard")(x, 64, signs).tolist() == [7.75] + [-0.25] * 63
    assert operator("hadamard")(x, 64, signs, True).tolist() == [-8] + [0] * 63


@pytest.mark.parametrize("block", [64, 1024])
def test_the_matrix_is_sylvesters(device, block):
    assert torch.equal(tw.hadamard(torch.eye(block, device=device), block).cpu(), reference.sylvester(block).float())


def test_the_scale_comes_before_the_butterflies(device):
    x = torch.zeros(1024, device=device)
    x[:2] = 2.0**127
    assert tw.hadamard(x).tolist() == [2.0**123, 0] * 512


SIGN_TYPES = [torch.int8, torch.int16, torch.int32, torch.int64, *DTYPES, torch.float64, *FORMATS]
# For the kernels of few, of long and of narrow rows.
each_kernel = pytest.mark.parametrize(("rows", "width"), [(5, 2048), (700, 2048), (1400, 512)])


@each_kernel
@pytest.mark.parametrize("sign_type", [*SIGN_TYPES, torch.uint8, torch.bool], ids=str)
def test_a_bad_sign_gives_nan_on_a_gpu(gpu, monkeypatch, rows, width, sign_type):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    x, other, weight, _ = operands([rows, width], torch.bfloat16, gpu)
    nearly_one = [1 + 2**-40] if sign_type == torch.float64 else [1 + 2**32] if sign_type == torch.int64 else []
    for place, value in enumerate([0, *([] if sign_type == torch.bool else [2, -2]), *nearly_one], start=133):
        values = torch.ones(width, dtype=torch.float64)
        values[place] = value
        signs = (values if sign_type.is_floating_point else values.long()).to(sign_type).to(gpu)
        for view in (signs, signs.view(torch.uint8).view(width, -1).repeat(1, 2).view(sign_type)[:, 0]):
            for result in [
                tw.hadamard(x, 128, view),
                tw.rms_norm_hadamard(x, weight, block=128, signs=view),
                tw.add_rms_norm_hadamard(x, other, weight, block=128, signs=view)[0],
                tw.swiglu_hadamard(x, other, 128, view),
            ]:
                assert result[:, 128:256].isnan().all()
            assert tw.hadamard(x, 128, view, inverse=True)[:, place].isnan().all()


@each_kernel
def test_signs_and_weights_of_any_dtype(device, rows, width):
    x, other, weight, signs = operands([5 if device.type == "cpu" else rows, width], torch.bfloat16, device)
    expected = every_operator(tw, x, other, weight, signs, 512)
    for sign_type in SIGN_TYPES:
        for view in (signs.to(sign_type), signs.repeat_interleave(2).to(sign_type)[::2]):
            assert_same_bits(every_operator(tw, x, other, weight, view, 512), expected)
    for weight_type in DTYPES:
        assert_same_bits(every_operator(tw, x, other, weight.to(weight_type), signs, 512), expected)
    ones = torch.ones_like(signs)
    assert_same_bits(every_operator(tw, x, other, weight, None, 512), every_operator(tw, x, other, weight, ones, 512))


@every_dtype
@pytest.mark.parametrize("width", [1, 7, 100, 1001, 4099, 20001])
def test_norm_and_swiglu_of_any_width(device, dtype, width):
    x, other, weight, _ = operands([2, 7, width], dtype, device)
    with poisoned_allocations():
        results = tw.rms_norm(x, weight, 0.5), tw.swiglu(x, other)
    formulas = (lambda x, _, weight: reference.rms_norm(x, weight, 0.5), lambda x, up, _: reference.swiglu(x, up))
    for result, formula in zip(results, formulas, strict=True):
        exact = formula(x.double(), other.double(), weight.double())
        assert_error_rule(result, exact, formula(x, other, weight), exact)


@every_dtype
@pytest.mark.parametrize(("block", "width"), [(32, 96), (1024, 5120), (4096, 12288)])
def test_any_layout(device, dtype, block, width):
    args = operands([2, 3, width], dtype, device)
    expected = every_operator(tw, *args, block)
    for index, tensor in enumerate(args):
        for view in layouts(tensor).values():
            assert_same_bits(every_operator(tw, *args[:index], view, *args[index + 1 :], block), expected)
    x, other, *rest = args
    broadcast = every_operator(tw, x[:1, :1].expand_as(x), other[:1, :1].expand_as(x), *rest, block)
    assert_same_bits(broadcast, [result[:1, :1].expand_as(x) for result in expected])


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 64)])
def test_empty(device, shape):
    assert all(result.shape == shape for result in every_operator(tw, *operands(shape, torch.float16, device), 32))


@every_dtype
def test_gradients(device, dtype):
    *leaves, signs = operands([3, 5, 512], dtype, device)
    grads = list(torch.randn(8, 3, 5, 512, device=device).to(dtype))

    def evaluate(function, index, convert=lambda tensor: tensor):
        def one_result(*args):
            return function(*args, signs, 128)[index : index + 1 + (index == 4)]

        return outputs_and_gradients(one_result, map(convert, leaves), [*map(convert, grads[: 1 + (index == 4)])])

    for index in [0, 1, 2, 3, 4, 6, 7]:
        ours = evaluate(lambda *args: every_operator(tw, *args), index)
        exact = evaluate(reference.every_formula, index, torch.Tensor.double)
        for tensors in zip(ours, exact, evaluate(reference.every_formula, index), exact, strict=True):
            assert_error_rule(*tensors, name=f"operator {index}")


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (1,),
        (0, 8),
        (4, 0),
        (3, 1001),
        (5000, 8),
        (999, 72),
        (333, 77),
        (70, 2056),
        (1500, 601),
        (5, 8200),
        (3, 9001),
        (3, 32768),
        (3, 20001),
    ],
    ids=str,
)
def test_gradients_of_any_shape_and_layout(device, dtype, shape):
    *leaves, _ = operands(shape, dtype, device)
    grads = list(torch.randn(2, *shape, device=device).to(dtype))

    def evaluate(ops, convert=lambda tensor: tensor):
        def both(x, up, weight):
            return [ops.rms_norm(x, weight, 0.5), ops.swiglu(up, up.flip(-1))]

        return outputs_and_gradients(both, map(convert, leaves), [*map(convert, grads)])

    with poisoned_allocations():
        ours = evaluate(tw)
    exact = evaluate(reference, torch.Tensor.double)
    for tensors in zip(ours, exact, evaluate(reference), exact, strict=True):
        assert_error_rule(*tensors)
    assert_same_bits(evaluate(tw, lambda tensor: layouts(tensor)["every other"]), ours)
    x, _, weight = leaves
    assert_same_bits(torch.autograd.grad(tw.rms_norm(x.requires_grad_(), weight, 0.5), x, grads[0]), ours[2:3])


def test_second_gradients(device):
    *leaves, signs = operands([4, 128], torch.float32, device)

    def second_gradients(function, dtype):
        args = [leaf.to(dtype).requires_grad_() for leaf in map(torch.clone, leaves)]
        loss = sum(result.sin().sum() for result in function(*args, signs, 64))
        first = torch.autograd.grad(loss, args, create_graph=True)
        return [grad.double() for grad in torch.autograd.grad(sum(grad.square().sum() for grad in first), args)]

    ours = second_gradients(lambda *args: every_operator(tw, *args), torch.float32)
    torch.testing.assert_close(ours, second_gradients(reference.every_formula, torch.float64), rtol=1e-3, atol=1e-3)


def test_more_than_2_to_the_31_elements(gpu):
    x, _, weight, signs = operands([7, 5120], torch.bfloat16, gpu)
    out = tw.rms_norm_hadamard(x.repeat(60_000, 1), weight, signs=signs)
    assert out.numel() > 2**31
    assert_same_bits([out[:7], out[-7:]], [tw.rms_norm_hadamard(x, weight, signs=signs)] * 2)
