"""FP8 with a scale per block, and the way back from any FP8 tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import call, register_without_gradient

_BLOCK_SIZE = 128

_fp8_quantize_blockwise = torch.ops.tilewright.fp8_quantize_blockwise.default
_fp8_quantize_blockwise_both = torch.ops.tilewright.fp8_quantize_blockwise_both.default
_fp8_dequantize = torch.ops.tilewright.fp8_dequantize.default


def fp8_quantize_blockwise(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: tuple[int, int] = (1, 128), power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """Casts each block with the scale that :func:`fp8_scale_from_amax` gives for its own amax.

    A block that holds a NaN or an infinity is NaN throughout, and so is its ``scale_inv``.

    Args:
        x: ``[..., R, C]``, in bfloat16, float16 or float32. Each matrix has its own blocks, short at the edges.
        block: ``(1, 128)``, ``(128, 128)`` or ``(1, -1)``, a whole row.
        power_of_two: Rounds each scale down to a power of two.

    Returns:
        The data, and ``scale_inv``: the reciprocal of each block's scale, ``[..., blocks down, blocks across]``. For
        ``(1, 128)`` its row index is the fastest in memory, as ``torch._scaled_mm`` demands.

    Example:
        >>> data, scale_inv = fp8_quantize_blockwise(torch.tensor([[448.0, 2.0], [7.0, 0.5]]))
        >>> data.tolist(), scale_inv.tolist()
        ([[448.0, 2.0], [448.0, 32.0]], [[1.0], [0.015625]])
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_quantize_blockwise(x, dtype, block, power_of_two)
    return call(_fp8_quantize_blockwise, x, dtype, block, power_of_two)


def fp8_quantize_blockwise_both(
    x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, block: tuple[int, int] = (1, 128), power_of_two: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """:func:`fp8_quantize_blockwise` of ``x`` and of ``x.mT``: ``(data, scale_inv, data_t, scale_inv_t)``.

    Example:
        >>> [list(result.shape) for result in fp8_quantize_blockwise_both(torch.ones(300, 200))]
        [[300, 200], [300, 2], [200, 300], [200, 3]]
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_quantize_blockwise_both(x, dtype, block, power_of_two)
    return call(_fp8_quantize_blockwise_both, x, dtype, block, power_of_two)


def fp8_dequantize(data: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Rounds ``float32(data) * scale_inv`` to bfloat16, float16 or float32.

    Args:
        scale_inv: float32. One element, or one per block as from :func:`fp8_quantize_blockwise`: its shape tells which
            kind of block.

    Example:
        >>> fp8_dequantize(*fp8_quantize_blockwise(torch.tensor([[7.0, 0.5]]))).tolist()
        [[7.0, 0.5]]
    """
    if is_scripting():
        return torch.ops.tilewright.fp8_dequantize(data, scale_inv, dtype)
    return call(_fp8_dequantize, data, scale_inv, dtype)


def _blockwise_fake(
    x: Tensor, dtype: torch.dtype | None = None, block: Sequence[int] = (1, _BLOCK_SIZE), power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    # The real kernel checks the rest, when the traced program runs.
    if x.dim() < 2:
        raise RuntimeError(f"fp8_quantize_blockwise: x must have two dimensions or more, got shape {list(x.shape)}")
    down, across = (
        1 if step < 0 else (size + step - 1) // step for size, step in zip(x.shape[-2:], block, strict=True)
    )
    if tuple(block) == (1, _BLOCK_SIZE):
        scale_inv = x.new_empty((*x.shape[:-2], across, down), dtype=torch.float32).mT
    else:
        scale_inv = x.new_empty((*x.shape[:-2], down, across), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype or torch.float8_e4m3fn), scale_inv


def _both_fake(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return *_blockwise_fake(x, *args), *_blockwise_fake(x.mT, *args)


def _dequantize_fake(data: Tensor, scale_inv: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype or torch.bfloat16)


register_without_gradient(_fp8_quantize_blockwise, _blockwise_fake)
register_without_gradient(_fp8_quantize_blockwise_both, _both_fake)
register_without_gradient(_fp8_dequantize, _dequantize_fake)
