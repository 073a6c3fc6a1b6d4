"""MXFP8 casts fused with what comes before them in training. The options are those of `mxfp8_quantize`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, register_without_gradient
from .mxfp8 import both_fake, rows_fake

_mxfp8_quantize_dbias = torch.ops.tilewright.mxfp8_quantize_dbias.default
_mxfp8_quantize_both_dbias = torch.ops.tilewright.mxfp8_quantize_both_dbias.default
_mxfp8_quantize_gated = torch.ops.tilewright.mxfp8_quantize_gated.default
_mxfp8_quantize_both_gated = torch.ops.tilewright.mxfp8_quantize_both_gated.default
_mxfp8_quantize_gated_backward = torch.ops.tilewright.mxfp8_quantize_gated_backward.default
_mxfp8_quantize_both_gated_backward = torch.ops.tilewright.mxfp8_quantize_both_gated_backward.default


def mxfp8_quantize_dbias(
    grad: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`mxfp8_quantize` and the bias gradient: ``(data, scales, dbias)``.

    ``dbias`` is the sum over all dimensions but the last, taken in float32 before the cast, in the dtype of ``grad``.

    Example:
        >>> mxfp8_quantize_dbias(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))[2].tolist()
        [4.0, 6.0]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_dbias(grad, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_dbias, grad, dtype, rounding, swizzle)


def mxfp8_quantize_both_dbias(
    grad: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """:func:`mxfp8_quantize_dbias` both ways: ``(data, scales, data_t, scales_t, dbias)``.

    Example:
        >>> [list(result.shape) for result in mxfp8_quantize_both_dbias(torch.ones(100, 64))]
        [[100, 64], [100, 2], [64, 100], [64, 4], [64]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_both_dbias(grad, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_both_dbias, grad, dtype, rounding, swizzle)


def mxfp8_quantize_gated(
    x: Tensor, activation: str, dtype: torch.dtype = torch.float8_e4m3fn, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor]:
    """:func:`mxfp8_quantize` of ``activation(gate) * up``, which stays in float32 until the cast.

    Args:
        x: ``[..., 2 * H]``, where ``gate, up = x.chunk(2, dim=-1)``.
        activation: ``"silu"``, ``"gelu"`` or ``"gelu_tanh"``.

    Example:
        >>> data, scales = mxfp8_quantize_gated(torch.tensor([[20.0, 0.0, 3.0, 5.0]]), "silu")
        >>> (data.float() * scales.float()).tolist()
        [[60.0, 0.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_gated(x, activation, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_gated, x, activation, dtype, rounding, swizzle)


def mxfp8_quantize_both_gated(
    x: Tensor, activation: str, dtype: torch.dtype = torch.float8_e4m3fn, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """:func:`mxfp8_quantize_gated` both ways: ``(data, scales, data_t, scales_t)``.

    Example:
        >>> [list(result.shape) for result in mxfp8_quantize_both_gated(torch.ones(100, 128), "silu")]
        [[100, 64], [100, 2], [64, 100], [64, 4]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_both_gated(x, activation, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_both_gated, x, activation, dtype, rounding, swizzle)


def mxfp8_quantize_gated_backward(
    grad: Tensor,
    x: Tensor,
    activation: str,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rounding: str = "ceil",
    swizzle: bool = False,
) -> tuple[Tensor, Tensor]:
    """:func:`mxfp8_quantize` of the gradient of :func:`mxfp8_quantize_gated`'s ``x``, which has ``x``'s shape.

    Args:
        grad: ``[..., H]``, the gradient of ``activation(gate) * up``, in the dtype of ``x``.

    Example:
        >>> data, scales = mxfp8_quantize_gated_backward(torch.ones(1, 1), torch.tensor([[20.0, 3.0]]), "silu")
        >>> (data.float() * scales.float()).tolist()
        [[3.0, 20.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_gated_backward(grad, x, activation, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_gated_backward, grad, x, activation, dtype, rounding, swizzle)


def mxfp8_quantize_both_gated_backward(
    grad: Tensor,
    x: Tensor,
    activation: str,
    dtype: torch.dtype = torch.float8_e4m3fn,
    rounding: str = "ceil",
    swizzle: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """:func:`mxfp8_quantize_gated_backward` both ways: ``(data, scales, data_t, scales_t)``.

    Example:
        >>> results = mxfp8_quantize_both_gated_backward(torch.ones(100, 64), torch.ones(100, 128), "silu")
        >>> [list(result.shape) for result in results]
        [[100, 128], [100, 4], [128, 100], [128, 4]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_both_gated_backward(grad, x, activation, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_both_gated_backward, grad, x, activation, dtype, rounding, swizzle)


def _register_fakes(name: str, quantized: Callable[..., tuple[Tensor, ...]]) -> None:
    def dbias(grad: Tensor, *options: Any) -> tuple[Tensor, ...]:
        return *quantized(grad, *options), grad.new_empty(grad.shape[-1:])

    def gated(x: Tensor, activation: str, *options: Any) -> tuple[Tensor, ...]:
        return quantized(x.new_empty((*x.shape[:-1], x.size(-1) // 2)), *options)

    def gated_backward(grad: Tensor, x: Tensor, activation: str, *options: Any) -> tuple[Tensor, ...]:
        return quantized(x, *options)

    for fake in (dbias, gated, gated_backward):
        register_without_gradient(getattr(torch.ops.tilewright, f"{name}_{fake.__name__}").default, fake)


_register_fakes("mxfp8_quantize", rows_fake)
_register_fakes("mxfp8_quantize_both", both_fake)
