"""The attention function. transformers calls it in each layer."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import attention_varlen_with_lse, attention_with_lse
from ._mask import Mask, Sequences
from ._packing import given_sequences, implied_sequences
from ._padding import reorder, restore_order
from ._pattern import UNBOUNDED
from ._refusals import refusal

_FEATURE_MULTIPLE = 8

# Unknown keywords must pass, since a model hands each layer all those that it was called with.
_REFUSED_KEYWORDS = {
    "position_bias": "position biases",
    "alibi": "position biases",
    "head_mask": "head masks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "block_table": "paged caches",
    "sinks": "sinks other than s_aux",
}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, H, D]` and no weights. `s_aux` holds each head's sink."""
    _refuse_options(module, dropout, options)
    batch, _, query_count, dim = query.shape
    key_count, value_dim = value.shape[2:]
    mask = _layer_mask(module, attention_mask, query_count, key_count, options)

    cu_seq_lens = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    sequences: Sequences | None
    if cu_seq_lens[0] is None and cu_seq_lens[1] is None:
        # With no mask to keep its result in, the search would wait for the device in every layer.
        position_ids = None if attention_mask is None else options.get("position_ids")
        sequences = implied_sequences(mask, batch, position_ids)
        if sequences is not None:
            key, value = key[:, :, :query_count], value[:, :, :query_count]
    else:
        max_lengths = options.get("max_length_q"), options.get("max_length_k")
        sequences = given_sequences(mask, (batch * query_count, batch * key_count), cu_seq_lens, max_lengths)

    width = -(-max(dim, value_dim) // _FEATURE_MULTIPLE) * _FEATURE_MULTIPLE
    q, k, v = (_widen(heads.transpose(1, 2), width) for heads in (query, key, value))
    scoring = {
        "softmax_scale": dim**-0.5 if scaling is None else scaling,
        "window_size": mask.window,
        "softcap": softcap or 0.0,
    }
    out = _padded(q, k, v, mask, s_aux, scoring) if sequences is None else _packed(q, k, v, sequences, s_aux, scoring)
    return out if value_dim == width else out[..., :value_dim].contiguous(), None


def _refuse_options(module: torch.nn.Module, dropout: float, options: dict[str, Any]) -> None:
    if dropout and module.training:
        raise refusal(f"dropout, got {dropout}", "set the attention dropout of the config to 0")
    if options.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise refusal("output_attentions")
    for keyword, feature in _REFUSED_KEYWORDS.items():
        if options.get(keyword) is not None:
            raise refusal(f"{feature}, got {keyword}")


def _layer_mask(module: torch.nn.Module, given: Any, query_count: int, key_count: int, options: dict[str, Any]) -> Mask:
    """As in eager attention, a mask has the last word on causality and the window. The keywords stand in for it."""
    if isinstance(given, Mask):
        given.check_lengths(query_count, key_count)
        return given
    if given is not None:
        kind = f"{given.ndim}-D tensor" if isinstance(given, Tensor) else type(given).__name__
        raise refusal(f"a {kind} as the attention_mask of a layer", "give the model a 2-D padding mask")
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    size = options.get("sliding_window")
    reach = UNBOUNDED if size is None else size - 1
    return Mask((reach, 0 if causal else reach), query_count, key_count)


def _widen(heads: Tensor, width: int) -> Tensor:
    """Zeros change no score."""
    return heads if heads.shape[-1] == width else torch.nn.functional.pad(heads, (0, width - heads.shape[-1]))


def _padded(q: Tensor, k: Tensor, v: Tensor, mask: Mask, sinks: Tensor | None, scoring: dict[str, Any]) -> Tensor:
    padding = mask.padding
    q, k, v = reorder(q, padding.query_order), reorder(k, padding.key_order), reorder(v, padding.key_order)
    # The layers of a model may be on several devices.
    start, end = (None if bound is None else bound.to(q.device) for bound in (padding.key_start, padding.key_end))
    out, lse = attention_with_lse(q, k, v, key_start=start, key_end=end, **scoring)
    return restore_order(_with_sinks(out, lse, sinks), padding.query_order)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, sinks: Tensor | None, scoring: dict[str, Any]
) -> Tensor:
    bounds = (sequences.cu_seqlens_q, sequences.cu_seqlens_k)
    cu_q, cu_k = (bound if bound.is_cpu else bound.to(q.device) for bound in bounds)
    shape = q.shape
    q, k, v = (heads.flatten(0, 1) for heads in (q, k, v))
    out, lse = attention_varlen_with_lse(q, k, v, cu_q, cu_k, sequences.max_seqlen_q, sequences.max_seqlen_k, **scoring)
    return _with_sinks(out, lse, sinks).view(shape)


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score with a value of 0, so the keys keep the share `exp(lse) / (exp(lse) + exp(sink))`."""
    if sinks is None:
        return out
    kept = torch.sigmoid(lse.transpose(-1, -2) - sinks.flatten())
    return (out * kept[..., None]).to(out.dtype)
