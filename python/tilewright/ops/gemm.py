"""GEMMs over segments of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .library import below_autograd, call, follow_autocast, register_function, tf32_allowed
from .transforms import Tangents, product_tangent, sum_of

_segment = torch.ops.tilewright.segment_matmul.default
_segment_backward = torch.ops.tilewright._segment_matmul_backward.default


def segment_matmul(
    inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None = None, allow_tf32: bool | None = None
) -> Tensor:
    """Multiplies each segment of rows by its own matrix.

    ``out[ptr[g]:ptr[g + 1]] = inputs[ptr[g]:ptr[g + 1]] @ other[g] + bias[g]``. Rows outside
    ``ptr[0]..ptr[G]`` are zero.

    Args:
        inputs: ``[M, K]``, in bfloat16, float16, float32 or float64.
        ptr: ``[G + 1]``, int32 or int64, non-decreasing and within ``0..M``, on the CPU or the device of
            ``inputs``. A bad ``ptr`` raises on the CPU; on a GPU it fills the output with NaN.
        other: ``[G, K, N]``.
        bias: ``[G, N]``.
        allow_tf32: Whether float32 may be cut to TF32 on a GPU. ``None`` follows
            ``torch.backends.cuda.matmul.fp32_precision``, and means no under TorchScript.

    Returns:
        ``[M, N]``.

    Example:
        >>> other = torch.tensor([[[1.0]], [[10.0]]])
        >>> segment_matmul(torch.ones(3, 1), torch.tensor([0, 2, 3]), other).tolist()
        [[1.0], [1.0], [10.0]]
    """
    if is_scripting():
        return torch.ops.tilewright.segment_matmul(inputs, ptr, other, bias, allow_tf32)
    return call(_segment, inputs, ptr, other, bias, tf32_allowed(allow_tf32, inputs))


def fake_gemm(op: str, rows: Tensor, weights: Tensor, weight_rank: int) -> Tensor:
    # The real kernel checks the rest, when the traced program runs.
    if rows.dim() != 2 or weights.dim() != weight_rank:
        raise RuntimeError(
            f"{op}: inputs must be 2-D and the weights {weight_rank}-D, "
            f"got shapes {list(rows.shape)} and {list(weights.shape)}"
        )
    return rows.new_empty(rows.shape[0], weights.shape[-1])


@torch.library.register_fake(_segment)
def _segment_fake(
    inputs: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None = None, allow_tf32: bool | None = None
) -> Tensor:
    return fake_gemm("segment_matmul", inputs, other, 3)


@torch.library.register_fake(_segment_backward)
def _segment_backward_fake(
    grad: Tensor,
    ptr: Tensor,
    inputs: Tensor | None,
    other: Tensor | None,
    bias: bool,
    transposed: bool,
    allow_tf32: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    (rows, n), groups = grad.shape, ptr.shape[0] - 1
    grad_other = None
    if inputs is not None:
        k = inputs.shape[1]
        grad_other = grad.new_empty((groups, n, k) if transposed else (groups, k, n))
    grad_inputs = None if other is None else grad.new_empty(rows, other.shape[1])
    return grad_inputs, grad_other, grad.new_empty(groups, n) if bias else None


def is_transposed(weights: Tensor) -> bool:
    """A gradient in its parameter's layout spares autograd a copy."""
    *_, row_stride, col_stride = weights.stride()
    return col_stride != 1 and row_stride == 1


class SegmentMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, ptr: Tensor, other: Tensor, bias: Tensor | None, allow_tf32: bool | None
    ) -> Tensor:
        wants_rows, _, wants_other, wants_bias, _ = ctx.needs_input_grad
        # Each operand serves only the other's gradient.
        ctx.save_for_backward(ptr, rows if wants_other else None, other if wants_rows else None)
        out = below_autograd(_segment, rows, ptr, other, bias, allow_tf32)
        ctx.options = (wants_bias, wants_other and is_transposed(other), bool(allow_tf32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ptr, rows, other = ctx.saved_tensors
        bias, transposed, allow_tf32 = ctx.options
        grad_rows, grad_other, grad_bias = call(_segment_backward, grad, ptr, rows, other, bias, transposed, allow_tf32)
        return grad_rows, None, grad_other.mT if transposed else grad_other, grad_bias, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> Tensor:
        return product_tangent(_segment, primals, tangents, factors=(0, 2), bias=3)


class SegmentMatmulBackward(torch.autograd.Function):
    """It is linear in each argument, so its derivatives are the same two operators again."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:4])
        ctx.options = args[4:]
        return below_autograd(_segment_backward, *args)

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_other: Tensor, of_bias: Tensor) -> tuple[Tensor | None, ...]:
        grad, ptr, rows, other = ctx.saved_tensors
        bias, transposed, allow_tf32 = ctx.options
        of_other = of_other.mT if transposed and rows is not None else of_other
        of_grad = sum_of(
            None if other is None else _segment(of_rows, ptr, other, None, allow_tf32),
            None if rows is None else _segment(rows, ptr, of_other, None, allow_tf32),
            _segment(grad[:, :0], ptr, of_bias[:, None][:, :0], of_bias, allow_tf32) if bias else None,
        )
        grad_rows, grad_other, _ = _segment_backward(grad, ptr, of_rows, of_other, False, False, allow_tf32)
        return of_grad, None, grad_rows, grad_other, None, None, None

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> tuple[Tensor | None, ...]:
        (grad, ptr, *rest), (of_grad, _, of_rows, of_other, *_) = primals, tangents
        by_grad = _segment_backward(torch.zeros_like(grad) if of_grad is None else of_grad, ptr, *rest)
        return tuple(map(sum_of, by_grad, _segment_backward(grad, ptr, of_rows, of_other, False, *rest[3:])))


register_function(_segment, SegmentMatmul)
register_function(_segment_backward, SegmentMatmulBackward)
follow_autocast(_segment)
