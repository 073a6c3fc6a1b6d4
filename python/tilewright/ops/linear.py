"""A dense GEMM whose rows keep their bits in any batch."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .gemm import is_transposed
from .library import below_autograd, call, follow_autocast, register_function, tf32_allowed
from .transforms import Tangents, product_tangent

_linear = torch.ops.tilewright.linear.default
_segment_backward = torch.ops.tilewright._segment_matmul_backward.default


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, allow_tf32: bool | None = None) -> Tensor:
    """``x @ weight.T + bias``, as ``torch.nn.functional.linear``.

    A row's bits depend neither on the other rows nor on their number.

    Args:
        x: ``[..., K]``, in bfloat16, float16, float32 or float64.
        weight: ``[N, K]``.
        bias: ``[N]``.
        allow_tf32: As for :func:`segment_matmul`.

    Example:
        >>> linear(torch.ones(2), torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([0.5, 0.0])).tolist()
        [3.5, 7.0]
    """
    if is_scripting():
        return torch.ops.tilewright.linear(x, weight, bias, allow_tf32)
    return call(_linear, x, weight, bias, tf32_allowed(allow_tf32, x))


@torch.library.register_fake(_linear)
def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None = None, allow_tf32: bool | None = None) -> Tensor:
    # The real kernel checks the rest, when the traced program runs.
    if x.dim() < 1 or weight.dim() != 2:
        raise RuntimeError(
            f"linear: x and weight must be [..., K] and [N, K], got {list(x.shape)} and {list(weight.shape)}"
        )
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _as_matrix(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


class Linear(torch.autograd.Function):
    """Its gradients are those of one segment."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, allow_tf32: bool | None) -> Tensor:
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        out = below_autograd(_linear, x, weight, bias, allow_tf32)
        ctx.options = (wants_bias, not is_transposed(weight), bool(allow_tf32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_rows = _as_matrix(grad)
        ptr = torch.arange(2, device=grad.device) * grad_rows.shape[0]
        rows, other = None if x is None else _as_matrix(x), None if weight is None else weight.mT[None]
        grad_x, grad_weight, grad_bias = call(_segment_backward, grad_rows, ptr, rows, other, *ctx.options)
        return (
            None if weight is None else grad_x.reshape(*grad.shape[:-1], weight.shape[1]),
            None if x is None else grad_weight[0] if ctx.options[1] else grad_weight[0].mT,
            None if grad_bias is None else grad_bias[0],
            None,
        )

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_linear, primals, tangents, factors=(0, 1), bias=2)


register_function(_linear, Linear)
follow_autocast(_linear)
