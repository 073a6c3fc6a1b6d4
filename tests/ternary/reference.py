"""PQ2_0 in NumPy, from the format's definition."""

import numpy as np
import pytest
import torch

from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import as_bytes

either_group = pytest.mark.parametrize("group", [128, 64])
FORMATS = [(128, 2), (64, 2), (128, 1)]  # group and bits


def quantize(weight, group=128):
    groups = weight.float().cpu().numpy().reshape(len(weight), weight.shape[1] // group, group)
    largest = np.abs(groups).max(-1, keepdims=True)
    scaled = (groups * np.divide(1, largest, out=np.zeros_like(largest), where=largest > 0)).astype(np.float64)
    codes = (np.trunc(scaled + np.copysign(0.5, scaled)) + 1).astype(np.uint8).reshape(*groups.shape[:2], group // 4, 4)
    code_bytes = (codes << np.uint8([0, 2, 4, 6])).sum(-1, dtype=np.uint8)
    packed = np.concatenate([largest.astype("<f2").view(np.uint8), code_bytes], axis=-1)
    return torch.from_numpy(packed).flatten(1).to(weight.device)


def dequantize(packed, group=128):
    """In float64."""
    groups = packed.unflatten(1, (-1, 2 + group // 4))
    codes = groups[..., 2:, None] >> torch.tensor([0, 2, 4, 6], device=packed.device, dtype=torch.uint8) & 3
    return (
        (codes.flatten(2).double() - 1)
        * groups[..., :2].flatten().clone().view(torch.float16).view(*groups.shape[:2], 1)
    ).flatten(1)


def in_two_bits(packed):
    """From Q1_0, whose bits stand for the codes 0 and 2."""
    groups = packed.unflatten(1, (-1, 18))
    bits = groups[..., 2:, None] >> torch.arange(8, device=packed.device, dtype=torch.uint8) & 1
    codes = (bits.flatten(2).unflatten(2, (32, 4)) << torch.tensor([1, 3, 5, 7], device=packed.device)).sum(3)
    return torch.cat([groups[..., :2], codes.to(torch.uint8)], dim=2).flatten(1)


def random_packed(rows, cols, device, group=128, bits=2):
    """With all four codes, and scales of both signs."""
    groups = torch.randint(256, [rows, cols // group, 2 + group * bits // 8], dtype=torch.uint8, device=device)
    groups[..., :2] = as_bytes((torch.randn(rows, cols // group, device=device) / 16).half())
    return groups.flatten(1)


def assert_is_linear(out, x, packed, bias=None, group=128):
    weight, linear = dequantize(packed, group), torch.nn.functional.linear
    bias = x.new_zeros(len(packed)) if bias is None else bias
    # In float32 and rounded once: what PyTorch's 16-bit product gives, without its minutes on older CPUs.
    baseline = linear(x.float(), weight.to(x.dtype).float(), bias.float()).to(x.dtype)
    magnitude = linear(x.double().abs(), weight.abs(), bias.double().abs())
    assert_error_rule(out, linear(x.double(), weight, bias.double()), baseline, magnitude)
