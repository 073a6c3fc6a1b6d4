"""The attention function. transformers calls it in each layer."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import attention_varlen_with_lse, attention_with_lse
from ...ops.invariance import is_batch_invariant
from .._heads import widened
from ._batching import read_paged_cache
from ._exact import exactly
from ._fallback import fall_back, missing_feature, needs_eager
from ._mask import Mask, Ranges
from ._pattern import Pattern
from ._positions import current_call
from ._spans import NO_WINDOW, UNBOUNDED, Spans, Window, sequence_spans


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, H, D]`. The option `s_aux` holds each head's sink."""
    options["dropout"] = dropout if module.training else 0.0
    options["scaling"] = query.shape[-1] ** -0.5 if scaling is None else scaling
    if options.get("cache") is not None and "read_index" in options:
        (key, value), attention_mask = read_paged_cache(module, key, value, options), None
    heads = query.expand(len(key), -1, -1, -1) if len(query) == 1 else query, key, value  # for learned queries
    feature = missing_feature(module, query, value, attention_mask, options)
    if feature and isinstance(attention_mask, Tensor):
        if call := current_call():
            call.refuse_mixing(attention_mask)
        return fall_back(feature, module, heads, attention_mask, options)

    shape = len(heads[0]), query.shape[2], key.shape[2]
    mask = _layer_mask(attention_mask, shape, query, _keyword_window(module, shape, options))
    window, spans, _ = mask.pattern
    if (bounds := _cu_seq_lens(options, shape)) is None:
        sequences, ranges = mask.resolve(options.get("position_ids"))
    else:
        # Without a mask the keys may be any in number, and the window aligns with each sequence's last.
        is_alone = attention_mask is None or (mask.padding is None and spans is None and shape[1] == shape[2])
        if feature is None and is_alone:
            return _packed(heads, bounds, window, options), None
        cu_q, cu_k = (bound.to(mask.device) for bound in bounds)
        if is_alone:
            mask = Mask(shape, query.dtype, mask.own_keys, Pattern(NO_WINDOW))
        elif window[1] == 0:
            mask.refuse_other_keys(True, "cu_seq_lens_q")
            shape = shape[0], shape[1], shape[1]  # the rest is a static cache's empty room
        sequences = sequence_spans(cu_q, cu_k, window if is_alone else NO_WINDOW, *shape)
        ranges = mask.ranges(sequences)

    if feature is None:
        return _padded(heads, mask, ranges, options), None
    visible = _visible(mask, sequences, ranges, module, options)
    options["is_causal"] = visible is None and ranges.window_size[1] == 0
    return fall_back(feature, module, heads, None if visible is None else visible.to(query.device), options)


def _keyword_window(module: torch.nn.Module, shape: tuple[int, int, int], options: dict[str, Any]) -> Window:
    """A bidirectional window has no centre among other keys than the queries, and eager attention ignores it."""
    causal, size = options.get("is_causal"), options.get("sliding_window")
    reach = UNBOUNDED if size is None else size - 1
    if getattr(module, "is_causal", False) if causal is None else causal:
        return reach, 0
    return (reach, reach) if shape[1] == shape[2] else NO_WINDOW


def _layer_mask(given: Mask | None, shape: tuple[int, int, int], query: Tensor, window: Window) -> Mask:
    """As in eager attention, a mask has the last word on causality and the window. The keywords stand in for it."""
    _, query_count, key_count = shape
    if given is None or (given.hides_nothing and given.shape[2:] != shape[1:]):
        own_keys = torch.arange(key_count - query_count, key_count, device=query.device)
        return Mask(shape, query.dtype, own_keys, Pattern(window if given is None else NO_WINDOW))
    if query_count != given.shape[2] and (given.pattern.window != NO_WINDOW or given.pattern.spans is not None):
        raise ValueError(f"query must have the {given.shape[2]} tokens of attention_mask, got {query_count}")
    if key_count != given.shape[3]:
        raise ValueError(f"key must have the {given.shape[3]} tokens of attention_mask, got {key_count}")
    return given


def _cu_seq_lens(options: dict[str, Any], shape: tuple[int, int, int]) -> tuple[Tensor, Tensor] | None:
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if cu_q is None and cu_k is None:
        return None
    cu_k = cu_q if cu_k is None and shape[1] == shape[2] else cu_k
    if cu_q is None or cu_k is None:
        missing = "cu_seq_lens_q" if cu_q is None else "cu_seq_lens_k"
        raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must both be given, got None for {missing}")
    return cu_q.int(), cu_k.int()


def _visible(
    mask: Mask, sequences: Spans | None, ranges: Ranges, module: torch.nn.Module, options: dict[str, Any]
) -> Tensor | None:
    """None where SDPA's own `is_causal` will do, which needs no quadratic memory."""
    if mask.hides_nothing and sequences is None:
        return None
    is_causal = ranges.window_size == (UNBOUNDED, 0) and mask.shape[2] == mask.shape[3] and mask.padding is None
    is_sparse = options.get("indices") is not None or options.get("block_indices") is not None
    if is_causal and ranges.key_end is None and not is_sparse and not needs_eager(module, options):
        return None
    return mask.visible(sequences)


def _scoring(options: dict[str, Any]) -> dict[str, Any]:
    return {
        "softmax_scale": options["scaling"],
        "softcap": options.get("softcap") or 0.0,
        "dropout_p": options["dropout"],
    }


def _padded(heads: tuple[Tensor, ...], mask: Mask, ranges: Ranges, options: dict[str, Any]) -> Tensor:
    q, k, v = (widened(each.transpose(1, 2)) for each in heads)
    # The layers of a model may be on several devices.
    if mask.padding is not None and mask.padding.key_order is not None:
        order = mask.padding.key_order.to(q.device)[:, :, None, None]
        k, v = k.gather(1, order.expand_as(k)), v.gather(1, order.expand_as(v))  # one addition to each gradient
    start, end = (
        None if bound is None else bound.to(q.device).expand(len(q), *bound.shape[1:]) for bound in ranges[1:]
    )
    offset = None if mask.dropped_keys is None else mask.dropped_keys.to(q.device)
    out, lse = attention_with_lse(
        q, k, v, window_size=ranges.window_size, key_start=start, key_end=end, key_offset=offset, **_scoring(options)
    )
    return _finished(out, lse, heads[2].shape[-1], options)


def _packed(
    heads: tuple[Tensor, ...], bounds: tuple[Tensor, Tensor], window: Window, options: dict[str, Any]
) -> Tensor:
    q, k, v = (widened(each.transpose(1, 2)).flatten(0, 1) for each in heads)
    cu_q, cu_k = (bound if bound.is_cpu else bound.to(q.device) for bound in bounds)
    # Any upper bound will do, so there is no need to wait for a length that is a tensor.
    max_q, max_k = (
        len(tokens) if length is None or isinstance(length, Tensor) else length
        for length, tokens in ((options.get("max_length_q"), q), (options.get("max_length_k"), k))
    )
    offset = None
    if is_batch_invariant() and window[0] != UNBOUNDED and "read_index" in options:
        last_positions = options["position_ids"].flatten()[cu_q[1:] - 1]
        offset = (last_positions + 1 - cu_k.diff()).int()
    out, lse = attention_varlen_with_lse(
        q, k, v, cu_q, cu_k, max_q, max_k, window_size=window, key_offset=offset, **_scoring(options)
    )
    return _finished(out, lse, heads[2].shape[-1], options).unflatten(0, (len(heads[0]), -1))


def _finished(out: Tensor, lse: Tensor, value_dim: int, options: dict[str, Any]) -> Tensor:
    """A sink is one more score with a value of 0, so the keys keep the share `exp(lse) / (exp(lse) + exp(sink))`."""
    if (sinks := options.get("s_aux")) is not None:
        lead = lse.transpose(-1, -2) - sinks.flatten()
        out = (out * (exactly("sigmoid", lead) if is_batch_invariant() else lead.sigmoid())[..., None]).to(out.dtype)
    return out[..., :value_dim].contiguous()
