"""What every operator promises, for both of this family's."""

import itertools

import pytest
import torch

from tests.gemm.cases import Segments, every_precision
from tests.helpers import promises
from tests.helpers.accuracy import outputs_and_gradients
from tilewright import grouped_matmul, segment_matmul

regimes = pytest.mark.parametrize(
    ("precision", "k", "n"), [("bf16", 64, 64), ("fp32", 64, 128), ("bf16", 520, 1032), ("fp16", 30, 7)]
)
SIZES = [5000, 0, 17, 2300, 900]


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


def both_operators(case):
    """A function that runs both operators, forward and backward, on the case's current values."""

    def grouped(inputs, other, bias):
        return grouped_matmul([inputs, inputs[:70]], [other[0], other[1]], [bias[0], bias[1]])

    return lambda: case.run() + outputs_and_gradients(grouped, case.operands, [case.grad, case.grad[:70]])


def changer(case):
    def change():
        case.inputs.normal_()
        case.grad.normal_()
        if case.ptr.is_cuda:
            case.ptr[1:3] //= 2

    return change


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("transposed", [False, True])
def test_first_and_second_derivatives(device, wanted, transposed):
    case = Segments.random(device, "fp64", [2, 0, 3], 3, 2, before=1, after=1)
    if transposed:
        case.other = case.other.mT.contiguous().mT
    leaves = [tensor.requires_grad_(flag) for tensor, flag in zip(case.operands, wanted, strict=True)]
    assert torch.autograd.gradcheck(lambda *args: case.operator(*args)[0], leaves)
    assert torch.autograd.gradgradcheck(lambda *args: case.operator(*args)[0], leaves)


def test_opcheck(device):
    case = Segments.random(device, "fp32", [2, 0, 3], 4, 8)
    inputs, other, bias = (tensor.requires_grad_() for tensor in case.operands)
    ops = torch.ops.tilewright
    torch.library.opcheck(ops.segment_matmul, (inputs, case.ptr, other, bias))
    torch.library.opcheck(ops.segment_matmul, (inputs, case.ptr.cpu(), other.detach().mT.contiguous().mT))
    torch.library.opcheck(ops._segment_matmul_backward, (case.grad, case.ptr, inputs, other, True, True, False))
    weight, added = (tensor[0].detach().requires_grad_() for tensor in (other, bias))
    torch.library.opcheck(ops.grouped_matmul, ([inputs], [weight], [added]))
    torch.library.opcheck(ops.grouped_matmul, ([inputs], [weight]))


@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, kind, tmp_path):
    promises.assert_survives_saving(kind, Layer().to(device), layer_args(device, 9), tmp_path)


def test_compiles_once_for_any_row_count(device):
    torch.compiler.reset()
    layer = Layer().to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (9, 31, 200):
            args = layer_args(device, rows)
            actual, expected = compiled(*args), layer(*args)
            promises.assert_same_bits(actual, expected)
            gradients = [
                torch.autograd.grad(sum(out.square().sum() for out in outs), list(layer.parameters()))
                for outs in (actual, expected)
            ]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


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


@every_precision
@pytest.mark.parametrize(("k", "n"), [(32, 32), (264, 136)])
def test_the_same_bits_on_every_run(device, precision, k, n):
    sizes = SIZES if device.type == "cuda" else [size // 20 for size in SIZES]
    promises.assert_reproducible(both_operators(Segments.random(device, precision, sizes, k, n)), device)


@regimes
def test_inputs_are_left_alone(device, precision, k, n):
    case = Segments.random(device, precision, [70, 0, 30], k, n)
    tensors = [*case.operands, case.grad, case.ptr]
    before = [tensor.clone() for tensor in tensors]
    both_operators(case)()
    promises.assert_same_bits(tensors, before)


@regimes
@pytest.mark.parametrize("ptr_device", ["cuda", "cpu"])
def test_streams_and_graphs(gpu, precision, k, n, ptr_device, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    case = Segments.random(gpu, precision, SIZES, k, n)
    case.ptr = case.ptr.to(ptr_device)
    promises.assert_follows_current_stream(both_operators(case), changer(case))
    if ptr_device == "cpu":
        promises.assert_refuses_capture(both_operators(case), "ptr")
    else:
        promises.assert_replays_in_graph(both_operators(case), changer(case))
    promises.assert_never_waits(both_operators(case))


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

    # Each of the four products is its kernel, and at most a counter's reset or an upload, and a sum of parts.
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
