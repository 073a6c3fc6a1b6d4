"""MXFP8, the OCP microscaling format: 32 neighbours share one power-of-two scale."""

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, register_without_gradient

_BLOCK_SIZE = 32

_mxfp8_quantize = torch.ops.tilewright.mxfp8_quantize.default
_mxfp8_quantize_both = torch.ops.tilewright.mxfp8_quantize_both.default
_mxfp8_dequantize = torch.ops.tilewright.mxfp8_dequantize.default


def mxfp8_quantize(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, dim: int = -1, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor]:
    """Casts each block of 32 along ``dim`` with its own scale. The last block may be short.

    A block that holds a NaN or an infinity is NaN throughout, and so is its scale.

    Args:
        x: In bfloat16, float16 or float32. Each matrix of a batch has its own blocks.
        dtype: ``torch.float8_e4m3fn`` or ``torch.float8_e5m2``.
        dim: -1 or -2.
        rounding: ``"ceil"`` takes the smallest scale at which nothing saturates. ``"floor"`` is the OCP
            specification's rule, under which a block's largest values can saturate.
        swizzle: Returns each matrix's scales flat and padded, as ``torch._scaled_mm`` reads them on Blackwell.

    Returns:
        The data, of ``x``'s shape, and the scales in ``torch.float8_e8m0fnu``: that shape with ``dim`` divided by 32,
        rounded up.

    Example:
        >>> data, scales = mxfp8_quantize(torch.tensor([[500.0, 3.0], [7.0, 0.5]]))
        >>> data.tolist(), scales.tolist()
        ([[256.0, 1.5], [448.0, 32.0]], [[2.0], [0.015625]])
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize(x, dtype, dim, rounding, swizzle)
    return call(_mxfp8_quantize, x, dtype, dim, rounding, swizzle)


def mxfp8_quantize_both(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """:func:`mxfp8_quantize` of ``x`` and of ``x.mT``, from one read: ``(data, scales, data_t, scales_t)``.

    Example:
        >>> [list(result.shape) for result in mxfp8_quantize_both(torch.ones(100, 64))]
        [[100, 64], [100, 2], [64, 100], [64, 4]]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_quantize_both(x, dtype, rounding, swizzle)
    return call(_mxfp8_quantize_both, x, dtype, rounding, swizzle)


def mxfp8_dequantize(
    data: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16, dim: int = -1, swizzle: bool = False
) -> Tensor:
    """Rounds ``data * scales`` to bfloat16, float16 or float32. It saturates, so what is finite stays finite.

    ``dim`` and ``swizzle`` are those that :func:`mxfp8_quantize` was given.

    Example:
        >>> mxfp8_dequantize(*mxfp8_quantize(torch.tensor([500.0, 3.0]))).tolist()
        [512.0, 3.0]
    """
    if is_scripting():
        return torch.ops.tilewright.mxfp8_dequantize(data, scales, dtype, dim, swizzle)
    return call(_mxfp8_dequantize, data, scales, dtype, dim, swizzle)


def quantized_like(x: Tensor, dtype: torch.dtype | None, dim: int, swizzle: bool) -> tuple[Tensor, Tensor]:
    """The fake results for `x`. The real kernel checks the rest, when the traced program runs."""
    if dim not in (-1, -2):
        raise RuntimeError(f"mxfp8_quantize: dim must be -1 or -2, got {dim}")
    if x.dim() < (2 if swizzle else -dim):
        wanted = "two dimensions" if swizzle or dim == -2 else "one dimension"
        raise RuntimeError(f"mxfp8_quantize: x must have {wanted} or more, got shape {list(x.shape)}")
    shape = list(x.shape)
    shape[dim] = (shape[dim] + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    if swizzle:
        shape[-2:] = [(shape[-3 - dim] + 127) // 128 * ((shape[dim] + 3) // 4) * 512]
    return x.new_empty(x.shape, dtype=dtype or torch.float8_e4m3fn), x.new_empty(shape, dtype=torch.float8_e8m0fnu)


def _quantize_fake(
    x: Tensor, dtype: torch.dtype | None = None, dim: int = -1, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, ...]:
    return quantized_like(x, dtype, dim, swizzle)


def rows_fake(
    x: Tensor, dtype: torch.dtype | None = None, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, ...]:
    return quantized_like(x, dtype, -1, swizzle)


def both_fake(
    x: Tensor, dtype: torch.dtype | None = None, rounding: str = "ceil", swizzle: bool = False
) -> tuple[Tensor, ...]:
    if x.dim() < 2:
        raise RuntimeError(f"mxfp8_quantize_both: x must have two dimensions or more, got shape {list(x.shape)}")
    return *quantized_like(x, dtype, -1, swizzle), *quantized_like(x.mT, dtype, -1, swizzle)


def _dequantize_fake(
    data: Tensor, scales: Tensor, dtype: torch.dtype | None = None, dim: int = -1, swizzle: bool = False
) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype or torch.bfloat16)


register_without_gradient(_mxfp8_quantize, _quantize_fake)
register_without_gradient(_mxfp8_quantize_both, both_fake)
register_without_gradient(_mxfp8_dequantize, _dequantize_fake)
