"""What a padding mask does to ranges of keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.torch_private import is_transforming
from ._refusals import can_read, refuse_any
from ._spans import Spans


class Padding(NamedTuple):
    real_keys: Tensor  # `[B, Sk]`
    # int32 `[B]`: where the real keys lie, after any reordering. None if that is the row's own start or end.
    start: Tensor | None
    end: Tensor | None
    key_order: Tensor | None  # `[B, Sk]`, which closes the holes if there are any

    def place(self, spans: Spans) -> Spans:
        """From ranges among all keys to ranges of real ones."""
        before = torch.nn.functional.pad(self.real_keys.cumsum(-1), (1, 0))
        places = before if self.start is None else before + self.start[:, None]
        return Spans(*(places.gather(1, bound.expand(len(places), -1)) for bound in spans))


def find_padding(real_keys: Tensor, keeps_bounds: bool) -> Padding:
    """Waits for the device once. `keeps_bounds` is for a compiled step, where one that came or went would recompile."""
    counts = real_keys.sum(-1, dtype=torch.int32)
    start = real_keys.int().argmax(-1).int()
    end = start + counts
    beyond = real_keys & (torch.arange(real_keys.shape[1], device=real_keys.device) >= end[:, None])
    if not can_read(real_keys):
        holes = "padding holes (an attention_mask with zeros between its ones) in a compiled or captured model"
        refuse_any(beyond, holes, "pad at the ends only")
        return Padding(real_keys, start, end, None)
    # vmap hides the values, and closing the holes is right for any.
    found = torch.stack([beyond.any(), start.any(), (end < real_keys.shape[1]).any()])
    has_holes, left, right = [True] * 3 if is_transforming() else found.tolist()
    if has_holes:
        return Padding(real_keys, None, counts, (~real_keys).to(torch.uint8).argsort(dim=-1, stable=True))
    return Padding(real_keys, start if left or keeps_bounds else None, end if right or keeps_bounds else None, None)
