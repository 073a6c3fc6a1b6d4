"""Turns a padding mask into key ranges, and into a reordering of the tokens where ranges are not enough."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._pattern import UNBOUNDED
from ._refusals import can_read, refusal, refuse_any

_HOLES = "padding holes (an attention_mask with zeros between its ones)"


class Padding(NamedTuple):
    """The operator's `key_start` and `key_end`, which apply after the orders, `[B, S]`. None means not needed."""

    key_start: Tensor | None = None
    key_end: Tensor | None = None
    query_order: Tensor | None = None
    key_order: Tensor | None = None
    real_queries: Tensor | None = None  # `[B, Sq]`, if the queries are among the keys


def plan_padding(real_keys: Tensor, window: tuple[int, int], query_count: int, filled: Tensor | None) -> Padding:
    """Waits for the device once, to see which kinds of padding there are.

    Args:
        real_keys: `[B, Sk]`, false for padding.
        filled: int32 `[B]`: where the last query's own key ends, if that is before `Sk`, as in a static cache.
    """
    left, right = window
    causal, key_count = right == 0, real_keys.shape[1]
    columns = torch.arange(key_count, device=real_keys.device)
    real_queries = None
    if filled is not None:
        real_keys = real_keys & (columns < filled[:, None])
        real_queries = real_keys.gather(1, columns[:query_count] + (filled[:, None] - query_count))
    elif causal or query_count == key_count:
        real_queries = real_keys[:, key_count - query_count :]

    counts = real_keys.sum(-1, dtype=torch.int32)
    start = real_keys.int().argmax(-1).int()
    end = start + counts
    beyond = real_keys & (columns >= end[:, None])
    if can_read(real_keys):
        holes, pads_left, pads_right = torch.stack([beyond.any(), start.any(), (end < key_count).any()]).tolist()
    else:
        refuse_any(beyond, f"{_HOLES} in a compiled or captured model", "pad at the ends only")
        holes, pads_left, pads_right = False, True, True

    if holes:
        # The mask counts a hole as distance, which closing it would take away.
        if left != UNBOUNDED and left < key_count - 1:
            raise refusal(f"{_HOLES} under a sliding window", "pad at the ends only")
        query_order = _padding_first(real_queries) if causal and real_queries is not None and query_count > 1 else None
        return Padding(key_count - counts, None, query_order, _padding_first(real_keys), real_queries)

    key_start = start if pads_left else None
    if causal:
        # No real query sees the padding after it, and leaving that in keeps the diagonal in its place.
        return Padding(key_start, filled, real_queries=real_queries)
    if not pads_right:
        return Padding(key_start, real_queries=real_queries)
    # The operator centres the last query's window on the last key in range, so the real queries must come last.
    return Padding(key_start, end, None if right == UNBOUNDED else _padding_first(real_keys), None, real_queries)


def reorder(tokens: Tensor, order: Tensor | None) -> Tensor:
    """Of `[B, S, H, D]`. The gradient adds once to each element, so its bits are fixed."""
    return tokens if order is None else tokens.gather(1, _spread(order, tokens))


def restore_order(tokens: Tensor, order: Tensor | None) -> Tensor:
    return tokens if order is None else torch.empty_like(tokens).scatter(1, _spread(order, tokens), tokens)


def _spread(order: Tensor, tokens: Tensor) -> Tensor:
    return order.to(tokens.device)[:, :, None, None].expand_as(tokens)


def _padding_first(real: Tensor) -> Tensor:
    return real.to(torch.uint8).argsort(dim=-1, stable=True)
