"""The functions that have a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.attention import attention_paged_with_lse, attention_varlen_with_lse, attention_with_lse
from .._heads import widened

Result = Tensor | tuple[Tensor, ...]


def refuse_alibi(name: str, alibi_slopes: Tensor | None) -> None:
    if alibi_slopes is not None:
        raise NotImplementedError(f"{name}: alibi_slopes must be None, since tilewright has no ALiBi, got a tensor")


def attend(
    operator: Callable[..., tuple[Tensor, Tensor]],
    qkv: Sequence[Tensor],
    sequences: Sequence[Any],
    softmax_scale: float | None,
    softcap: float,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """For heads of any size."""
    scale = qkv[0].shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    out, lse = operator(*map(widened, qkv), *sequences, softmax_scale=scale, softcap=max(softcap, 0.0), **options)
    return out[..., : qkv[2].shape[-1]], lse


def flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention 2 has +inf for a query that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _refuse_options(name: str, alibi_slopes: Tensor | None, dropout_p: float, return_attn_probs: bool) -> None:
    refuse_alibi(name, alibi_slopes)
    if return_attn_probs and dropout_p > 0:
        raise NotImplementedError(f"{name}: return_attn_probs must be False with a dropout_p of {dropout_p}, got True")


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Result:
    """Without dropout, FlashAttention's probabilities are empty too."""
    return (out, flash_lse(lse), out.new_empty(0)) if return_attn_probs else out


def _unbound(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.dim() < 4 or packed.shape[-3] != count:
        raise ValueError(f"{name} must have shape [..., {count}, H, D], got {list(packed.shape)}")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """:func:`tilewright.attention`."""
    _refuse_options("flash_attn_func", alibi_slopes, dropout_p, return_attn_probs)
    options = {"causal": causal, "window_size": window_size, "dropout_p": dropout_p}
    return _results(*attend(attention_with_lse, (q, k, v), (), softmax_scale, softcap, **options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """``kv`` is ``[B, Sk, 2, Hkv, D]``."""
    k, v = _unbound("kv", kv, 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """``qkv`` is ``[B, S, 3, H, D]``."""
    q, k, v = _unbound("qkv", qkv, 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """:func:`tilewright.attention_varlen`, or with a ``block_table``, :func:`tilewright.attention_paged`."""
    _refuse_options("flash_attn_varlen_func", alibi_slopes, dropout_p, return_attn_probs)
    operator: Callable[..., tuple[Tensor, Tensor]] = attention_varlen_with_lse
    sequences: Sequence[Any] = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
    if block_table is not None:
        operator = attention_paged_with_lse
        sequences = (block_table, cu_seqlens_q, cu_seqlens_k.diff(), int(max_seqlen_q))
    options = {"causal": causal, "window_size": window_size, "dropout_p": dropout_p}
    return _results(*attend(operator, (q, k, v), sequences, softmax_scale, softcap, **options), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """``kv`` is ``[total_k, 2, Hkv, D]``."""
    k, v = _unbound("kv", kv, 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """``qkv`` is ``[total, 3, H, D]``."""
    q, k, v = _unbound("qkv", qkv, 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)
