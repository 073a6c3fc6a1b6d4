"""Derivatives, what is saved for them, and autocast."""

import pytest
import torch

from tests.helpers import promises
from tests.moe.reference import Layer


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
    assert [tensor.shape for tensor in saved if tensor.numel() and tensor.data_ptr() not in given] == [(150, 64)]


def test_autocast_leaves_the_routing_weights(device):
    layer = Layer.random(device, torch.float32, 30, 3, 2, 16, 8, bias=True)
    with torch.autocast(device.type, torch.bfloat16):
        (out,) = layer.operator(*layer.operands)
    cast = [tensor if position == 1 else tensor.bfloat16() for position, tensor in enumerate(layer.operands)]
    promises.assert_same_bits([out], layer.operator(*cast))


def test_the_same_bits_with_and_without_gradients(device):
    layer = Layer.random(device, torch.bfloat16, 300, 3, 2, 128, 72)
    promises.assert_same_bits(layer.operator(*layer.operands), layer.run()[:1])
