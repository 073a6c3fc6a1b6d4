"""The attention function. transformers calls it in each layer."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import attention_varlen_with_lse, attention_with_lse
from .._heads import widened
from ._batching import read_paged_cache
from ._fallback import fall_back, missing_feature, needs_eager
from ._mask import Mask, Ranges
from ._pattern import Pattern
from ._spans import NO_WINDOW, UNBOUNDED, Spans, Window, sequence_spans


def attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, H, D]`. The option `s_aux` holds each head's sink."""
    key, value = read_paged_cache(module, key, value, options)
    query = query.expand(len(key), -1, -1, -1) if len(query) == 1 else query  # learned queries
    feature = missing_feature(module, query, value, attention_mask, options)
    if isinstance(attention_mask, Tensor):
        return fall_back(feature or "", module, (query, key, value), attention_mask, options)

    shape = len(query), query.shape[2], key.shape[2]
    mask = _layer_mask(attention_mask, shape, query, _keyword_window(module, options))
    window, spans, _ = mask.pattern
    if (bounds := _cu_seq_lens(options, shape)) is None:
        sequences, ranges = mask.resolve(options.get("position_ids"))
    else:
        if attention_mask is None:  # the window then aligns with each sequence's end
            mask.pattern = Pattern(NO_WINDOW)
        elif window[1] == 0:
            mask.refuse_other_keys(True, "cu_seq_lens_q")
        is_exact = attention_mask is None or mask.ends_at_last_key or window == NO_WINDOW
        if feature is None and mask.padding is None and spans is None and is_exact:
            return _packed(query, key, value, bounds, window, module, options), None
        cu_q, cu_k = (bound.to(mask.device) for bound in bounds)
        if attention_mask is None:
            sequences = sequence_spans(cu_q, cu_k, window, *shape)
        else:
            sequences = sequence_spans(cu_q, cu_k, NO_WINDOW, *shape[:2], shape[1 if window[1] == 0 else 2])
        ranges = mask.ranges(sequences)

    if feature is None:
        return _padded(query, key, value, mask, ranges, module, options), None
    visible = _visible(mask, sequences, ranges, module, options)
    options["is_causal"] = visible is None and ranges.window_size[1] == 0
    return fall_back(
        feature, module, (query, key, value), None if visible is None else visible.to(query.device), options
    )


def _keyword_window(module: torch.nn.Module, options: dict[str, Any]) -> Window:
    causal, size = options.get("is_causal"), options.get("sliding_window")
    reach = UNBOUNDED if size is None else size - 1
    return reach, 0 if (getattr(module, "is_causal", False) if causal is None else causal) else reach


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


def _scoring(query: Tensor, module: torch.nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    scale = options.get("scaling")
    return {
        "softmax_scale": query.shape[-1] ** -0.5 if scale is None else scale,
        "softcap": options.get("softcap") or 0.0,
        "dropout_p": options.get("dropout", 0.0) if module.training else 0.0,
    }


def _padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    ranges: Ranges,
    module: torch.nn.Module,
    options: dict[str, Any],
) -> Tensor:
    q, k, v = (widened(heads.transpose(1, 2)) for heads in (query, key, value))
    # The layers of a model may be on several devices.
    if mask.padding is not None and mask.padding.key_order is not None:
        order = mask.padding.key_order.to(q.device)[:, :, None, None]
        k, v = k.gather(1, order.expand_as(k)), v.gather(1, order.expand_as(v))  # one addition to each gradient
    start, end = (
        None if bound is None else bound.to(q.device).expand(len(q), *bound.shape[1:]) for bound in ranges[1:]
    )
    scoring = _scoring(query, module, options)
    out, lse = attention_with_lse(q, k, v, window_size=ranges.window_size, key_start=start, key_end=end, **scoring)
    return _finished(out, lse, value.shape[-1], options)


def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    window: Window,
    module: torch.nn.Module,
    options: dict[str, Any],
) -> Tensor:
    q, k, v = (widened(heads.transpose(1, 2)).flatten(0, 1) for heads in (query, key, value))
    cu_q, cu_k = (bound if bound.is_cpu else bound.to(q.device) for bound in bounds)
    # Any upper bound will do, so there is no need to wait for a length that is a tensor.
    max_q, max_k = (
        len(tokens) if length is None or isinstance(length, Tensor) else length
        for length, tokens in ((options.get("max_length_q"), q), (options.get("max_length_k"), k))
    )
    scoring = _scoring(query, module, options)
    out, lse = attention_varlen_with_lse(q, k, v, cu_q, cu_k, max_q, max_k, window_size=window, **scoring)
    return _finished(out, lse, value.shape[-1], options).unflatten(0, (len(query), -1))


def _finished(out: Tensor, lse: Tensor, value_dim: int, options: dict[str, Any]) -> Tensor:
    """A sink is one more score with a value of 0, so the keys keep the share `exp(lse) / (exp(lse) + exp(sink))`."""
    if (sinks := options.get("s_aux")) is not None:
        out = (out * torch.sigmoid(lse.transpose(-1, -2) - sinks.flatten())[..., None]).to(out.dtype)
    return out[..., :value_dim].contiguous()
