"""Makes and checks a `ptr` on its device."""

import torch
from torch import Tensor


def offsets_of(sorted_ids: Tensor, count: int) -> Tensor:
    """The `ptr` of the ids `0..count - 1`. Any others lie outside it."""
    return torch.searchsorted(sorted_ids, torch.arange(count + 1, device=sorted_ids.device))


def fits(ptr: Tensor, rows: int) -> Tensor:
    """Whether it never falls and stays within `0..rows`. Several may be stacked."""
    return (ptr.diff() >= 0).all() & (ptr[..., 0] >= 0).all() & (ptr[..., -1] <= rows).all()


def guarded(ptr: Tensor, valid: Tensor) -> Tensor:
    """`ptr`, or one that an operator refuses or answers with NaN. A GPU could raise only after a wait."""
    return ptr.where(valid, -1)
