"""Finds the sequences that are packed into a batch's rows."""

import torch
from torch import Tensor

from ._mask import Mask, Sequences
from ._positions import find_restarts
from ._refusals import can_read, refusal, refuse_any


def given_sequences(
    mask: Mask,
    tokens: tuple[int, int],
    cu_seq_lens: tuple[Tensor | None, Tensor | None],
    max_lengths: tuple[int | Tensor | None, int | Tensor | None],
) -> Sequences:
    """From the caller's bounds. Each pair is for the queries and the keys; `tokens` counts all the rows."""
    cu_q, cu_k = cu_seq_lens
    if cu_k is None and tokens[0] == tokens[1]:
        cu_k = cu_q
    if cu_q is None or cu_k is None:
        missing = "cu_seq_lens_q" if cu_q is None else "cu_seq_lens_k"
        raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must both be given, got None for {missing}")
    if mask.causal and mask.query_count != mask.key_count:
        raise refusal("cu_seq_lens_q with a cache that holds other keys", "pass use_cache=False")

    padding = mask.padding
    padded = "cu_seq_lens_q together with padding in attention_mask", "pass one of the two"
    if padding.key_order is not None:
        raise refusal(*padded)
    if padding.key_start is not None:
        refuse_any(padding.key_start > 0, *padded)
    if padding.key_end is not None and not mask.causal:
        refuse_any(padding.key_end < mask.key_count, *padded)

    # Any upper bound will do, so there is no need to wait for a length that is a tensor.
    max_q, max_k = (
        total if length is None or isinstance(length, Tensor) else length
        for length, total in zip(max_lengths, tokens, strict=True)
    )
    return Sequences(cu_q.int(), cu_k.int(), max_q, max_k)


def implied_sequences(mask: Mask, batch: int, position_ids: Tensor | None) -> Sequences | None:
    """From the mask function and the positions. None if each row is one sequence."""
    if mask.searched is not None and mask.searched[0] is position_ids:
        return mask.searched[1]
    restarts = _restarts(mask, batch, position_ids)
    if restarts is None:
        return None
    if not can_read(restarts):
        refuse_any(restarts, "packed position_ids in a compiled or captured model", "pass cu_seq_lens_q as well")
        return None
    sequences = _split(mask, restarts) if restarts.any() else None
    mask.searched = position_ids, sequences
    return sequences


def _restarts(mask: Mask, batch: int, position_ids: Tensor | None) -> Tensor | None:
    """`[B, Sq]`: the tokens, other than a row's first, that begin a sequence.

    The mask function is not enough: it hears of packing only from some models, and only without a cache object.
    """
    shapes = ((1, mask.query_count), (batch, mask.query_count))
    fitting = [each for each in (position_ids, mask.position_ids) if each is not None and each.shape in shapes]
    attends_to_itself = mask.causal or (mask.may_be_packed and mask.query_count == mask.key_count)
    if not fitting or not attends_to_itself or mask.query_count < 2:
        return mask.restarts
    restarts = find_restarts(fitting[0], mask.padding.real_queries).expand(batch, -1)
    return restarts if mask.restarts is None else restarts | mask.restarts.to(restarts.device)


def _split(mask: Mask, restarts: Tensor) -> Sequences:
    """The bounds are in the first `query_count` keys of each row. The rest is a static cache's empty room."""
    padding = mask.padding
    if padding.key_order is not None:
        raise refusal("packed position_ids together with padding holes", "pad at the ends only")
    if mask.query_count != mask.key_count and (padding.key_end is None or padding.key_end[0] != mask.query_count):
        raise refusal("packed position_ids with a cache that holds other keys", "pass use_cache=False")
    columns = torch.arange(mask.query_count, device=restarts.device)
    starts = restarts | (columns == 0)
    for bound in (padding.key_start, padding.key_end):  # the padding at either end becomes a sequence of its own
        if bound is not None:
            starts |= columns == bound.to(restarts.device)[:, None]
    bounds = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    longest = int(bounds.diff().max())
    return Sequences(bounds, bounds, longest, longest)
