"""Finds the window and the packed sequences that a transformers mask function describes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from ._refusals import refuse_any

# Of batch, head, query and key indices. They are tensors, though transformers annotates them as integers.
MaskFunction = Callable[[Any, Any, Any, Any], Any]

UNBOUNDED = -1
OVERLAYS = "mask overlays (or_mask_function, and_mask_function, block_sequence_ids)"


def window_of_mask(causal: bool, local_size: int | None) -> tuple[int, int]:
    """A causal mask's size counts the token itself. A bidirectional mask's is a distance."""
    if causal:
        return UNBOUNDED if local_size is None else local_size - 1, 0
    return (UNBOUNDED, UNBOUNDED) if local_size is None else (local_size, local_size)


def is_plain(mask_function: MaskFunction) -> bool:
    return mask_function is causal_mask_function or mask_function is bidirectional_mask_function


def probe(
    mask_function: MaskFunction, window: tuple[int, int], batch: int, queries: Tensor, first_key: int, key_count: int
) -> Tensor | None:
    """Refuses a function that is anything but `window` within each of some packed sequences.

    The function is a nest of closures, which torch.compile cannot open, and its whole matrix is quadratic. So each
    query is asked about a few keys: its neighbours, the outermost ones, and those at the edges of the window.

    Args:
        queries: Their positions, `[Sq]`, counted as `first_key` is.

    Returns:
        `[B, Sq]`: true where a token does not see the one before it. None with a cache, which rules out packing.
    """
    left, right = window
    steps = (-1, 1, -key_count, key_count, -left - 1, -left, right, right + 1)
    keys = torch.stack([queries + step for step in steps], -1).clamp(first_key, first_key + key_count - 1)
    rows = torch.arange(batch, device=queries.device)
    seen = mask_function(rows[:, None, None], rows.new_zeros(()), queries[:, None], keys).expand(batch, *keys.shape)

    distances = keys - queries[:, None]
    expected = torch.ones_like(seen)
    if left != UNBOUNDED:
        expected = expected & (distances >= -left)
    if right != UNBOUNDED:
        expected = expected & (distances <= right)
    restarts = None
    if queries.shape[0] == key_count:
        restarts = ~seen[..., 0]
        sequences = restarts.cumsum(-1)
        expected = expected & (sequences[:, keys - first_key] == sequences[..., None])
    refuse_any(seen != expected, OVERLAYS)
    return restarts
