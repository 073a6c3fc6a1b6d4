"""The private operators behind `Float8Linear`: its two passes, a cast that calls share, and its update."""

import math

import torch
from torch import Tensor

from .library import register_without_gradient

_ops = torch.ops.tilewright
float8_cast, float8_linear = _ops._float8_cast.default, _ops._float8_linear.default
float8_linear_backward = _ops._float8_linear_backward.default
float8_update = _ops._float8_update.default

PER_TENSOR = ("delayed", "current")
SCALES, AMAX = 4, 1  # the length of a per-tensor cast's scales, and the amax's place in them
_TOKEN_MULTIPLE = 128

Optionals = tuple[Tensor | None, ...]


def _scales_fake(codes: Tensor, is_weight: bool, recipe: str) -> Tensor:
    if recipe in PER_TENSOR:
        return codes.new_empty(SCALES, dtype=torch.float32)
    values = codes.new_empty(math.prod(codes.shape[:-1]), codes.shape[-1], dtype=torch.float32)
    if recipe == "mxfp8":
        return _ops.mxfp8_quantize(values, swizzle=True)[1]
    block = [1, -1] if recipe == "rowwise" else [128 if is_weight else 1, 128]
    return _ops.fp8_quantize_blockwise(values, None, block)[1]


def _cast_fake(
    x: Tensor, is_weight: bool, recipe: str, guesses: Tensor | None, margin: int, transposed: bool
) -> Optionals:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    if not transposed:
        return codes, _scales_fake(codes, is_weight, recipe), None, None
    rows, step = math.prod(x.shape[:-1]), 1 if is_weight else _TOKEN_MULTIPLE
    codes_t = codes.new_empty(x.shape[-1], (rows + step - 1) // step * step)
    scales_t = None if recipe in PER_TENSOR else _scales_fake(codes_t, is_weight, recipe)
    return codes, _scales_fake(codes, is_weight, recipe), codes_t, scales_t


def _linear_fake(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
    guesses: Tensor | None,
    margin: int,
    training: bool,
    transposed: bool,
) -> Optionals:
    casts = _cast_fake(x, False, recipe, guesses, margin, transposed) if training and x.itemsize > 1 else (None,) * 4
    tells_scales = training and weight.itemsize > 1 and recipe in PER_TENSOR
    out = x.new_empty(*x.shape[:-1], weight.shape[0], dtype=dtype)
    return out, *casts, _scales_fake(weight, True, recipe) if tells_scales else None


def _backward_fake(
    grad: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    weight_dtype: torch.dtype,
    weight: Tensor | None,
    weight_scales: Tensor | None,
    x_dtype: torch.dtype,
    recipe: str,
    guesses: Tensor | None,
    margin: int,
    in_features: int,
    wants_bias: bool,
) -> Optionals:
    return (
        None if weight is None else grad.new_empty(*grad.shape[:-1], in_features, dtype=x_dtype),
        None if x is None else grad.new_empty(grad.shape[-1], in_features, dtype=weight_dtype),
        grad.new_empty(grad.shape[-1]) if wants_bias else None,
        _scales_fake(grad, False, recipe) if recipe in PER_TENSOR else None,
    )


register_without_gradient(float8_cast, _cast_fake)
register_without_gradient(float8_linear, _linear_fake)
register_without_gradient(float8_linear_backward, _backward_fake)
register_without_gradient(float8_update, lambda *args: None)
