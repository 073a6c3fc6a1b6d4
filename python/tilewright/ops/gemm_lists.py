"""GEMMs over lists of pairs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .gemm import fake_gemm, is_transposed
from .library import below_autograd, call, follow_autocast, register_function, spare, tf32_allowed
from .torch_private import is_transforming
from .transforms import Tangents

_grouped = torch.ops.tilewright.grouped_matmul.default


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
    if is_scripting():
        return torch.ops.tilewright.grouped_matmul(inputs, others, biases, allow_tf32)
    if biases and inputs and is_transforming():  # the dispatcher does not see vmap's tensors in an optional list
        inputs[0] = inputs[0] + torch.stack([bias.new_zeros(()) for bias in biases]).sum()
    # torch.compile lets nobody append to the list that an operator returns.
    return list(call(_grouped, inputs, others, biases, tf32_allowed(allow_tf32, inputs[0] if inputs else None)))


@torch.library.register_fake(_grouped)
def _grouped_fake(
    inputs: list[Tensor],
    others: list[Tensor],
    biases: list[Tensor] | None = None,
    allow_tf32: bool | None = None,
) -> list[Tensor]:
    return [fake_gemm("grouped_matmul", a, b, 2) for a, b in zip(inputs, others, strict=True)]


def _sparse_gemms(pairs: list[tuple[Tensor, Tensor] | None], allow_tf32: bool) -> list[Any]:
    """One grouped call for the pairs that are there, with None for the others."""
    present = [pair for pair in pairs if pair is not None]
    results = iter(call(_grouped, *map(list, zip(*present, strict=True)), None, allow_tf32) if present else ())
    return [None if pair is None else next(results) for pair in pairs]


def _column_sums(matrices: list[Tensor | None]) -> list[Tensor | None]:
    first = next((matrix for matrix in matrices if matrix is not None), None)
    if first is None or first.is_cpu:
        return [None if matrix is None else matrix.sum(0) for matrix in matrices]
    # GEMMs with a row of ones take one launch for all.
    one = first.new_ones(())
    pairs = [None if matrix is None else (one.expand(1, matrix.shape[0]), matrix) for matrix in matrices]
    return [None if total is None else total[0] for total in _sparse_gemms(pairs, allow_tf32=False)]


class GroupedMatmul(torch.autograd.Function):
    """`tensors` holds those of the three `lists` once more, one by one, since autograd looks into no list."""

    @staticmethod
    def forward(ctx: Any, lists: tuple[Any, ...], allow_tf32: bool | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        rows, others, _ = lists
        outputs = below_autograd(_grouped, *lists, allow_tf32)
        ctx.set_materialize_grads(False)  # an unused result leaves its operands without a gradient, as torch.mm's does
        ctx.save_for_backward(
            *[a if b.requires_grad else None for a, b in zip(rows, others, strict=True)],
            *[b if a.requires_grad else None for a, b in zip(rows, others, strict=True)],
        )
        ctx.transposed = [is_transposed(b) for b in others]
        ctx.allow_tf32 = bool(allow_tf32)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(grads)
        rows, others, wants_biases = saved[:count], saved[count:], ctx.needs_input_grad[2 + 2 * count :]
        grad_rows = _sparse_gemms(
            [None if grad is None or b is None else (grad, b.mT) for grad, b in zip(grads, others, strict=True)],
            ctx.allow_tf32,
        )
        weight_gradients = _sparse_gemms(
            [
                None if grad is None or a is None else (grad.mT, a) if transposed else (a.mT, grad)
                for grad, a, transposed in zip(grads, rows, ctx.transposed, strict=True)
            ],
            ctx.allow_tf32,
        )
        grad_others = [
            grad.mT if transposed and grad is not None else grad
            for grad, transposed in zip(weight_gradients, ctx.transposed, strict=True)
        ]
        grad_biases = _column_sums(
            [grad if wanted else None for grad, wanted in zip(grads, wants_biases, strict=False)]
        )
        return None, None, *grad_rows, *grad_others, *grad_biases

    @staticmethod
    def tangents(primals: tuple[Any, ...], tangents: Tangents) -> tuple[Tensor, ...]:
        (lists, allow_tf32, *tensors), count = primals, len(primals[0][0])
        varied = [torch.zeros_like(a) if of_a is None else of_a for a, of_a in zip(tensors, tangents[2:], strict=True)]
        rows, others, of_biases = tensors[:count], tensors[count : 2 * count], lists[2] and varied[2 * count :]
        by_rows = _grouped(varied[:count], others, of_biases, allow_tf32)
        return tuple(map(torch.add, by_rows, _grouped(rows, varied[count : 2 * count], None, allow_tf32)))


def _apply_to_lists(
    apply: Callable[..., Any], rows: list[Tensor], others: list[Tensor], biases: list[Tensor] | None, allow_tf32: Any
) -> list[Tensor]:
    return list(apply((rows, others, biases), allow_tf32, *rows, *others, *biases or ()))


register_function(_grouped, GroupedMatmul, _apply_to_lists)
follow_autocast(_grouped)
