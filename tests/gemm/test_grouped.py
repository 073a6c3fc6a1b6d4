import pytest
import torch

from tests.gemm.cases import PRECISIONS, every_precision
from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import layouts, poisoned_allocations
from tilewright import H100, explain, grouped_matmul

MIXED = [(5, 3, 7), (0, 4, 4), (130, 64, 72), (4, 0, 6), (9, 8, 0), (1, 1, 1), (65, 200, 33)]


def random_operands(device, precision, shapes):
    """Inputs, others, biases and output gradients."""
    sizes = zip(*(((m, k), (k, n), (n,), (m, n)) for m, k, n in shapes), strict=True)
    return [[torch.randn(size, device=device, dtype=PRECISIONS[precision]) for size in kind] for kind in sizes]


def check(inputs, others, biases, grads, tf32=False):
    count = len(inputs)

    def operator(*flat):
        return grouped_matmul(list(flat[:count]), list(flat[count : 2 * count]), list(flat[2 * count :]) or None, tf32)

    def formula(*flat):
        return [
            torch.addmm(flat[2 * count + i], flat[i], flat[count + i]) if biases else flat[i] @ flat[count + i]
            for i in range(count)
        ]

    with poisoned_allocations():
        assert_matches_formula(operator, formula, inputs + others + biases, grads, tf32)


@every_precision
@pytest.mark.parametrize("bias", [False, True])
def test_mixed_shapes(device, precision, bias):
    inputs, others, biases, grads = random_operands(device, precision, MIXED)
    check(inputs, others, biases if bias else [], grads, precision == "tf32")


@every_precision
@pytest.mark.parametrize(
    "shapes",
    [
        [(1500, 520, 1032), (700, 1024, 520), (3, 5, 7)],
        [(100_003, 64, 40), (10, 8, 8), (30_000, 17, 3)],
        [(30, 50_000, 20)],
        [(1 + i % 5, 8, 4) for i in range(1100)],
    ],
    ids=["large", "tall", "deep", "many"],
)
def test_sizes(gpu, precision, shapes):
    inputs, others, biases, grads = random_operands(gpu, precision, shapes)
    check(inputs, others, biases, grads, precision == "tf32")


@every_precision
@pytest.mark.parametrize("kind", range(4), ids=["inputs", "others", "biases", "grads"])
def test_any_strides(device, precision, kind):
    operands = random_operands(device, precision, [(70, 40, 24), (16, 8, 16)])
    for view in layouts(operands[kind][0]).values():
        operands[kind][0] = view
        check(*operands, precision == "tf32")


def test_no_matrices():
    assert grouped_matmul([], []) == []
    assert grouped_matmul([], [], []) == []


def test_each_output_may_be_changed_in_place(device):
    inputs, others, _, _ = random_operands(device, "fp64", [(3, 4, 5), (2, 4, 5)])
    first, second = grouped_matmul([x.requires_grad_() for x in inputs], others)
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
    (first.mul_(2).sum() + second.mul_(3).sum()).backward()
    for x, other, factor in zip(inputs, others, (2, 3), strict=True):
        torch.testing.assert_close(x.grad, factor * other.sum(1).expand_as(x))


def test_some_operands_frozen_and_an_output_unused(device):
    inputs, others, biases, _ = random_operands(device, "fp64", [(3, 4, 5), (2, 3, 2), (4, 2, 3)])
    leaves = [tensor.requires_grad_() for tensor in (inputs[0], others[1], biases[1], others[2])]
    actual, expected = (
        torch.autograd.grad(outs[0].square().sum() + outs[1].square().sum(), leaves, allow_unused=True)
        for outs in (grouped_matmul(inputs, others, biases), list(map(torch.addmm, biases, inputs, others)))
    )
    torch.testing.assert_close(actual, expected)


def test_first_and_second_derivatives(device):
    inputs, others, biases, _ = random_operands(device, "fp64", [(3, 2, 2), (2, 3, 1)])
    others[0] = others[0].T
    leaves = [tensor.requires_grad_() for tensor in inputs + others + biases]

    def operator(*flat):
        return tuple(grouped_matmul(list(flat[:2]), list(flat[2:4]), list(flat[4:])))

    assert torch.autograd.gradcheck(operator, leaves)
    assert torch.autograd.gradgradcheck(operator, leaves)


def test_any_sequence_of_tensors():
    weights = torch.nn.ParameterList([torch.ones(2, 1)])
    (out,) = grouped_matmul((torch.ones(3, 2),), weights)
    out.sum().backward()
    assert weights[0].grad.tolist() == [[3.0], [3.0]]


def test_autocast(device):
    inputs, others, biases, _ = random_operands(device, "fp32", [(3, 4, 5)])
    with torch.autocast(device.type, torch.bfloat16):
        (out,) = grouped_matmul(inputs, [others[0].requires_grad_()], biases)
    out.sum().backward()
    assert (out.dtype, others[0].grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_large_gemms_get_launches_of_their_own(gpu, precision):
    shapes = [(200_000, 128, 256), (70, 264, 40), (0, 8, 8), (5, 3, 7), (90_000, 520, 264)]
    inputs, others, biases, grads = random_operands(gpu, precision, shapes)
    assert "cutlass" not in explain(grouped_matmul, inputs, others, gpu=H100)["forward"].name
    check(inputs, others, biases, grads, False)
