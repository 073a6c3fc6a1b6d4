"""Sums of gathered rows: how a graph network collects its messages."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import below_autograd, call, register_function
from .offsets import offsets_of
from .transforms import Tangents, product_tangent

_gather_sum = torch.ops.tilewright.gather_sum.default


def gather_sum(values: Tensor, index: Tensor, ptr: Tensor, weights: Tensor | None = None) -> Tensor:
    """``out[s]`` is the sum of ``weights[e] * values[index[e]]`` over ``e`` in ``range(ptr[s], ptr[s + 1])``.

    The sum is taken in float32 or float64, in a fixed order, and the gathered rows are never stored.

    Args:
        values: ``[R, H]``, in bfloat16, float16, float32 or float64.
        index: ``[M]``, int32 or int64. Entries outside ``ptr[0]..ptr[S]`` are not read.
        ptr: ``[S + 1]``, int32 or int64, non-decreasing and within ``0..M``. A bad entry here or in ``index`` raises on
            the CPU; on a GPU it makes the sums that it belongs to NaN.
        weights: ``[M]``, in any of those four dtypes. ``None`` means ones.

    Returns:
        ``[S, H]``, in the dtype of ``values``.

    Example:
        >>> gather_sum(torch.tensor([[1.0], [10.0]]), torch.tensor([1, 0, 1, 1]), torch.tensor([0, 3, 3, 4])).tolist()
        [[21.0], [0.0], [10.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.gather_sum(values, index, ptr, weights)
    return call(_gather_sum, values, index, ptr, weights)


@torch.library.register_fake(_gather_sum)
def _fake(values: Tensor, index: Tensor, ptr: Tensor, weights: Tensor | None = None) -> Tensor:
    # The real kernel checks the rest, when the traced program runs.
    if values.dim() != 2 or ptr.dim() != 1:
        shapes = f"{list(values.shape)} and {list(ptr.shape)}"
        raise RuntimeError(f"gather_sum: values must be 2-D and ptr 1-D, got shapes {shapes}")
    return values.new_empty(ptr.shape[0] - 1, values.shape[1])


class GatherSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor, ptr: Tensor, weights: Tensor | None) -> Tensor:
        out = below_autograd(_gather_sum, values, index, ptr, weights)
        ctx.save_for_backward(values if ctx.needs_input_grad[3] else None, index, ptr, weights)
        ctx.rows = values.shape[0]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, index, ptr, weights = ctx.saved_tensors
        entries = torch.arange(index.shape[0], device=index.device)
        segments = torch.searchsorted(ptr.contiguous(), entries, right=True) - 1
        unread = (entries < ptr[0]) | (entries >= ptr[-1])
        grad_values = grad_weights = None
        if ctx.needs_input_grad[0]:
            # The same sum, with each row's entries as its segment.
            rows, order = index.masked_fill(unread, -1).sort(stable=True)
            in_order = None if weights is None else weights[order]
            grad_values = gather_sum(grad, segments[order], offsets_of(rows, ctx.rows), in_order)
        if values is not None:
            # An unread entry gets an empty segment, and so a row of zeros.
            singly = torch.arange(index.shape[0] + 1, device=index.device).clamp(ptr[0], ptr[-1])
            terms = gather_sum(grad, segments, singly).to(torch.promote_types(grad.dtype, torch.float32))
            grad_weights = (terms * gather_sum(values, index, singly)).sum(1).to(weights.dtype)
        return grad_values, None, None, grad_weights

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_gather_sum, primals, tangents, factors=(0, 3))


register_function(_gather_sum, GatherSum)
