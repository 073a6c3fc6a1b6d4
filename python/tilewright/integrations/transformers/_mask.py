"""The mask function. transformers calls it once in a forward pass for each kind of layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from ...ops.invariance import is_batch_invariant
from ...ops.torch_private import is_transforming
from ._lazy_tensor import LazyTensor
from ._padding import Padding, find_padding
from ._pattern import MaskFunction, Pattern, find_pattern
from ._positions import current_call, find_restarts
from ._refusals import can_read, refusal, refuse_any
from ._spans import NO_WINDOW, UNBOUNDED, Spans, Window, runs, window_spans


class Ranges(NamedTuple):
    """The operator's arguments."""

    window_size: Window
    key_start: Tensor | None = None
    key_end: Tensor | None = None


class Mask(LazyTensor):
    """What the layers get in place of a `[B, 1, Sq, Sk]` tensor. A model that computes with it gets eager's."""

    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, own_keys: Tensor, pattern: Pattern) -> None:
        super().__init__(torch.Size((shape[0], 1, *shape[1:])), dtype, own_keys.device)
        self.own_keys = own_keys  # `[Sq]`: where the queries lie among the keys
        self.pattern = pattern
        self.ends_at_last_key = True  # which a static cache does not
        self.padding: Padding | None = None
        self.sliding_window: Window | None = None  # as its maker gave it, if it is causal and bounded
        self.dropped_keys: Tensor | None = None  # `[B]`: the operator's key_offset
        self.attends_to_itself = False  # so that it may be packed
        self.position_ids: Tensor | None = None  # the model's, for layers that are not handed them
        # The first layer's search for packed sequences, with its position_ids, so that the others need not wait.
        self.searched: tuple[Tensor | None, Spans | None, Ranges] | None = None

    @property
    def hides_nothing(self) -> bool:
        window, spans, irregular = self.pattern
        return window == NO_WINDOW and spans is None and irregular is None and self.padding is None

    def resolve(self, position_ids: Tensor | None) -> tuple[Spans | None, Ranges]:
        """The packed sequences, if there are any, and the ranges within them."""
        if self.searched is not None and self.searched[0] is position_ids:
            return self.searched[1:]
        sequences = self._packed_sequences(position_ids)
        ranges = self.ranges(sequences)
        if can_read(self.own_keys):
            self.searched = position_ids, sequences, ranges
        return sequences, ranges

    def ranges(self, sequences: Spans | None) -> Ranges:
        """One bound for each row where that will do, which spares the kernels their tables."""
        (window, spans, _), padding, batch = self.pattern, self.padding, self.shape[0]
        if is_batch_invariant() and self.sliding_window is not None:
            return self._ranges_from_first_keys(self.sliding_window, sequences)
        start, end, order = (None, None, None) if padding is None else padding[1:]
        if spans is None and sequences is None:
            if padding is None and window[1] == 0 and not self.ends_at_last_key:
                return Ranges(window, None, (self.own_keys[-1] + 1).int().expand(batch))
            sees_to_the_end = window == NO_WINDOW or (window == (UNBOUNDED, 0) and self.shape[2] == 1)
            if sees_to_the_end or (end is None and self.ends_at_last_key):
                return Ranges(window, start, end)
        # The window hides nothing more, but tells the planner how long the work is.
        return self._per_query(self._spans(sequences), window if order is None and self.ends_at_last_key else NO_WINDOW)

    def _ranges_from_first_keys(self, window: Window, sequences: Spans | None) -> Ranges:
        """Under batch invariance a range must begin with its sequence, so the window cannot be a part of it."""
        batch, _, query_count, key_count = self.shape
        is_packed = sequences is not None and self.ends_at_last_key and query_count == key_count
        if self.pattern.spans is not None or sequences is not None:
            given, plain = (
                self._spans(sequences),
                window_spans(window, self.own_keys, key_count).within(sequences if is_packed else None),
            )
            differs = (given.start != plain.start) | (given.end != plain.end)
            refuse_any(differs, "a mask within a sliding window under batch_invariant", "pass position_ids to pack")
        if not is_packed:
            end = None if self.ends_at_last_key else (self.own_keys[-1] + 1).int().expand(batch)
            return Ranges(window, None if self.padding is None else self.padding.start, end)
        spans = window_spans((UNBOUNDED, 0), self.own_keys, key_count).within(sequences)
        return self._per_query(spans, window)

    def _per_query(self, spans: Spans, window: Window) -> Ranges:
        spans = spans if self.padding is None else self.padding.place(spans)
        start, end = (
            bound.int().expand(self.shape[0], -1).contiguous()
            for bound in (spans.start, spans.end.maximum(spans.start))
        )
        return Ranges(window, start, end)

    def visible(self, sequences: Spans | None) -> Tensor:
        """`[B, 1, Sq, Sk]`, as SDPA takes it."""
        seen = self._spans(sequences).contain(torch.arange(self.shape[3], device=self.device))
        if self.pattern.irregular is not None:
            seen = seen & self.pattern.irregular
        if self.padding is not None:
            seen = seen & self.padding.real_keys[:, None]
        return seen.unsqueeze(-3).expand(self.shape)

    def build(self) -> Tensor:
        return additive(self.visible(self.resolve(None)[0]), self.dtype)

    def _spans(self, sequences: Spans | None) -> Spans:
        in_window = window_spans(self.pattern.window, self.own_keys, self.shape[3])
        return in_window.within(self.pattern.spans).within(sequences)

    def _packed_sequences(self, position_ids: Tensor | None) -> Spans | None:
        """The mask function is not enough: it hears of packing only from some models, and only without a cache."""
        batch, _, query_count, _ = self.shape
        shapes = ((1, query_count), (batch, query_count))
        fitting = [each for each in (position_ids, self.position_ids) if each is not None and each.shape in shapes]
        if not fitting or not self.attends_to_itself or query_count < 2:
            return None
        real = None if self.padding is None else self.padding.real_keys[:, self.own_keys]
        restarts = find_restarts(fitting[0].to(self.device), real)
        if can_read(restarts) and not is_transforming() and not restarts.any():
            return None
        self.refuse_other_keys(restarts.any(), "packed position_ids")
        return Spans(*(bound + self.own_keys[0] * (bound > 0) for bound in runs(restarts)))

    def refuse_other_keys(self, is_packed: Tensor | bool, feature: str) -> None:
        """Nothing says which of the sequences they belong to."""
        if self.shape[2] != self.shape[3]:
            found = (self.own_keys[0] > 0) & is_packed
            refuse_any(found, f"{feature} with a cache that holds other keys", "pass use_cache=False")


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask | Tensor:
    """Never None, which a model with an attention of its own would take for no mask at all.

    Args:
        q_offset: The first query's position. A static cache keeps it on the device.
        kv_offset: The first key's position, which is positive once a sliding cache is full.
        attention_mask: `[B, tokens so far]`, false for padding.
        local_size: Of the window or the chunks.
        allow_is_causal_skip: False for the steps that `generate` may compile.
        use_vmap: Set for the mask functions that a model or a user supplies.
    """
    if isinstance(attention_mask, Mask):  # which `generate` has built ahead
        return _for_model(attention_mask)
    # Only the makers of bidirectional masks pass this option.
    causal = mask_function is not bidirectional_mask_function and "allow_is_bidirectional_skip" not in options
    is_plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    local_size = None if is_plain else local_size  # which some models pass all the same
    if causal:  # its size counts the token itself, and a bidirectional mask's is a distance
        window = (UNBOUNDED if local_size is None else local_size - 1, 0)
    else:
        window = NO_WINDOW if local_size is None else (local_size, local_size)
    own_keys = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    function = MaskFunction(mask_function, batch_size, kv_length, kv_offset, use_vmap, device)
    real_keys = None if attention_mask is None else _real_keys(attention_mask, batch_size, kv_offset, kv_length)

    if is_plain:
        pattern = Pattern(window)
    elif causal and local_size == 0:  # qwen2_moe builds this mask, and leaves it unused, if its window is off
        pattern = Pattern(NO_WINDOW, Spans(own_keys, own_keys))
    elif q_length == 1:
        seen = function.matrix(own_keys[0], 1)[:, 0]  # to one query, any mask is padding
        pattern, real_keys = Pattern(NO_WINDOW), seen if real_keys is None else seen & real_keys
    else:
        pattern = find_pattern(function, window, own_keys)

    mask = Mask((batch_size, q_length, kv_length), dtype, own_keys, pattern)
    mask.ends_at_last_key = not isinstance(q_offset, Tensor) and q_offset - kv_offset + q_length == kv_length
    mask.attends_to_itself = causal or q_length == kv_length
    if real_keys is not None:
        if pattern.window[1] == 0:
            real_keys = real_keys & (torch.arange(kv_length, device=device) <= own_keys[-1])
        padding = find_padding(real_keys, keeps_bounds=causal and not allow_is_causal_skip)
        mask.padding = None if padding.start is None and padding.end is None else padding
    if causal and local_size and is_batch_invariant():
        _anchor_window(mask, window, attention_mask, kv_offset)
    return _for_model(mask, causal)


def _anchor_window(mask: Mask, window: Window, attention_mask: Tensor | None, kv_offset: int) -> None:
    """Counts the keys that have left the cache or, for a single query, the window."""
    padding, batch = mask.padding, mask.shape[0]
    if padding is not None and padding.key_order is not None:
        raise refusal("padding holes in a sliding window under batch_invariant", "pad at the ends only")
    if mask.shape[2] > 1:
        mask.sliding_window = window
        if kv_offset == 0:
            return
    first = torch.full([batch], kv_offset, device=mask.device)
    if padding is not None and padding.start is not None:
        first = first + padding.start
    if attention_mask is not None:
        earlier = torch.arange(attention_mask.shape[1], device=mask.device) < first[:, None]
        first = (earlier & attention_mask.bool()).sum(-1)
    mask.dropped_keys = first.int()


def _for_model(mask: Mask, causal: bool = True) -> Mask | Tensor:
    if not (call := current_call()):
        return mask
    if call.attends_across and not causal:
        mask.attends_to_itself = False
    elif mask.attends_to_itself and (causal or not call.has_own_attention):  # such encoders mix tokens in other ways
        mask.position_ids = call.take_positions()
    return mask.tensor if call.has_own_attention else mask


def _real_keys(attention_mask: Tensor, batch: int, first: int, count: int) -> Tensor:
    if attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must be 2-D or 4-D, got shape {list(attention_mask.shape)}")
    known = attention_mask[:, first : first + count].bool()
    return torch.nn.functional.pad(known, (0, count - known.shape[1])).expand(batch, count)
