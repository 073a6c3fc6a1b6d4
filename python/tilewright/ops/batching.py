"""What the rules for torch.vmap share: they join the samples into one call of the operator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .library import vmap_kernels, with_defaults
from .offsets import fits, guarded, offsets_of
from .torch_private import OpOverload, tree_map
from .transforms import public_name


@dataclass
class Stacked:
    """An argument that differs between the samples, which lie along its first dimension."""

    tensor: Tensor


def any_stacked(*args: Any) -> bool:
    return any(isinstance(arg, Stacked) for arg in args)


@dataclass
class Batch:
    name: str  # the operator's
    size: int

    def stack(self, arg: Any) -> Any:
        """`[size, ...]`, whether the samples share it or not. What is not a tensor stays as it is, here and below."""
        if isinstance(arg, Stacked):
            return arg.tensor
        return arg.expand(self.size, *arg.shape) if isinstance(arg, Tensor) else arg

    def rows(self, arg: Any) -> Tensor:
        """`stack`, for an operator that would take the samples of a scalar for one row."""
        if (stacked := self.stack(arg)).dim() < 2:
            raise RuntimeError(f"{self.name}: each sample must have one dimension or more, got shape []")
        return stacked

    def join(self, arg: Any) -> Any:
        """The samples end to end."""
        return stacked.flatten(0, 1) if isinstance(stacked := self.stack(arg), Tensor) else arg

    def split(self, joined: Any) -> Any:
        return None if joined is None else joined.unflatten(0, (self.size, joined.shape[0] // self.size))

    def shifted(self, ids: Any, count: int, bad: int) -> Tensor:
        """Joins ids of `count` things a sample into ids of all samples' things. Those past `count` become `bad`."""
        stacked = self.stack(ids)
        starts = (count * torch.arange(self.size, device=stacked.device)).view(-1, *[1] * (stacked.dim() - 1))
        moved = torch.where(stacked < count, stacked + starts.to(stacked.dtype), bad)
        return torch.where(stacked < 0, stacked, moved).flatten(0, 1)

    def by_rows(self, vector: Any, rows: Tensor) -> Tensor:
        """Each sample's vector, to broadcast over its rows."""
        stacked = self.stack(vector)
        if stacked.shape[1:] != rows.shape[-1:]:
            shown = list(stacked.shape[1:])
            raise RuntimeError(f"{self.name}: each sample's vector must have shape [{rows.shape[-1]}], got {shown}")
        return stacked.view(self.size, *[1] * (rows.dim() - 2), -1)


class Segments:
    """Brings all samples' rows under one `ptr`. Rows in no segment go last.

    With `apart`, each sample's segments stay its own. Otherwise the samples' first segments become one, and so on.
    """

    def __init__(self, batch: Batch, ptr: Any, rows: Any, apart: bool = True, from_zero: bool = False) -> None:
        count, device = batch.rows(rows).shape[1], batch.stack(rows).device
        bounds = batch.stack(ptr).to(device, non_blocking=True).contiguous()
        if bounds.dim() != 2 or bounds.is_floating_point() or bounds.shape[1] == 0:
            shown = f"{bounds.dtype} of shape {list(bounds.shape[1:])}"
            raise RuntimeError(f"{batch.name}: each sample's offsets must be a vector of integers, got {shown}")
        each = bounds.shape[1] - 1
        total = batch.size * each if apart else each
        ids = torch.searchsorted(bounds, torch.arange(count, device=device).repeat(batch.size, 1), right=True) - 1
        is_outside = (ids < 0) | (ids >= each)
        if apart:
            ids = ids + each * torch.arange(batch.size, device=device)[:, None]
        ids, self._order = ids.masked_fill(is_outside, total).flatten().sort(stable=True)
        is_valid = fits(bounds, count)
        if from_zero:
            is_valid = is_valid & (bounds[:, 0] == 0).all()
        self.ptr = guarded(offsets_of(ids, total), is_valid).to(bounds.dtype)
        self._batch = batch

    def sorted(self, rows: Any) -> Any:
        return None if rows is None else self._batch.join(rows).index_select(0, self._order)

    @cached_property
    def _places(self) -> Tensor:
        return self._order.argsort()

    def restored(self, rows: Tensor) -> Tensor:
        return self._batch.split(rows.index_select(0, self._places))


def rule_for(op: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`rule(batch, *args)` returns the results with the samples along their first dimension."""
    completed = with_defaults(op)

    def marked(arg: Any, dim: Any) -> Any:
        if isinstance(arg, list):
            return list(map(marked, arg, dim))
        return arg if dim is None else Stacked(arg.movedim(dim, 0))

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        def kernel(info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
            results = rule(Batch(public_name(op), info.batch_size), *completed(tuple(map(marked, args, in_dims))))
            return results, tree_map(lambda result: None if result is None else 0, results)

        vmap_kernels[op] = kernel
        return rule

    return register
