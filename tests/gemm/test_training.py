"""Derivatives, scripts, launches and memory."""

import itertools

import pytest
import torch

from tests.gemm.cases import Segments
from tests.helpers import promises
from tests.helpers.accuracy import outputs_and_gradients
from tilewright import grouped_matmul, segment_matmul

regimes = pytest.mark.parametrize(
    ("precision", "k", "n"),
    [("bf16", 64, 64), ("fp32", 64, 128), ("bf16", 520, 1032), ("fp16", 30, 7), ("bf16", 101, 349)],
)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 8, 16))
        self.bias = torch.nn.Parameter(torch.randn(3, 16))

    def forward(self, inputs: torch.Tensor, ptr: torch.Tensor) -> list[torch.Tensor]:
        hidden = segment_matmul(inputs, ptr, self.weight, self.bias)
        return grouped_matmul([hidden, inputs], [self.weight[0].T, self.weight[1]], [self.bias[0, :8], self.bias[1]])


def layer_args(device, rows):
    return torch.randn(rows, 8, device=device), torch.tensor([0, 2, 2, rows], device=device)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(device, wanted, transposed):
    case = Segments.random(device, "fp64", [2, 0, 3], 3, 2, before=1, after=1)
    if transposed:
        case.other = case.other.mT.contiguous().mT
    leaves = [tensor.requires_grad_(flag) for tensor, flag in zip(case.operands, wanted, strict=True)]
    assert torch.autograd.gradcheck(lambda *args: case.operator(*args)[0], leaves)
    assert torch.autograd.gradgradcheck(lambda *args: case.operator(*args)[0], leaves)


def twice_with_the_same_lists(x: torch.Tensor) -> list[torch.Tensor]:
    squares, biases = [x], [x[0]]
    return grouped_matmul(grouped_matmul(squares, squares, biases), squares, biases)


def test_a_script_keeps_its_lists(device):
    x = torch.randn(4, 4, device=device)
    promises.assert_same_bits(torch.jit.script(twice_with_the_same_lists)(x), twice_with_the_same_lists(x))


def test_scripted_modules_train(device):
    layer, args = Layer().to(device), layer_args(device, 9)
    scripted = torch.jit.script(layer)
    expected = torch.autograd.grad(layer(*args)[0].sum(), layer.weight)
    for _ in range(3):  # the executor optimises after its first runs
        promises.assert_same_bits(torch.autograd.grad(scripted(*args)[0].sum(), layer.weight), expected)


@regimes
def test_a_ptr_on_the_cpu_is_uploaded_without_waiting_and_never_captured(gpu, precision, k, n):
    case = Segments.random(gpu, precision, [5000, 0, 17, 2300, 900], k, n)
    case.ptr = case.ptr.cpu()
    promises.assert_follows_current_stream(case.run, case.inputs.normal_)
    promises.assert_refuses_capture(case.run, "ptr")
    promises.assert_never_waits(case.run)


@regimes
def test_launches_do_not_grow_with_the_groups(gpu, precision, k, n):
    def launches(groups):
        case = Segments.random(gpu, precision, [2400 // groups] * groups, k, n)
        operands = [*case.inputs.chunk(groups), *case.other, *case.bias]

        def grouped(*flat):
            return grouped_matmul(*(list(flat[start : start + groups]) for start in (0, groups, 2 * groups)))

        grads = case.grad.chunk(groups)
        return promises.count_launches(case.run), promises.count_launches(
            lambda: outputs_and_gradients(grouped, operands, grads)
        )

    # Each of the four GEMMs is its kernel, a counter's reset or an upload, and a sum of parts or a packing of weights.
    assert all(3 <= count <= 13 for groups in (3, 300) for count in launches(groups))


@regimes
@pytest.mark.parametrize("broadcast", [False, True])
def test_workspace_limit(gpu, precision, k, n, broadcast):
    case = Segments.random(gpu, precision, [200_000, 3, 100_000], k, n)
    if broadcast:
        case.grad = case.grad.new_ones(()).expand_as(case.grad)
    torch.cuda.reset_peak_memory_stats()
    results = case.run()
    assert len(results) == 4
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64e6
