"""Lets an operator's Function serve torch.func's `grad` and `jvp`, and forward mode."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .torch_private import (
    OpOverload,
    at_one_level,
    in_forward_mode,
    is_tracked_by_transform,
    is_transforming,
    recording,
    tree_leaves,
)

Tangents = Sequence[Any]  # a tensor or None for each argument


def public_name(op: OpOverload) -> str:
    return str(op.name()).partition("::")[2].removeprefix("_").removesuffix("_with_lse").removesuffix("_out")


def in_function_transform() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return is_transforming() or in_forward_mode()


def _tensors_in(args: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]


def has_tangents(*args: Any) -> bool:
    return in_forward_mode() and any(unpack_dual(tensor).tangent is not None for tensor in _tensors_in(args))


def refuse_tangents(name: str, *args: Any) -> None:
    """torch would drop them silently."""
    if has_tangents(*args):
        raise NotImplementedError(f"{name} has no forward-mode derivative")


def refuse_derivatives(name: str, *args: Any) -> None:
    """For an operator without any. A transform would take its results for constants."""
    tracked = [tensor for tensor in _tensors_in(args) if is_tracked_by_transform(tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tracked):
        raise NotImplementedError(f"{name} has no gradient, got an input that torch.func differentiates: detach it")
    refuse_tangents(name, *args)


def refuse_transforms(name: str, *args: Any) -> None:
    refuse_tangents(name, *args)
    if is_transforming():
        raise NotImplementedError(f"{name} does not run under torch.func's transforms")


@cache
def transformable(function: Any, grad_enabled: bool) -> Callable[..., Any]:
    """`function.apply` for one level of the transforms, in whose Autograd kernel it must be called.

    Forward mode needs `function.tangents(primals, tangents)`, which returns those of the results.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        with recording(grad_enabled):
            ctx.duals = args if has_tangents(args) else None
            return function.forward(ctx, *args)

    def jvp(ctx: Any, *_: Any) -> Any:
        duals, ctx.duals = ctx.duals, None
        with recording(grad_enabled):
            pairs = [unpack_dual(arg) if isinstance(arg, Tensor) else (arg, None) for arg in duals]
            return function.tangents(*zip(*pairs, strict=True))

    return at_one_level(function.__name__, forward=forward, backward=function.backward, jvp=jvp)


def product_tangent(
    op: Callable[..., Tensor], primals: Sequence[Any], tangents: Tangents, factors: Sequence[int], bias: int = -1
) -> Tensor:
    """For an operator that is linear in each of the arguments at `factors`, and adds the one at `bias`."""
    varied = {place: tangents[place] for place in factors if tangents[place] is not None}
    terms: list[Tensor] = []
    for place, tangent in (varied or {factors[0]: torch.zeros_like(primals[factors[0]])}).items():
        replaced = {place: tangent, bias: None if terms else tangents[bias]}
        terms.append(op(*(replaced.get(index, primal) for index, primal in enumerate(primals))))
    return sum(terms[1:], terms[0])


def sum_of(*terms: Tensor | None) -> Tensor | None:
    """Of those that are there."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
