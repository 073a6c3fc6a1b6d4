"""MXFP8 by its definition, in float64 on NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.fp8.reference import ACTIVATIONS, DERIVATIVE_ERROR, E4M3, E5M2, assert_between, canonical_nan, name_of

E8M0 = torch.float8_e8m0fnu
LARGEST_EXPONENT = {E4M3: 8, E5M2: 15}

every_format = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=name_of)
every_rounding = pytest.mark.parametrize("rounding", ["ceil", "floor"])
either_dim = pytest.mark.parametrize("dim", [-1, -2])
either_layout = pytest.mark.parametrize("swizzle", [False, True], ids=["plain", "swizzled"])


def as_tensor(array, dtype, device):
    return torch.from_numpy(np.array(array, dtype=np.uint8, order="C")).to(device).view(dtype)


def as_array(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


def scale_bytes(amax, dtype, rounding):
    if rounding == "ceil":
        chosen = np.searchsorted(np.ldexp(torch.finfo(dtype).max, np.arange(255) - 127), amax)
    else:
        chosen = np.where(amax > 0, np.frexp(amax)[1] - 1 - LARGEST_EXPONENT[dtype] + 127, 0)
    return np.where(np.isfinite(amax), np.clip(chosen, 0, 254), 255)


def swizzled_positions(lines, blocks):
    """Where each scale goes, and how many bytes there are."""
    i, j = np.indices((lines, blocks))
    across = -(-blocks // 4)
    return (i // 128 * across + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4, -(-lines // 128) * across * 512


def per_element(scales, length):
    return np.where(scales == 255, np.nan, np.ldexp(1.0, scales.astype(int) - 127)).repeat(32, -1)[..., :length]


@np.errstate(all="ignore")
def quantize(x, dtype=E4M3, dim=-1, rounding="ceil", swizzle=False):
    values = x.detach().cpu().double().numpy().swapaxes(dim, -1)
    *outer, length = values.shape
    blocks = -(-length // 32)
    padded = np.zeros([*outer, 32 * blocks])
    padded[..., :length] = np.abs(values)
    scales = scale_bytes(padded.reshape(*outer, blocks, 32).max(-1), dtype, rounding)
    scaled, limit = values / per_element(scales, length), torch.finfo(dtype).max
    codes = np.clip(scaled, -limit, limit).astype(getattr(ml_dtypes, name_of(dtype))).view(np.uint8)
    data = as_tensor(np.where(np.isnan(scaled), 0x7F, codes).swapaxes(dim, -1), dtype, x.device)
    if not swizzle:
        return data, as_tensor(scales.swapaxes(dim, -1), E8M0, x.device)
    positions, size = swizzled_positions(outer[-1], blocks)
    flat = np.zeros([*outer[:-1], size])
    flat[..., positions] = scales
    return data, as_tensor(flat, E8M0, x.device)


def quantize_both(x, dtype=E4M3, rounding="ceil", swizzle=False):
    return *quantize(x, dtype, -1, rounding, swizzle), *quantize(x.mT, dtype, -1, rounding, swizzle)


@np.errstate(all="ignore")
def dequantize(data, scales, dtype=torch.bfloat16, dim=-1, swizzle=False):
    codes = as_array(data).view(getattr(ml_dtypes, name_of(data.dtype))).astype(np.float64).swapaxes(dim, -1)
    length, stored = codes.shape[-1], as_array(scales)
    plain = (
        stored[..., swizzled_positions(codes.shape[-2], -(-length // 32))[0]] if swizzle else stored.swapaxes(dim, -1)
    )
    values, limit = codes * per_element(plain, length), torch.finfo(dtype).max
    values = np.where(np.isfinite(values), np.clip(values, -limit, limit), values)
    return canonical_nan(torch.from_numpy(values.swapaxes(dim, -1).copy()).to(dtype)).to(data.device)


def gated(x, activation):
    gate, up = x.tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def gated_backward(grad, x, activation):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(gated(x, activation), x, grad)[0]


def gated_within(x, activation):
    """The exact values, and float32's error in them."""
    gate, up = x.double().abs().tensor_split(2, dim=-1)
    return gated(x.double(), activation), 1e-6 * gate * up


def gated_backward_within(grad, x, activation):
    gate, up = x.double().abs().tensor_split(2, dim=-1)
    slack = torch.cat([DERIVATIVE_ERROR * up * grad.abs(), 1e-6 * gate * grad.abs()], dim=-1)
    return gated_backward(grad.double(), x.double(), activation), slack


def assert_quantizes(data, scales, exact, slack, dtype=E4M3, rounding="ceil", swizzle=False):
    """The pair is the quantisation of values within `slack` of the exact ones."""
    assert (data.dtype, scales.dtype) == (dtype, E8M0)
    magnitudes = ((exact.abs() + step).clamp(min=0) for step in (-slack, slack))
    least, most = (quantize(values, dtype, -1, rounding, swizzle)[1].view(torch.uint8) for values in magnitudes)
    assert_between(scales.view(torch.uint8), least, most)
    factor = dequantize(torch.ones_like(exact).to(dtype), scales, torch.float32, swizzle=swizzle).double()
    limit = torch.finfo(dtype).max
    assert_between(data, *(((exact + step) / factor).clamp(-limit, limit).to(dtype) for step in (-slack, slack)))
