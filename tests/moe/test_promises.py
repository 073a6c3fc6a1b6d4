"""What every operator promises, for this family's."""

import pytest
import torch

from tests.helpers import promises
from tests.moe.reference import Fp8Segments, Layer
from tilewright import fp8_quantize_blockwise, moe_combine, moe_dispatch, moe_experts, segment_matmul_fp8

regimes = pytest.mark.parametrize(
    "sizes", [(1500, 40, 3, 1544, 712), (4, 16, 2, 256, 128), (500, 3, 2, 30, 7)], ids=["large", "decoding", "odd"]
)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = torch.nn.Parameter(torch.randn(3, 16, 16) / 4)
        self.down = torch.nn.Parameter(torch.randn(3, 16, 8) / 4)

    def forward(self, hidden: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        out = moe_experts(hidden, index, weights, self.gate_up, self.down, activation="gelu", limit=2.0)
        rows, ptr, positions = moe_dispatch(out, index, 3)
        codes, scales = fp8_quantize_blockwise(rows)
        other, other_scale = fp8_quantize_blockwise(self.gate_up, block=(128, 128))
        return [moe_combine(rows, positions, weights), segment_matmul_fp8(codes, scales, ptr, other.mT, other_scale)]


def block_args(device, tokens):
    shapes = {"size": (tokens, 2), "device": device}
    return torch.randn(tokens, 16, device=device), torch.randint(4, **shapes), torch.rand(**shapes)


def every_operator(device, sizes):
    """A function that runs them, forward and backward, and one that changes their inputs and routing."""
    layer = Layer.random(device, torch.bfloat16, *sizes, bias=True)
    fp8 = Fp8Segments.random(device, [300, 0, 41], 384, 264)

    def run():
        hidden, weights = (tensor.detach().requires_grad_() for tensor in layer.operands[:2])
        rows, _, positions = moe_dispatch(hidden, layer.index, sizes[1])
        out = moe_combine(rows, positions, weights)
        return [*layer.run(), *fp8.run(), out.detach(), *torch.autograd.grad(out, [hidden, weights], layer.grad)]

    def change():
        layer.index.random_(-1, sizes[1])
        layer.operands[0].normal_()
        fp8.ptr[1:3] //= 2

    return run, change


@pytest.mark.parametrize("wanted", [range(6), *([position] for position in range(6))], ids=str)
def test_gradcheck(device, wanted):
    layer = Layer.random(device, torch.float64, 4, 2, 2, 3, 2, bias=True, ids=(-1, 2), limit=1.0)
    leaves = [tensor.requires_grad_(position in wanted) for position, tensor in enumerate(layer.operands)]
    assert torch.autograd.gradcheck(lambda *args: layer.operator(*args)[0], leaves)


@pytest.mark.parametrize("leaf", [0, 1, 2, 3, 4], ids=["hidden", "weights", "gate_up", "down", "gate_up_bias"])
def test_no_second_derivative(device, leaf):
    """Of a linear loss, with everything else frozen: no gradient then leads back to the leaf."""
    layer = Layer.random(device, torch.float32, 4, 2, 2, 3, 2, bias=True)

    def loss(value):
        return layer.operator(*layer.operands[:leaf], value, *layer.operands[leaf + 1 :])[0].sum()

    with pytest.raises(RuntimeError, match="moe_experts has no second derivative"):
        torch.autograd.functional.hessian(loss, layer.operands[leaf])


def test_keeps_only_its_arguments_and_the_first_product(device):
    layer = Layer.random(device, torch.bfloat16, 50, 4, 3, 64, 32, bias=True)
    given = {tensor.requires_grad_().data_ptr() for tensor in layer.operands} | {layer.index.data_ptr()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer.operator(*layer.operands)
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == [(150, 64)]


def test_opcheck(device):
    layer = Layer.random(device, torch.float32, 5, 3, 2, 8, 4, bias=True)
    hidden, weights, *parameters = (tensor.requires_grad_() for tensor in layer.operands)
    ops = torch.ops.tilewright
    torch.library.opcheck(ops.moe_experts, (hidden, layer.index, weights, *parameters, "gelu", 2.0))
    torch.library.opcheck(ops.moe_experts, (hidden, layer.index, weights.detach(), *parameters[:2]))
    torch.library.opcheck(ops.moe_dispatch, (hidden, layer.index, 3))
    positions = torch.tensor([[0, 4], [2, -1], [5, 1], [3, -1], [5, 5]], device=device)
    torch.library.opcheck(ops.moe_combine, (hidden, positions, weights))
    torch.library.opcheck(ops.moe_combine, (hidden, positions))
    fp8 = tuple(vars(Fp8Segments.random(device, [2, 3], 16, 8)).values())
    torch.library.opcheck(ops.segment_matmul_fp8, fp8, test_utils=("test_autograd_registration", "test_faketensor"))


@pytest.mark.parametrize("kind", ["script", "export"])
def test_saved_modules_run_in_a_new_process(device, kind, tmp_path):
    promises.assert_survives_saving(kind, Block().to(device), block_args(device, 9), tmp_path)


def test_compiles_once_for_any_token_count(device):
    torch.compiler.reset()
    block = Block().to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (9, 31, 200):
            args = block_args(device, tokens)
            actual, expected = (
                [*outs, *torch.autograd.grad(outs[0], list(block.parameters()), args[0])]
                for outs in (compiled(*args), block(*args))
            )
            promises.assert_same_bits(actual, expected)


def test_autocast_leaves_the_routing_weights(device):
    layer = Layer.random(device, torch.float32, 30, 3, 2, 16, 8, bias=True)
    with torch.autocast(device.type, torch.bfloat16):
        (out,) = layer.operator(*layer.operands)
    cast = [tensor if position == 1 else tensor.bfloat16() for position, tensor in enumerate(layer.operands)]
    promises.assert_same_bits([out], layer.operator(*cast))


def test_the_same_bits_with_and_without_gradients(device):
    layer = Layer.random(device, torch.bfloat16, 300, 3, 2, 128, 72)
    promises.assert_same_bits(layer.operator(*layer.operands), layer.run()[:1])


def test_the_same_bits_on_every_cpu_run():
    promises.assert_reproducible(every_operator("cpu", (200, 5, 2, 64, 32))[0], torch.device("cpu"))


@regimes
def test_streams_and_graphs(gpu, sizes, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    run, change = every_operator(gpu, sizes)
    promises.assert_reproducible(run, gpu)
    promises.assert_follows_current_stream(run, change)
    promises.assert_replays_in_graph(run, change)
    promises.assert_never_waits(run)
