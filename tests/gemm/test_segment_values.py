"""segment_matmul and its gradients against float64, over the shapes that reach each kernel."""

import dataclasses
import random

import pytest
import torch

from tests.gemm.cases import PRECISIONS, Segments, every_precision
from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import layouts, poisoned_allocations
from tilewright import segment_matmul

RAGGED = [0, 1, 63, 64, 65, 0, 0, 127, 128, 129, 300, 7, 0]


@every_precision
@pytest.mark.parametrize(
    ("k", "n"),
    [
        (1, 1),
        (3, 5),
        (8, 8),
        (32, 32),
        (30, 50),
        (40, 24),
        (64, 64),
        (72, 136),
        (97, 100),
        (98, 97),
        (128, 128),
        (129, 259),
        (256, 256),
        (520, 264),
        (1433, 64),
        (300, 500),
    ],
)
def test_widths(device, precision, k, n):
    Segments.random(device, precision, RAGGED, k, n, before=3, after=5).check()


@every_precision
@pytest.mark.parametrize(("k", "n"), [(32, 32), (64, 64), (128, 128), (256, 256), (264, 392), (100, 47), (301, 349)])
def test_groups_that_span_many_blocks(gpu, precision, k, n):
    Segments.random(gpu, precision, [70_001, 0, 3, 41_000, 250, 9_999], k, n).check()


@pytest.mark.parametrize("precision", ["bf16", "tf32", "fp32"])
@pytest.mark.parametrize(("k", "n"), [(24, 32), (64, 56)])
@pytest.mark.parametrize("transposed", [False, True])
def test_enough_rows_for_ranges_to_be_claimed(gpu, precision, k, n, transposed):
    case = Segments.random(gpu, precision, [700_001, 0, *[3, 90] * 40, 400_000, 250], k, n, after=77)
    if transposed:
        case.other = case.other.mT.contiguous().mT
    case.check()


@every_precision
@pytest.mark.parametrize(("k", "n"), [(32, 32), (64, 40), (128, 128)])
def test_each_gradient_alone(device, precision, k, n):
    """Asked for one gradient, the backward pass takes other kernels than for both."""
    case = Segments.random(device, precision, [*RAGGED, 3000], k, n, bias=False, after=5)
    for alone in range(2):

        def with_one_leaf(op, alone=alone):
            return lambda *operands: op(*(t if i == alone else t.detach() for i, t in enumerate(operands)))

        with poisoned_allocations():
            assert_matches_formula(
                with_one_leaf(case.operator), with_one_leaf(case.formula), case.operands, [case.grad], case.tf32
            )


@pytest.mark.parametrize("precision", ["bf16", "fp16", "tf32", "fp32"])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts_of_every_tile_height(gpu, precision, transposed):
    case = Segments.random(gpu, precision, [*range(0, 270, 13), 256, 513, 4500], 1032, 2056)
    if transposed:
        case.other = case.other.mT.contiguous().mT
    case.check()


@every_precision
@pytest.mark.parametrize(("k", "n"), [(64, 32), (328, 264)])
@pytest.mark.parametrize("name", ["inputs", "other", "bias", "grad"])
def test_any_strides(device, precision, k, n, name):
    case = Segments.random(device, precision, [130, 0, 14], k, n)
    for view in layouts(getattr(case, name)).values():
        dataclasses.replace(case, **{name: view}).check()


@pytest.mark.parametrize("precision", ["bf16", "tf32", "fp32"])
@pytest.mark.parametrize(("k", "n"), [(29, 27), (61, 58), (197, 140)])
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_of_every_alignment(device, precision, k, n, transposed):
    """Each operand's rows start `start` elements into lines of NaN that are `extra` longer than a multiple of 8."""
    case = Segments.random(device, precision, [259, 0, 1, 66], k, n)

    def placed(tensor, start, extra):
        *outer, width = tensor.shape
        lines = tensor.new_full([*outer, width // 8 * 8 + 16 + extra], torch.nan)
        return lines[..., start : start + width].copy_(tensor)

    for place in [(0, 1), (0, 2), (0, 4), (1, 0), (1, 1), (2, 0), (4, 0)]:
        other = placed(case.other.mT, *place).mT if transposed else placed(case.other, *place)
        inputs, grad = placed(case.inputs, *place), placed(case.grad, *place)
        dataclasses.replace(case, inputs=inputs, other=other, grad=grad).check()


@every_precision
@pytest.mark.parametrize(("k", "n"), [(64, 32), (328, 264)])
@pytest.mark.parametrize("name", ["inputs", "other", "bias", "grad"])
def test_broadcast_operands(device, precision, k, n, name):
    case = Segments.random(device, precision, [130, 0, 14], k, n)
    tensor = getattr(case, name)
    dataclasses.replace(case, **{name: tensor[:1].expand_as(tensor)}).check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("step", [1, 3])
def test_forms_of_ptr(device, dtype, on_cpu, step):
    case = Segments.random(device, "bf16", RAGGED, 32, 16)
    case.ptr = case.ptr.to("cpu" if on_cpu else device, dtype).repeat_interleave(step)[::step]
    case.check()


@every_precision
@pytest.mark.parametrize(("sizes", "k", "n"), [([0, 0], 8, 8), ([3, 2], 0, 8), ([3, 2], 8, 0), ([0], 0, 0)])
@pytest.mark.parametrize("after", [0, 4])
def test_empty_dimensions(device, precision, sizes, k, n, after):
    Segments.random(device, precision, sizes, k, n, after=after).check()


def test_no_groups(device):
    out, grad_inputs, grad_other, grad_bias = Segments.random(device, "bf16", [], 8, 16, before=2, after=3).run()
    assert (out.shape, grad_other.shape, grad_bias.shape) == ((5, 16), (0, 8, 16), (0, 16))
    assert not out.any() and not grad_inputs.any()


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes(device, seed):
    draw = random.Random(seed)
    longest = draw.choice([3, 40, 300] if device.type == "cpu" else [3, 300, 5000])
    sizes = [draw.randint(0, longest) * (draw.random() > 0.2) for _ in range(draw.randint(1, 24))]
    multiple = draw.choice([1, 4, 8, 8, 64])
    k, n = (multiple * draw.randint(1, draw.choice([70, 400]) // multiple) for _ in range(2))
    margins = draw.choice([0, 9]), draw.choice([0, 200])
    case = Segments.random(device, draw.choice(list(PRECISIONS)), sizes, k, n, draw.random() < 0.5, *margins)
    if draw.random() < 0.5:
        case.other = case.other.mT.contiguous().mT
    case.check()


@pytest.mark.parametrize(
    ("rows", "k", "n"), [(200_000, 32, 32), (50_000, 101, 47), (50_000, 128, 128), (3000, 256, 256), (64, 8192, 64)]
)
def test_long_fp32_sums_of_one_sign(device, rows, k, n):
    """The tensor cores' accumulator truncates, which shows most when nothing cancels."""
    case = Segments.random(device, "fp32", [rows], k, n)
    for tensor in (case.inputs, case.other, case.grad):
        tensor.uniform_(0.5, 1.5)
    case.check()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_most_groups(gpu, precision):
    groups = 2**20
    inputs, other, bias, grad = (
        torch.randint(-3, 4, shape, device=gpu).to(PRECISIONS[precision])
        for shape in [(groups, 8), (groups, 8, 8), (groups, 8), (groups, 8)]
    )
    results = Segments(inputs, torch.arange(groups + 1, device=gpu), other, bias, grad, False).run()
    expected = [
        (inputs[:, :, None] * other).sum(1) + bias,
        (other * grad[:, None]).sum(2),
        inputs[:, :, None] * grad[:, None],
        grad,
    ]
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize(("precision", "width"), [("bf16", 64), ("bf16", 512), ("fp32", 64), ("bf16", 349)])
def test_more_than_2_to_the_31_elements(gpu, precision, width):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GB of free GPU memory")
    rows = 2**31 // width + 1000
    tail = Segments.random(gpu, precision, [600], width, width)
    inputs = tail.inputs.new_zeros(rows, width)
    inputs[-600:] = tail.inputs
    other = torch.cat([tail.other, tail.other]).requires_grad_()
    out = segment_matmul(inputs, torch.tensor([0, rows - 600, rows]), other)
    (grad_other,) = torch.autograd.grad(out, other, inputs)
    exact = tail.inputs.double()
    torch.testing.assert_close(out[-600:].double(), exact @ tail.other[0].double(), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(grad_other[1].double(), exact.T @ exact, rtol=1e-2, atol=1e-2)
    assert not out[:-600].any() and not grad_other[0].any()
    del inputs, out
    torch.cuda.empty_cache()
