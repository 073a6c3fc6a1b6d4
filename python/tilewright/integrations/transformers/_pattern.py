"""Finds the ranges that a transformers mask function describes. It is a nest of closures, so it can only be asked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from ._refusals import can_read, refuse_any
from ._spans import NO_WINDOW, Spans, Window, runs, window_spans

_ENTRIES_AT_ONCE = 1 << 26


class Pattern(NamedTuple):
    """A query sees the keys that are within all of these."""

    window: Window
    spans: Spans | None = None
    irregular: Tensor | None = None  # `[B, Sq, Sk]`


class MaskFunction(NamedTuple):
    """With the arguments that transformers' `sdpa_mask` takes for it."""

    mask_function: Any
    batch_size: int
    kv_length: int
    kv_offset: int
    use_vmap: bool
    device: torch.device | str

    def matrix(self, first_query: int | Tensor, count: int) -> Tensor:
        """`[B, count, Sk]`. The first query is counted among the keys."""
        queries: dict[str, Any] = {"q_length": count, "q_offset": first_query + self.kv_offset}
        arguments: dict[str, Any] = dict(zip(self._fields, self, strict=True))
        return sdpa_mask(**arguments, **queries, allow_is_causal_skip=False)[:, 0]  # type: ignore[index]

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Of indices that broadcast to `[B, S, any]`."""
        rows = torch.arange(self.batch_size, device=self.device)[:, None, None]
        seen = self.mask_function(rows, rows.new_zeros(()), queries + self.kv_offset, keys + self.kv_offset)
        return seen.expand(torch.broadcast_shapes(rows.shape, queries.shape, keys.shape))


def find_pattern(function: MaskFunction, window: Window, own_keys: Tensor) -> Pattern:
    """`window` is what the function's maker has said of it, and `own_keys`, `[Sq]`, where the queries lie."""
    is_among_keys = window[1] == 0 or len(own_keys) == function.kv_length
    if function.use_vmap or not is_among_keys:
        return _from_matrix(function, own_keys)
    in_window = window_spans(window, own_keys, function.kv_length)
    spans = _from_neighbours(function, in_window, own_keys, causal=window[1] == 0)

    # The guess is put to the test at its edges.
    edges = [spans.start - 1, spans.start, spans.end - 1, spans.end, spans.start * 0, spans.end + function.kv_length]
    keys = torch.stack(edges, -1).clamp(0, function.kv_length - 1)
    wrong = function.sees(own_keys[:, None], keys) != spans.contain(keys)
    if not can_read(wrong):
        refuse_any(wrong, "a mask function with gaps in a compiled or captured model")
        return Pattern(NO_WINDOW, spans)
    differs = (spans.start != in_window.start) | (spans.end != in_window.end)
    found = torch.stack([wrong.any(), (spans.end > in_window.end).any(), differs.any()])
    is_wrong, has_blocks, is_cut = map(bool, found.cpu())  # torch.func's tensors have no `tolist`
    # Two blocks may share their number, which no neighbour shows.
    return _from_matrix(function, own_keys) if is_wrong or has_blocks else Pattern(window, spans if is_cut else None)


def _from_neighbours(function: MaskFunction, in_window: Spans, own_keys: Tensor, causal: bool) -> Spans:
    """A sequence or chunk begins where a token does not see the one before. In a block that one sees it too."""
    tokens = torch.arange(function.kv_length, device=own_keys.device)[:, None]
    before = (tokens - 1).clamp(min=0)
    back, ahead = (runs(~function.sees(*pair)[..., 0]) for pair in ((tokens, before), (before, tokens)))
    start, end = back.start[:, own_keys].maximum(in_window.start), ahead.end[:, own_keys]
    return Spans(start.minimum(ahead.start[:, own_keys]), end) if causal else Spans(start, end.minimum(in_window.end))


def _from_matrix(function: MaskFunction, own_keys: Tensor) -> Pattern:
    """Takes quadratic time, and if ranges will do, linear memory."""
    if can_read(own_keys):
        columns, pieces = torch.arange(function.kv_length, device=own_keys.device), []
        for piece in own_keys.split(max(_ENTRIES_AT_ONCE // (function.batch_size * function.kv_length), 1)):
            seen = function.matrix(piece[0], len(piece))
            start = seen.to(torch.uint8).argmax(-1)
            end = start + seen.sum(-1)
            pieces.append(torch.stack([start, end, (Spans(start, end).contain(columns) != seen).any(-1)]))
        start, end, has_gaps = torch.cat(pieces, -1)
        if not (has_gaps.any() | (start.diff() < 0).any() | (end.diff() < 0).any()):
            return Pattern(NO_WINDOW, Spans(start, end))
    return Pattern(NO_WINDOW, irregular=function.matrix(own_keys[0], len(own_keys)))
