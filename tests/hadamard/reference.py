"""The family's formulas in plain PyTorch."""

from functools import cache

import pytest
import torch

from tests.helpers.accuracy import assert_error_rule

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp16", "fp32"])


@cache
def sylvester(size):
    signs = [[1 - 2 * ((i & j).bit_count() % 2) for j in range(size)] for i in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5


def hadamard(x, block, signs=None, inverse=False, matrix=sylvester):
    """A large matrix is the Kronecker product of two small ones."""
    signs = 1 if signs is None else signs.to(x.dtype)
    inner = min(block, 256)
    runs = (x if inverse else x * signs).unflatten(-1, (-1, block // inner, inner)) @ matrix(inner).to(x)
    if block > inner:
        runs = matrix(block // inner).to(x) @ runs
    return runs.flatten(-3) * (signs if inverse else 1)


def hadamard_of_magnitudes(x, block):
    return hadamard(x.abs(), block, matrix=lambda size: sylvester(size).abs())


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def random_signs(width, device, dtype=torch.float32):
    return (torch.randint(2, [width], device=device) * 2 - 1).to(dtype)


def operands(shape, dtype, device):
    """x, another like it, a norm's weight, and signs."""
    x, other = torch.randn(2, *shape, device=device).to(dtype)
    return x, other, (1 + torch.randn(shape[-1], device=device) / 4).to(dtype), random_signs(shape[-1], device)


def every_operator(ops, x, other, weight, signs, block):
    return [
        ops.hadamard(x, block, signs),
        ops.hadamard(x, block, signs, True),
        ops.rms_norm(x, weight),
        ops.rms_norm_hadamard(x, weight, 1e-6, block, signs),
        *ops.add_rms_norm_hadamard(x, other, weight, 1e-6, block, signs),
        ops.swiglu(x, other),
        ops.swiglu_hadamard(x, other, block, signs),
    ]


def every_formula(x, other, weight, signs, block, transform=hadamard):
    return [
        transform(x, block, signs),
        transform(x, block, signs, True),
        rms_norm(x, weight),
        transform(rms_norm(x, weight), block, signs),
        transform(rms_norm(x + other, weight), block, signs),
        x + other,
        swiglu(x, other),
        transform(swiglu(x, other), block, signs),
    ]


def assert_meets_error_rule(results, x, other, weight, signs, block):
    wide = [tensor.double() for tensor in (x, other, weight)]
    exact, baseline = every_formula(*wide, signs, block), every_formula(x, other, weight, signs, block)
    magnitudes = every_formula(*wide, signs, block, lambda x, block, *_: hadamard_of_magnitudes(x, block))
    for index, tensors in enumerate(zip(results, exact, baseline, magnitudes, strict=True)):
        assert_error_rule(*tensors, name=f"result {index}")
