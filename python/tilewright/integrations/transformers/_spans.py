"""A range of keys for each query, computed on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1
Window = tuple[int, int]
NO_WINDOW = (UNBOUNDED, UNBOUNDED)


class Spans(NamedTuple):
    """Each is `[B, Sq]`, or broadcasts to that."""

    start: Tensor
    end: Tensor

    def within(self, other: "Spans | None") -> "Spans":
        if other is None:
            return self
        return Spans(self.start.maximum(other.start), self.end.minimum(other.end))

    def contain(self, keys: Tensor) -> Tensor:
        """`keys` has one dimension more."""
        return (keys >= self.start[..., None]) & (keys < self.end[..., None])


def window_spans(window: Window, own_keys: Tensor, key_count: int) -> Spans:
    left, right = window
    start = torch.zeros_like(own_keys) if left == UNBOUNDED else own_keys - left
    end = torch.full_like(own_keys, key_count) if right == UNBOUNDED else own_keys + right + 1
    return Spans(start.clamp(0, key_count), end.clamp(0, key_count))


def runs(restarts: Tensor) -> Spans:
    """Each token's run, where `restarts`, `[B, S]`, marks the tokens that begin one."""
    numbers = restarts.cumsum(-1)
    return Spans(torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True))


def sequence_spans(cu_q: Tensor, cu_k: Tensor, window: Window, batch: int, query_count: int, key_count: int) -> Spans:
    """What `attention_varlen` would see of a batch's rows laid end to end."""
    tokens = torch.arange(batch * query_count, device=cu_q.device).view(batch, query_count)
    following = torch.searchsorted(cu_q.long(), tokens, right=True).clamp(max=len(cu_q) - 1)
    row_start = torch.arange(batch, device=cu_q.device)[:, None] * key_count
    start, end = cu_k[following - 1] - row_start, cu_k[following] - row_start
    own_keys = (end + tokens - cu_q[following]).minimum(end - 1)
    return window_spans(window, own_keys, key_count).within(Spans(start, end))
