"""The mask function. transformers calls it once in a forward pass for each kind of layer."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from ._padding import Padding, plan_padding
from ._pattern import OVERLAYS, UNBOUNDED, MaskFunction, is_plain, probe, window_of_mask
from ._positions import current_call
from ._refusals import refusal

_READS_THE_MASK = "models that compute with the attention mask themselves"


class Sequences(NamedTuple):
    """The bounds of `attention_varlen`, in the batch's rows laid end to end."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Mask:
    """What the layers get in place of a `[B, 1, Sq, Sk]` tensor."""

    # `generate` builds a static cache's mask ahead, and transformers leaves a 4-D mask as it is.
    ndim = 4

    def __init__(self, window: tuple[int, int], query_count: int, key_count: int) -> None:
        self.window = window
        self.query_count = query_count
        self.key_count = key_count
        self.padding = Padding()
        self.restarts: Tensor | None = None  # `[B, S]`: where the mask function begins a new packed sequence
        self.position_ids: Tensor | None = None  # the model's, for layers that are not handed them
        self.may_be_packed = True  # which cross-attention is not
        # The first layer's search for packed sequences, with its position_ids, so that the others need not wait.
        self.searched: tuple[Tensor | None, Sequences | None] | None = None

    @property
    def causal(self) -> bool:
        return self.window[1] == 0

    def check_lengths(self, query_count: int, key_count: int) -> None:
        aligned = self.window != (UNBOUNDED, UNBOUNDED)
        padded = self.padding.key_start is not None or self.padding.key_end is not None
        if aligned and query_count != self.query_count:
            raise ValueError(f"query must have the {self.query_count} tokens of attention_mask, got {query_count}")
        if (aligned or padded) and key_count != self.key_count:
            raise ValueError(f"key must have the {self.key_count} tokens of attention_mask, got {key_count}")

    # A model that takes this for a tensor adds a bias to it, or has an attention of its own.

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise refusal(_READS_THE_MASK)

    def __getitem__(self, _: Any) -> NoReturn:
        raise refusal(_READS_THE_MASK)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name}: {refusal(_READS_THE_MASK)}")


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask:
    """Never None, which a model with an attention of its own would take for no mask at all.

    Args:
        q_offset: The first query's position. A static cache keeps it on the device.
        kv_offset: The first key's position, which is positive once a sliding cache is full.
        attention_mask: `[B, tokens so far]`, false for padding.
        local_size: Of the window or the chunks.
        allow_is_causal_skip: False for the steps that `generate` may compile.
        use_vmap: Set for the mask functions that a model or a user supplies.
    """
    if isinstance(attention_mask, Mask):
        return _with_positions(attention_mask)
    if use_vmap:
        raise refusal(OVERLAYS)
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise refusal(f"chunked attention, got attention_chunk_size={local_size}")
    # Only the makers of bidirectional masks pass this option. The probe checks the guess.
    causal = mask_function is not bidirectional_mask_function and "allow_is_bidirectional_skip" not in options
    if causal and local_size == 0:
        # qwen2_moe builds this mask, and leaves it unused, if its window is off. It fits no layer's keys.
        return Mask((0, 0), q_length, key_count=0)
    if not causal and local_size is not None and q_length != kv_length:
        raise refusal(f"a bidirectional window over other keys than the queries, got {kv_length} for {q_length}")

    mask = Mask(window_of_mask(causal, local_size), q_length, kv_length)
    if not is_plain(mask_function):
        queries = torch.arange(q_length, device=device) + q_offset
        mask.restarts = probe(mask_function, mask.window, batch_size, queries, kv_offset, kv_length)
    filled = _filled_slots(q_offset - kv_offset + q_length, kv_length, batch_size, device) if causal else None
    if attention_mask is None:
        mask.padding = Padding(key_end=filled)
    else:
        mask.padding = plan_padding(
            _real_keys(attention_mask, batch_size, kv_offset, kv_length), mask.window, q_length, filled
        )
        if causal and not allow_is_causal_skip:
            mask.padding = _with_both_bounds(mask.padding, batch_size, kv_length, device)
    return _with_positions(mask)


def _with_positions(mask: Mask) -> Mask:
    if call := current_call():
        mask.may_be_packed = mask.causal or not call.attends_across
        mask.position_ids = call.take_positions() if mask.may_be_packed else None
    return mask


def _filled_slots(count: int | Tensor, capacity: int, batch: int, device: torch.device | str) -> Tensor | None:
    if isinstance(count, Tensor):
        return count.int().expand(batch).contiguous()
    return None if count == capacity else torch.full((batch,), count, dtype=torch.int32, device=device)


def _with_both_bounds(padding: Padding, batch: int, key_count: int, device: torch.device | str) -> Padding:
    """A compiled step would be compiled anew each time that a bound came or went."""
    start, end = (
        torch.full((batch,), default, dtype=torch.int32, device=device) if bound is None else bound
        for bound, default in ((padding.key_start, 0), (padding.key_end, key_count))
    )
    return Padding(start, end, padding.query_order, padding.key_order, padding.real_queries)


def _real_keys(attention_mask: Tensor, batch: int, first: int, count: int) -> Tensor:
    if attention_mask.ndim != 2:
        raise refusal(f"a {attention_mask.ndim}-D attention_mask", "pass a 2-D padding mask")
    known = attention_mask[:, first : first + count].bool()
    return torch.nn.functional.pad(known, (0, count - known.shape[1])).expand(batch, count)
