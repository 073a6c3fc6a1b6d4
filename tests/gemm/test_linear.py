"""linear: its values, and that a row's bits do not depend on the batch."""

import random

import pytest
import torch
from torch.nn import functional

from tests.gemm.cases import PRECISIONS, every_precision
from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tilewright import linear


def random_operands(device, precision, batch, k, n):
    """x, the weight, the bias and the output's gradient."""
    shapes = [(*batch, k), (n, k), (n,), (*batch, n)]
    return [torch.randn(shape, device=device, dtype=PRECISIONS[precision]) for shape in shapes]


def check(precision, *operands, grad):
    tf32 = precision == "tf32"
    with poisoned_allocations():
        assert_matches_formula(
            lambda *args: [linear(*args, allow_tf32=tf32)],
            lambda *args: [functional.linear(*args)],
            operands,
            [grad],
            tf32,
        )


@every_precision
@pytest.mark.parametrize(
    ("batch", "k", "n"),
    [
        ((), 8, 8),
        ((1,), 1, 1),
        ((2, 3), 33, 7),
        ((7,), 1032, 264),
        ((100,), 520, 136),
        ((2, 0), 8, 8),
        ((3,), 0, 5),
        ((3,), 5, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("bias", [False, True])
def test_values_and_gradients(device, precision, batch, k, n, bias):
    *operands, grad = random_operands(device, precision, batch, k, n)
    check(precision, *operands[: 2 + bias], grad=grad)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("rows", [1, 9, 64, 65, 200])
@pytest.mark.parametrize("n", [1032, 4096, 8200, 16392])
def test_few_rows_in_every_tile(gpu, precision, rows, n):
    *operands, grad = random_operands(gpu, precision, [rows], 2056, n)
    check(precision, *operands, grad=grad)


@every_precision
@pytest.mark.parametrize("place", range(4), ids=["x", "weight", "bias", "grad"])
def test_any_strides(device, precision, place):
    operands = random_operands(device, precision, [19], 264, 136)
    for view in layouts(operands[place]).values():
        operands[place] = view
        check(precision, *operands[:3], grad=operands[3])


def assert_rows_keep_their_bits(x, weight, bias, tf32):
    whole, draw = linear(x, weight, bias, tf32), random.Random(0)
    for count in (count for count in (1, 2, 7, 16, 63, 65, 129, 300, 1100) if count < len(x)):
        first = draw.randrange(len(x) - count)
        chosen = torch.randperm(len(x), device=x.device)[:count]
        for rows in (slice(first, first + count), chosen):
            assert_same_bits([linear(x[rows], weight, bias, tf32)], [whole[rows]])
    assert_same_bits([linear(x[3], weight, bias, tf32)], [whole[3]])
    for view in layouts(x[:9]).values():
        assert_same_bits([linear(view, weight, bias, tf32)], [whole[:9]])


@every_precision
@pytest.mark.parametrize(("k", "n"), [(64, 32), (47, 349), (1032, 264), (1024, 1031), (1001, 136), (512, 4096)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_row_keeps_its_bits_in_any_batch(device, precision, k, n, transposed):
    x, weight, bias, _ = random_operands(device, precision, [5000 if device.type == "cuda" else 100], k, n)
    assert_rows_keep_their_bits(x, weight.T.contiguous().T if transposed else weight, bias, precision == "tf32")


@every_precision
@pytest.mark.parametrize(("k", "n"), [(33, 23), (520, 264)])
def test_a_nan_stays_in_its_row(device, precision, k, n):
    x, weight, *_ = random_operands(device, precision, [20], k, n)
    x[5::7, 0] = x[5::7, -1] = torch.nan
    out = linear(x, weight, None, precision == "tf32")
    assert torch.equal(out.isnan(), x[:, :1].isnan().expand_as(out))


@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(device, transposed):
    x, weight, bias, _ = random_operands(device, "fp64", [2, 3], 4, 5)
    leaves = [tensor.requires_grad_() for tensor in (x, weight.T.contiguous().T if transposed else weight, bias)]
    assert torch.autograd.gradcheck(linear, leaves) and torch.autograd.gradgradcheck(linear, leaves)
    assert torch.autograd.grad(linear(*leaves).sum(), leaves[1])[0].stride() == leaves[1].stride()


@pytest.mark.parametrize("wanted", range(3), ids=["x", "weight", "bias"])
def test_each_gradient_alone(device, wanted):
    *operands, grad = random_operands(device, "fp64", [2, 3], 4, 5)
    leaf = operands[wanted].requires_grad_()
    actual, expected = (torch.autograd.grad(op(*operands), leaf, grad) for op in (linear, functional.linear))
    torch.testing.assert_close(actual, expected)


def test_autocast(device):
    x, weight, bias, _ = random_operands(device, "fp32", [3], 8, 4)
    with torch.autocast(device.type, torch.bfloat16):
        out = linear(x, weight.requires_grad_(), bias)
    out.sum().backward()
    assert (out.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(), (4, 8)], r"x must have one dimension or more"),
        ([(2, 8), (8,)], r"weight must .*\[N, K\].*\[8\]"),
        ([(2, 8), (4, 7)], r"weight must .*\[4, 8\].*\[4, 7\]"),
        ([(2, 8), (4, 8), (5,)], r"bias must .*\[4\].*\[5\]"),
    ],
)
def test_bad_shapes(device, operator, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        operator("linear")(*(torch.ones(shape, device=device) for shape in shapes))


def test_bad_dtypes_and_too_many_rows(device):
    weight = torch.ones(4, 8, device=device)
    with pytest.raises(RuntimeError, match=r"weight must .*bfloat16.*float32"):
        linear(weight.bfloat16(), weight)
    with pytest.raises(RuntimeError, match=r"x must .*int64"):
        linear(weight.long(), weight.long())
    with pytest.raises(RuntimeError, match=r"x must have at most 2146435072 rows, got shape \[2147483648, 8\]"):
        linear(weight[0].expand(2**31, 8), weight)


def test_rows_that_lie_far_apart_keep_their_bits(gpu):
    x, weight, bias, _ = random_operands(gpu, "fp32", [2], 264, 136)
    far = torch.empty(2, 2**29 + 64, device=gpu)[:, :264].copy_(x)
    assert_same_bits([linear(far, weight, bias)], [linear(x, weight, bias)])
