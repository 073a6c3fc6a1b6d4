"""Ternary weights in PQ2_0, GGUF's format of 34 bytes for 128 weights."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import below_autograd, call, follow_autocast, register_function, register_without_gradient
from .transforms import Tangents, product_tangent

GROUP_BYTES = {(64, 2): 18, (128, 2): 34, (128, 1): 18}  # by the weights of a group, and the bits of each

_linear = torch.ops.tilewright.pq2_linear.default
_linear_backward = torch.ops.tilewright._pq2_linear_backward.default
_pq2_quantize = torch.ops.tilewright.pq2_quantize.default
_pq2_dequantize = torch.ops.tilewright.pq2_dequantize.default
_pq2_embedding = torch.ops.tilewright.pq2_embedding.default


def pq2_quantize(weight: Tensor, group: int = 128) -> Tensor:
    """Rounds each weight to -d, 0 or d, where d is the largest magnitude of its group. Halves go away from zero.

    Args:
        weight: ``[N, K]``, in bfloat16, float16 or float32. ``group`` divides K.
        group: 128, or 64 for the 18-byte groups of GGUF's Q2_0. The other operators must be given the same.

    Returns:
        uint8 ``[N, K / 128 * 34]``: the bytes of the GGUF tensor.

    Example:
        >>> weight = torch.tensor([[0.5, -0.5, 0, 0.5, 0.25, -0.25, 0.2, -0.5] + [0] * 120])
        >>> bytes(pq2_quantize(weight)[0, :5]).hex(" ")
        '00 38 92 12 55'
    """
    if is_scripting():
        return torch.ops.tilewright.pq2_quantize(weight, group)
    return call(_pq2_quantize, weight, group)


def pq2_dequantize(packed: Tensor, dtype: torch.dtype = torch.float32, group: int = 128, bits: int = 2) -> Tensor:
    """The weights ``[N, K]``, in bfloat16, float16 or float32. ``bits=1`` reads GGUF's Q1_0, as the next two do.

    Example:
        >>> pq2_dequantize(pq2_quantize(torch.tensor([[2.0, -1.5, 0.5, 1.0] * 32])))[0, :4].tolist()
        [2.0, -2.0, 0.0, 2.0]
    """
    if is_scripting():
        return torch.ops.tilewright.pq2_dequantize(packed, dtype, group, bits)
    return call(_pq2_dequantize, packed, dtype, group, bits)


def pq2_embedding(
    ids: Tensor, packed: Tensor, dtype: torch.dtype = torch.float32, group: int = 128, bits: int = 2
) -> Tensor:
    """``pq2_dequantize(packed, dtype)[ids]``, which unpacks those rows alone.

    ``ids`` is int32 or int64, of any shape. One outside ``0..N - 1`` raises on the CPU; on a GPU its row is NaN.

    Example:
        >>> packed = pq2_quantize(torch.tensor([[1.0], [-3.0]]).expand(2, 128))
        >>> pq2_embedding(torch.tensor([1, 1, 0]), packed)[:, 0].tolist()
        [-3.0, -3.0, 1.0]
    """
    if is_scripting():
        return torch.ops.tilewright.pq2_embedding(ids, packed, dtype, group, bits)
    return call(_pq2_embedding, ids, packed, dtype, group, bits)


def pq2_linear(x: Tensor, packed: Tensor, bias: Tensor | None = None, group: int = 128, bits: int = 2) -> Tensor:
    """``x @ pq2_dequantize(packed).T + bias``, differentiable in ``x`` and ``bias``.

    A token gives the same bits alone and in a batch of up to 8.

    Args:
        x: ``[..., K]``, in bfloat16, float16 or float32.
        packed: ``[N, K / 128 * 34]``.
        bias: ``[N]``, in ``x``'s dtype.

    Example:
        >>> pq2_linear(torch.ones(128), pq2_quantize(torch.tensor([[1.0], [-0.5]]).expand(2, 128))).tolist()
        [128.0, -64.0]
    """
    if is_scripting():
        return torch.ops.tilewright.pq2_linear(x, packed, bias, group, bits)
    return call(_linear, x, packed, bias, group, bits)


def _matrix_shape(op: str, name: str, matrix: Tensor, group: int, bits: int = 2) -> tuple[int, int, int]:
    """With the bytes of a group. The real kernel checks the rest, when the traced program runs."""
    if (group, 2) not in GROUP_BYTES:
        raise RuntimeError(f"{op}: group must be 64 or 128, got {group}")
    if (group, bits) not in GROUP_BYTES:
        raise RuntimeError(f"{op}: bits must be 2, or 1 with a group of 128, got {bits} with {group}")
    if matrix.dim() != 2:
        raise RuntimeError(f"{op}: {name} must be 2-D, got shape {list(matrix.shape)}")
    return matrix.shape[0], matrix.shape[1], GROUP_BYTES[group, bits]


def _unpacked_shape(op: str, packed: Tensor, group: int, bits: int = 2) -> tuple[int, int]:
    rows, width, group_bytes = _matrix_shape(op, "packed", packed, group, bits)
    return rows, width // group_bytes * group


def _quantize_fake(weight: Tensor, group: int = 128) -> Tensor:
    rows, width, group_bytes = _matrix_shape("pq2_quantize", "weight", weight, group)
    return weight.new_empty(rows, width // group * group_bytes, dtype=torch.uint8)


def _dequantize_fake(packed: Tensor, dtype: torch.dtype | None = None, group: int = 128, bits: int = 2) -> Tensor:
    return packed.new_empty(_unpacked_shape("pq2_dequantize", packed, group, bits), dtype=dtype or torch.float32)


def _embedding_fake(
    ids: Tensor, packed: Tensor, dtype: torch.dtype | None = None, group: int = 128, bits: int = 2
) -> Tensor:
    _, width = _unpacked_shape("pq2_embedding", packed, group, bits)
    return packed.new_empty((*ids.shape, width), dtype=dtype or torch.float32)


@torch.library.register_fake(_linear)
def _linear_fake(x: Tensor, packed: Tensor, bias: Tensor | None = None, group: int = 128, bits: int = 2) -> Tensor:
    return x.new_empty((*x.shape[:-1], _unpacked_shape("pq2_linear", packed, group, bits)[0]))


@torch.library.register_fake(_linear_backward)
def _linear_backward_fake(grad: Tensor, packed: Tensor, group: int, bits: int = 2) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], _unpacked_shape("pq2_linear", packed, group, bits)[1]))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, group: int, bits: int) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.format = group, bits
        return below_autograd(_linear, x, packed, bias, group, bits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, _, wants_bias, *_ = ctx.needs_input_grad
        grad_x = call(_linear_backward, grad, *ctx.saved_tensors, *ctx.format) if wants_x else None
        return grad_x, None, grad.sum_to_size(grad.shape[-1:]) if wants_bias else None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_linear, primals, tangents, factors=(0,), bias=2)


class LinearBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, packed: Tensor, group: int, bits: int = 2) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.format = group, bits
        return below_autograd(_linear_backward, grad, packed, group, bits)

    @staticmethod
    def backward(ctx: Any, of_x: Tensor) -> tuple[Tensor | None, ...]:
        return call(_linear, of_x, *ctx.saved_tensors, None, *ctx.format), None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_linear_backward, primals, tangents, factors=(0,))


register_without_gradient(_pq2_quantize, _quantize_fake)
register_without_gradient(_pq2_dequantize, _dequantize_fake)
register_without_gradient(_pq2_embedding, _embedding_fake)
register_function(_linear, Linear)
register_function(_linear_backward, LinearBackward)
follow_autocast(_linear)
