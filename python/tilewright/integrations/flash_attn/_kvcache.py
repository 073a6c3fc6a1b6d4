"""Decoding: the rotary embedding, the writes to the cache, and attention over it."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import attention_paged_with_lse, attention_with_lse
from ...ops.torch_private import assert_async
from ._functions import Result, attend, flash_lse, refuse_alibi

_NAME = "flash_attn_with_kvcache"


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Writes ``k`` and ``v`` to the caches from ``cache_seqlens`` on, and attends to the caches up to their last.

    The planner chooses the splits, whatever ``num_splits`` says. There is no gradient.
    """
    refuse_alibi(_NAME, alibi_slopes)
    _require("k", k, v=v, cache_seqlens=cache_seqlens)
    _require("v", v, k=k)
    _require("rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    _require("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError(f"{_NAME}: cache_batch_idx and cache_leftpad must be None with a block_table, got a tensor")
    if q.dim() != 4 or k_cache.dim() != 4:
        raise ValueError(f"{_NAME}: q and k_cache must be 4-D, got shapes {list(q.shape)} and {list(k_cache.shape)}")
    batch, query_count = q.shape[:2]
    # A cache without pages has one for each sequence.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if not isinstance(cache_seqlens, Tensor):
        capacity = k_cache.shape[1] * (1 if table is None else table.shape[-1])
        cache_seqlens = q.new_full([batch], capacity if cache_seqlens is None else cache_seqlens, dtype=torch.int32)

    if k is not None and v is not None:
        steps = torch.arange(max(query_count, k.shape[1]), device=q.device)
        positions = cache_seqlens[:, None] + steps[: k.shape[1]]
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, FlashAttention takes every query to be at the first new position.
            is_masked = causal or max(window_size) >= 0
            q = _rotated(
                q, rotary_cos, rotary_sin, cache_seqlens[:, None] + steps[:query_count] * is_masked, rotary_interleaved
            )
            k = _rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        _append({"k": (k, k_cache), "v": (v, v_cache)}, table, positions)
        cache_seqlens = cache_seqlens + k.shape[1]

    options: dict[str, Any] = {"softmax_scale": softmax_scale, "softcap": softcap}
    options |= {"causal": causal, "window_size": window_size}
    if table is None or cache_leftpad is not None:
        rows = slice(batch) if cache_batch_idx is None else cache_batch_idx
        options |= {"key_start": cache_leftpad, "key_end": cache_seqlens}
        out, lse = attend(attention_with_lse, (q, k_cache[rows], v_cache[rows]), (), **options)
    else:
        cu_seqlens_q = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * query_count
        sequences = (table, cu_seqlens_q, cache_seqlens, query_count)
        out, lse = attend(attention_paged_with_lse, (q.flatten(0, 1), k_cache, v_cache), sequences, **options)
        out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, flash_lse(lse).contiguous()) if return_softmax_lse else out


def _require(name: str, value: Any, **needed: Any) -> None:
    for other, its_value in needed.items():
        if value is not None and its_value is None:
            raise ValueError(f"{_NAME}: {other} must be given with {name}, got None")


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    width = 2 * cos.shape[-1]
    if width > heads.shape[-1] or sin.shape != cos.shape:
        expected = f"the same shape, [positions, at most {heads.shape[-1] // 2}]"
        raise ValueError(
            f"{_NAME}: rotary_cos and rotary_sin must have {expected}, got {list(cos.shape)} and {list(sin.shape)}"
        )
    cos, sin, pair_dim = cos[positions, None].float(), sin[positions, None].float(), -1 if interleaved else -2
    first, second = heads[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_dim).flatten(-2)
    return torch.cat([turned.to(heads.dtype), heads[..., width:]], -1)


def _append(pairs: dict[str, tuple[Tensor, Tensor]], table: Tensor | None, positions: Tensor) -> None:
    """Checks everything first: a page of -1 would be taken for the last one, which is another sequence's."""
    for name, (new, cache) in pairs.items():
        if new.shape != (expected := (*positions.shape, *cache.shape[2:])) or new.dtype != cache.dtype:
            wanted = f"shape {list(expected)} and dtype {cache.dtype}"
            raise ValueError(f"{_NAME}: {name} must have {wanted}, got {list(new.shape)} and {new.dtype}")
    page_count, page_size = pairs["k"][1].shape[:2]
    table = torch.arange(len(positions), device=positions.device)[:, None] if table is None else table
    entries = positions // page_size
    pages = table.gather(1, entries.clamp(0, table.shape[1] - 1))
    fits = (positions >= 0) & (entries < table.shape[1]) & (pages >= 0) & (pages < page_count)
    assert_async(fits.all(), f"{_NAME}: cache_seqlens must leave room for k in pages of the cache")
    for new, cache in pairs.values():
        cache[pages, positions % page_size] = new
