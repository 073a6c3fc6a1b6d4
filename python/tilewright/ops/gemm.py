"""Grouped matrix products."""

from typing import Any

import torch
from torch import Tensor

from .library import below_autograd, call, follow_autocast, register_function, spare, tf32_allowed

_segment = torch.ops.tilewright.segment_matmul.default
_segment_backward = torch.ops.tilewright._segment_matmul_backward.default
_grouped = torch.ops.tilewright.grouped_matmul.default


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
    if torch.jit.is_scripting():
        return torch.ops.tilewright.segment_matmul(inputs, ptr, other, bias, allow_tf32)
    return call(_segment, inputs, ptr, other, bias, tf32_allowed() if allow_tf32 is None else allow_tf32)


def grouped_matmul(
    inputs: list[Tensor],
    others: list[Tensor],
    biases: list[Tensor] | None = None,
    allow_tf32: bool | None = None,
) -> list[Tensor]:
    """Multiplies pairs of matrices of any shapes: ``out[i] = inputs[i] @ others[i] + biases[i]``.

    Args:
        inputs: Matrices ``[M_i, K_i]``, all of one dtype and on one device.
        others: Matrices ``[K_i, N_i]``.
        biases: Vectors ``[N_i]``.
        allow_tf32: As for :func:`segment_matmul`.

    Returns:
        Matrices ``[M_i, N_i]``.

    Example:
        >>> inputs = [torch.ones(1, 2), torch.ones(2, 3)]
        >>> [out.tolist() for out in grouped_matmul(inputs, [torch.ones(2, 2), torch.ones(3, 1)])]
        [[[2.0, 2.0]], [[3.0], [3.0]]]
    """
    # Autograd looks for tensors only in real lists, and these may be any sequence, such as a ParameterList.
    inputs, others, biases = list(inputs), list(others), spare(biases)
    if torch.jit.is_scripting():
        return torch.ops.tilewright.grouped_matmul(inputs, others, biases, allow_tf32)
    return call(_grouped, inputs, others, biases, tf32_allowed() if allow_tf32 is None else allow_tf32)


def _fake_product(op: str, rows: Tensor, weights: Tensor, weight_rank: int) -> Tensor:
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
    return _fake_product("segment_matmul", inputs, other, 3)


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


@torch.library.register_fake(_grouped)
def _grouped_fake(
    inputs: list[Tensor],
    others: list[Tensor],
    biases: list[Tensor] | None = None,
    allow_tf32: bool | None = None,
) -> list[Tensor]:
    return [_fake_product("grouped_matmul", a, b, 2) for a, b in zip(inputs, others, strict=True)]


def _is_transposed(weights: Tensor) -> bool:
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
        ctx.options = (wants_bias, wants_other and _is_transposed(other), bool(allow_tf32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ptr, rows, other = ctx.saved_tensors
        bias, transposed, allow_tf32 = ctx.options
        grad_rows, grad_other, grad_bias = call(_segment_backward, grad, ptr, rows, other, bias, transposed, allow_tf32)
        return grad_rows, None, grad_other.mT if transposed else grad_other, grad_bias, None


def _save_segment_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _segment_second_gradients(
    ctx: Any, of_rows: Tensor, of_other: Tensor, of_bias: Tensor
) -> tuple[Tensor | None, ...]:
    """The backward operator is linear in each argument, so its gradients are the same two operators again."""
    grad, ptr, rows, other = ctx.saved_tensors
    bias, transposed, allow_tf32 = ctx.options
    of_other = of_other.mT if transposed and rows is not None else of_other

    terms = []
    if other is not None:
        terms.append(_segment(of_rows, ptr, other, None, allow_tf32))
    if rows is not None:
        terms.append(_segment(rows, ptr, of_other, None, allow_tf32))
    if bias:
        terms.append(_segment(grad[:, :0], ptr, of_bias[:, None][:, :0], of_bias, allow_tf32))
    grad_rows, grad_other, _ = _segment_backward(grad, ptr, of_rows, of_other, False, False, allow_tf32)
    return sum(terms[1:], terms[0]) if terms else None, None, grad_rows, grad_other, None, None, None


def _save_grouped(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    rows, others, biases, allow_tf32 = inputs
    ctx.set_materialize_grads(False)  # an unused result leaves its operands without a gradient, as torch.mm's does
    ctx.save_for_backward(
        *(a if b.requires_grad else None for a, b in zip(rows, others, strict=True)),
        *(b if a.requires_grad else None for a, b in zip(rows, others, strict=True)),
    )
    ctx.transposed = [_is_transposed(b) for b in others]
    ctx.biases = None if biases is None else [bias.requires_grad for bias in biases]
    ctx.allow_tf32 = bool(allow_tf32)


def _sparse_products(pairs: list[tuple[Tensor, Tensor] | None], allow_tf32: bool) -> list[Any]:
    """One grouped call for the pairs that are there, with None for the others."""
    present = [pair for pair in pairs if pair is not None]
    products = iter(call(_grouped, *map(list, zip(*present, strict=True)), None, allow_tf32) if present else ())
    return [None if pair is None else next(products) for pair in pairs]


def _column_sums(matrices: list[Tensor | None]) -> list[Tensor | None]:
    first = next((matrix for matrix in matrices if matrix is not None), None)
    if first is None or first.is_cpu:
        return [None if matrix is None else matrix.sum(0) for matrix in matrices]
    # Products with a row of ones take one launch for all.
    one = first.new_ones(())
    pairs = [None if matrix is None else (one.expand(1, matrix.shape[0]), matrix) for matrix in matrices]
    return [None if total is None else total[0] for total in _sparse_products(pairs, allow_tf32=False)]


def _grouped_gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    rows, others = saved[: len(grads)], saved[len(grads) :]
    grad_rows = _sparse_products(
        [None if grad is None or b is None else (grad, b.mT) for grad, b in zip(grads, others, strict=True)],
        ctx.allow_tf32,
    )
    outer_products = _sparse_products(
        [
            None if grad is None or a is None else (grad.mT, a) if transposed else (a.mT, grad)
            for grad, a, transposed in zip(grads, rows, ctx.transposed, strict=True)
        ],
        ctx.allow_tf32,
    )
    grad_others = [
        product.mT if transposed and product is not None else product
        for product, transposed in zip(outer_products, ctx.transposed, strict=True)
    ]
    grad_biases = None
    if ctx.biases is not None:
        grad_biases = _column_sums([grad if wanted else None for grad, wanted in zip(grads, ctx.biases, strict=True)])
    # The dispatcher drops trailing arguments that equal their defaults.
    return (grad_rows, grad_others, grad_biases, None)[: len(ctx.needs_input_grad)]


register_function(_segment, SegmentMatmul)
torch.library.register_autograd(_segment_backward, _segment_second_gradients, setup_context=_save_segment_backward)
torch.library.register_autograd(_grouped, _grouped_gradients, setup_context=_save_grouped)
follow_autocast(_segment)
follow_autocast(_grouped)
