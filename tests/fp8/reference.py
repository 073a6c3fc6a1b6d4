"""The casts by their definition, on ml_dtypes and NumPy."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.helpers.accuracy import assert_error_rule

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INPUTS = [torch.bfloat16, torch.float16, torch.float32]
ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
FLOAT32_MAX = np.finfo(np.float32).max
DERIVATIVE_ERROR = 4e-6  # of an activation's, in float32


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


every_format = pytest.mark.parametrize("dtype", FORMATS, ids=name_of)
every_input = pytest.mark.parametrize("source", INPUTS, ids=name_of)


def as_numpy(tensor):
    return tensor.detach().cpu().float().numpy()


def scalar(value, device):
    return torch.tensor([value], dtype=torch.float32, device=device)


def random_values(shape, source, device):
    """Magnitudes over many binades, so that some overflow FP8 and some are subnormal in it."""
    return (torch.randn(shape) * torch.randn(shape).mul(3).exp()).clamp(-6e4, 6e4).to(device, source)


def as_matrix(tensor):
    return tensor.reshape(tensor.shape[:-1].numel(), *tensor.shape[-1:] or [1])


def assert_sums_columns(sums, values):
    matrix = as_matrix(values)
    assert_error_rule(sums, matrix.double().sum(0), matrix.sum(0), matrix.double().abs().sum(0))


def transposed(tensor):
    return as_matrix(tensor).T.contiguous()


@np.errstate(all="ignore")
def cast(x, scale, dtype):
    product = np.asarray(as_numpy(x) * as_numpy(scale.squeeze() if scale.numel() == 1 else scale))
    limit = np.float32(torch.finfo(dtype).max)
    codes = np.asarray(np.clip(product, -limit, limit)).astype(getattr(ml_dtypes, name_of(dtype))).view(np.uint8)
    codes = np.where(np.isnan(product), np.uint8(0x80 if "fnuz" in name_of(dtype) else 0x7F), codes)
    return torch.from_numpy(codes).to(x.device).contiguous().view(dtype)


def amax(x):
    magnitudes = np.abs(as_numpy(x))
    return scalar(np.max(magnitudes, where=~np.isnan(magnitudes), initial=0), x.device)


@np.errstate(all="ignore")
def scale_from_amax(amax, dtype, margin=0, power_of_two=False):
    values = as_numpy(amax)
    scale = np.minimum(np.float32(torch.finfo(dtype).max * 2.0**-margin) / values, FLOAT32_MAX)
    if power_of_two:
        scale = np.where(scale > 0, np.ldexp(0.5, np.frexp(scale)[1]), 0).astype(np.float32)
    return torch.from_numpy(np.where((values > 0) & np.isfinite(values), scale, np.float32(1))).to(amax.device)


def canonical_nan(tensor):
    bits = tensor.view(torch.int32 if tensor.itemsize == 4 else torch.int16)
    return bits.masked_fill(tensor.isnan(), torch.iinfo(bits.dtype).max).view(tensor.dtype)


def spread(per_block, block, shape):
    """A value per element from one per block."""
    for dim, step in zip((-2, -1), block, strict=True):
        per_block = per_block.repeat_interleave(shape[dim] if step < 0 else step, dim).narrow(dim, 0, shape[dim])
    return per_block


def quantize_blockwise(x, dtype, block, power_of_two=False):
    *batch, rows, cols = x.shape
    height, width = block[0], max(cols, 1) if block[1] < 0 else block[1]
    down, across = -(-rows // height), 1 if block[1] < 0 else -(-cols // width)
    padded = torch.nn.functional.pad(x.cpu().float().abs(), (0, across * width - cols, 0, down * height - rows))
    maxima = padded.reshape(*batch, down, height, across, width).amax(dim=(-3, -1))
    scales = scale_from_amax(maxima, dtype, 0, power_of_two).masked_fill(~maxima.isfinite(), torch.nan)
    scale_inv = canonical_nan((1 / scales.double()).float())
    return cast(x, spread(scales, block, x.shape), dtype), scale_inv.to(x.device)


@np.errstate(all="ignore")
def dequantize(data, scale_inv, dtype):
    values = data.cpu().view(torch.uint8).numpy().view(getattr(ml_dtypes, name_of(data.dtype))).astype(np.float32)
    return canonical_nan(torch.from_numpy(np.asarray(values * as_numpy(scale_inv))).to(dtype)).to(data.device)


def updated(amax, history, scale, scale_inv, *rule):
    """One step for a single tensor, on Python numbers."""
    if not 0 < amax < math.inf:
        return history, scale, scale_inv
    history = [amax, *history[:-1]]
    scale = scale_from_amax(torch.tensor(max(history)), *rule)
    return history, scale.item(), (1 / scale).item()


def input_gradient(activation, grad, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(ACTIVATIONS[activation](x), x, grad)[0]


def assert_between(codes, low, high):
    codes, low, high = codes.float(), low.float(), high.float()
    assert codes.shape == low.shape
    assert torch.equal(codes.isnan(), low.isnan())
    assert not ((codes < low) | (codes > high)).any()


def assert_casts_within(data, exact, slack, scale):
    """Each code is the rounding of a value within `slack` of the exact one."""
    assert_between(data, *(cast(exact + step, scale, data.dtype) for step in (-slack, slack)))
