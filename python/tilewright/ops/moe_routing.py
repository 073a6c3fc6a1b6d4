"""From the order of the tokens to that of the experts, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import below_autograd, call, register_function
from .transforms import Tangents, product_tangent, sum_of

MAX_EXPERTS = 8192  # that the sort takes

_dispatch = torch.ops.tilewright.moe_dispatch.default
_combine = torch.ops.tilewright.moe_combine.default
_combine_backward = torch.ops.tilewright._moe_combine_backward.default


def moe_dispatch(hidden: Tensor, top_k_index: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copies each token once for each of its experts, sorted by expert and then by token and slot.

    Args:
        hidden: ``[T, H]``, in bfloat16, float16, float32 or float64.
        top_k_index: ``[T, k]``, int32 or int64. An id of -1 or ``num_experts`` gets no row. Any other out of range
            raises on the CPU; on a GPU it gets position -2, which :func:`moe_combine` answers with NaN.
        num_experts: At most 8192.

    Returns:
        ``rows``, ``[T * k, H]``, with zeros from ``ptr[-1]`` on; ``ptr``, int32 ``[num_experts + 1]``, for
        :func:`segment_matmul`; and ``positions``, int32 ``[T, k]``: each slot's row, or -1.

    Example:
        >>> hidden, top_k_index = torch.tensor([[1.0], [2.0]]), torch.tensor([[1, -1], [0, 1]])
        >>> [result.tolist() for result in moe_dispatch(hidden, top_k_index, 2)]
        [[[2.0], [1.0], [2.0], [0.0]], [0, 1, 3], [[1, -1], [0, 2]]]
    """
    if is_scripting():
        return torch.ops.tilewright.moe_dispatch(hidden, top_k_index, num_experts)
    return call(_dispatch, hidden, top_k_index, num_experts)


def moe_combine(rows: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """``out[t]`` is the sum over ``j`` of ``weights[t, j] * rows[positions[t, j]]``, in float32 and in that order.

    Args:
        rows: ``[R, H]``, in bfloat16, float16, float32 or float64.
        positions: ``[T, k]``, int32 or int64. -1 or ``R`` adds nothing, whatever its weight. Any other outside
            ``0..R - 1`` raises on the CPU, and gives NaN on a GPU. So does the gradient of a row that is named twice.
        weights: ``[T, k]``, in any of those four dtypes. ``None`` means ones.

    Returns:
        ``[T, H]``, in the dtype of ``rows``.

    Example:
        >>> rows, positions = torch.tensor([[1.0], [10.0], [100.0]]), torch.tensor([[1, -1], [0, 2]])
        >>> moe_combine(rows, positions, torch.full((2, 2), 0.5)).tolist()
        [[5.0], [50.5]]
    """
    if is_scripting():
        return torch.ops.tilewright.moe_combine(rows, positions, weights)
    return call(_combine, rows, positions, weights)


def _check_matrices(op: str, **tensors: Tensor) -> None:
    # The real kernel checks the rest, when the traced program runs.
    for name, tensor in tensors.items():
        if tensor.dim() != 2:
            raise RuntimeError(f"{op}: {name} must be 2-D, got shape {list(tensor.shape)}")


@torch.library.register_fake(_dispatch)
def _dispatch_fake(hidden: Tensor, top_k_index: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    _check_matrices("moe_dispatch", hidden=hidden, top_k_index=top_k_index)
    ptr, positions = (hidden.new_empty(shape, dtype=torch.int32) for shape in (num_experts + 1, top_k_index.shape))
    return hidden.new_empty(top_k_index.numel(), hidden.shape[1]), ptr, positions


@torch.library.register_fake(_combine)
def _combine_fake(rows: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    _check_matrices("moe_combine", rows=rows, positions=positions)
    return rows.new_empty(positions.shape[0], rows.shape[1])


@torch.library.register_fake(_combine_backward)
def _combine_backward_fake(
    grad: Tensor, positions: Tensor, weights: Tensor | None, rows: Tensor | None, row_count: int, wants_rows: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_weights = None if rows is None else (grad if weights is None else weights).new_empty(positions.shape)
    return grad.new_empty(row_count, grad.shape[1]) if wants_rows else None, grad_weights


class MoeDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, top_k_index: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, ptr, positions = below_autograd(_dispatch, hidden, top_k_index, num_experts)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(positions)
        return rows, ptr, positions

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return None if grad is None else moe_combine(grad, *ctx.saved_tensors), None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> tuple[Tensor | None, ...]:
        return _dispatch(tangents[0], *primals[1:])[0], None, None


class MoeCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: Tensor, weights: Tensor | None) -> Tensor:
        wants_rows, _, wants_weights = ctx.needs_input_grad
        out = below_autograd(_combine, rows, positions, weights)
        ctx.save_for_backward(positions, weights, rows if wants_weights else None)
        ctx.options = (rows.shape[0], wants_rows)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, grad_weights = call(_combine_backward, grad, *ctx.saved_tensors, *ctx.options)
        return grad_rows, None, grad_weights

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_combine, primals, tangents, factors=(0, 2))


class MoeCombineBackward(torch.autograd.Function):
    """It is linear in each argument, so its derivatives are the same two operators again."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:4])
        ctx.options = args[4:]
        return below_autograd(_combine_backward, *args)

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor | None, of_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, positions, weights, rows = ctx.saved_tensors
        row_count, wants_rows = ctx.options
        of_grad = sum_of(
            _combine(of_rows, positions, weights) if wants_rows else None,
            None if rows is None else _combine(rows, positions, of_weights),
        )
        of_rows = of_rows if weights is not None else None
        grad_rows, grad_weights = _combine_backward(grad, positions, of_weights, of_rows, row_count, rows is not None)
        return of_grad, None, grad_weights, grad_rows, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> tuple[Tensor | None, ...]:
        (grad, positions, weights, _, count, wants_rows), (of_grad, _, of_weights, of_rows, *_) = primals, tangents
        by_grad = _combine_backward(torch.zeros_like(grad) if of_grad is None else of_grad, *primals[1:])
        varies = of_weights is not None
        by_others = _combine_backward(
            grad, positions, of_weights if varies else weights, of_rows, count, wants_rows and varies
        )
        return tuple(map(sum_of, by_grad, by_others))


register_function(_dispatch, MoeDispatch)
register_function(_combine, MoeCombine)
register_function(_combine_backward, MoeCombineBackward)
