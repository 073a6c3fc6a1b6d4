"""Each recipe from its definition, in plain PyTorch, and a small model to train."""

import pytest
import torch
from torch.nn.functional import pad

from tilewright.nn import convert_to_float8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8"]
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def rounded(x, scale, dtype):
    most = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-most, most).to(dtype).double() / scale.double()


def full_scale(amax, dtype):
    return (torch.finfo(dtype).max / amax.double()).float()


def in_fp8(x, recipe, role):
    """The float64 values that stand for `x` in a product that sums along its rows."""
    if x.numel() == 0:
        return x.double()
    if recipe in ("delayed", "current"):
        dtype = E5M2 if role == "gradient" else E4M3
        return rounded(x, full_scale(x.abs().max(), dtype), dtype)
    rows, cols = x.shape
    down = 128 if (recipe, role) == ("blockwise", "weight") else 1
    across = {"rowwise": cols, "blockwise": 128, "mxfp8": 32}[recipe]
    blocks = pad(x.abs(), (0, -cols % across, 0, -rows % down)).unflatten(1, (-1, across)).unflatten(0, (-1, down))
    amax = blocks.amax((1, 3)).repeat_interleave(down, 0).repeat_interleave(across, 1)[:rows, :cols]
    return rounded(x, (448 / amax.double().clamp(min=1e-30)).log2().floor().exp2().float(), E4M3)


def products(recipe, x, weight, bias, grad):
    """The output, and the gradients of the input, the weight and the bias."""
    out = in_fp8(x, recipe, "input") @ in_fp8(weight, recipe, "weight").T
    grad_x = in_fp8(grad, recipe, "gradient") @ in_fp8(weight.T, recipe, "weight").T
    grad_weight = in_fp8(grad.T, recipe, "gradient") @ in_fp8(x.T, recipe, "input").T
    return [out, grad_x, grad_weight] if bias is None else [out + bias, grad_x, grad_weight, grad.double().sum(0)]


def plain_model(device="cpu"):
    torch.manual_seed(1)
    layers = [
        torch.nn.Linear(32, 64),
        torch.nn.ReLU(inplace=True),
        torch.nn.Linear(64, 64, bias=False),
        torch.nn.Tanh(),
    ]
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 32)).to(device)


def model_of(recipe, device="cpu", **options):
    return convert_to_float8(plain_model(device), recipe, **{"history_length": 4, **options})


def batch_of(step, device="cpu"):
    """Of another size of value at each step, so that the history matters."""
    return (torch.randn(24, 32, generator=torch.Generator().manual_seed(step)) * (1 + step % 3)).to(device)


def gradients(model, x, forward=None):
    model.zero_grad()
    x = x.detach().requires_grad_()
    out = (model if forward is None else forward)(x)
    (out.float() - x.detach()).square().mean().backward()
    return [out.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def train(model, steps, device="cpu", forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for step in steps:
        gradients(model, batch_of(step, device), forward)
        optimizer.step()
    return [tensor.clone() for tensor in model.state_dict().values()]


def assert_fp8_accuracy(layer, x, loss=lambda out: out.sin().sum(), **options):
    """The output and the gradients are as near to float64's as E4M3 and E5M2 allow."""
    out = layer(x := x.detach().requires_grad_(), **options)
    grad, *actual = torch.autograd.grad(loss(out), [out, x, layer.weight])
    x, weight, grad = (tensor.detach().double() for tensor in (x, layer.weight, grad))
    exact = [x @ weight.T + (0 if layer.bias is None else layer.bias), grad @ weight, grad.T @ x]
    for ours, expected, bound in zip([out, *actual], exact, [0.045, 0.075, 0.075], strict=True):
        assert (ours - expected).norm() < bound * expected.norm()
