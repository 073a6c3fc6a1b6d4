"""Hands a layer that no kernel of ours serves to transformers' own attention."""

import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...ops.invariance import is_batch_invariant
from ._mask import Mask, additive
from ._refusals import refusal

MOST_FEATURES = 256

# Other keywords must pass, since a model hands each layer all those that it was called with.
_FOR_SDPA = {"position_bias": "position biases", "indices": "sparse attention", "block_indices": "sparse attention"}
_FOR_EAGER = {"alibi": "position biases", "head_mask": "head masks", "sinks": "sinks other than s_aux"}
_warned: set[tuple[str, str]] = set()


@torch.compiler.assume_constant_result
def warn_once(model: str, feature: str, back_end: str) -> None:
    if (model, feature) not in _warned:
        _warned.add((model, feature))
        warnings.warn(f"tilewright has no kernel for {feature}, so {model} runs {back_end} attention", stacklevel=2)


def _wants_weights(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    return options.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False))


def missing_feature(
    module: torch.nn.Module, query: Tensor, value: Tensor, mask: Mask | Tensor | None, options: dict[str, Any]
) -> str | None:
    if _wants_weights(module, options):
        return "output_attentions"
    for keyword, feature in {**_FOR_EAGER, **_FOR_SDPA}.items():
        if options.get(keyword) is not None:
            return feature
    if isinstance(mask, Tensor):
        return f"{mask.ndim}-D masks"
    if mask is not None and mask.pattern.irregular is not None:
        return "masks that are not a range of keys for each query"
    if (features := max(query.shape[-1], value.shape[-1])) > MOST_FEATURES:
        return f"heads of {features} features"
    if query.is_cpu or (query.is_cuda and query.itemsize == 2):
        return None
    is_cast = query.is_cuda and query.dtype == torch.float32 and torch.is_autocast_enabled("cuda")
    return None if is_cast else f"{str(query.dtype).removeprefix('torch.')} on {query.device.type}"


def needs_eager(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    ignored_by_sdpa = ("softcap", "s_aux", *_FOR_EAGER)
    return _wants_weights(module, options) or any(options.get(keyword) is not None for keyword in ignored_by_sdpa)


def fall_back(
    feature: str,
    module: torch.nn.Module,
    heads: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`mask` may be boolean or additive. Without one, `options` say whether attention is causal."""
    if is_batch_invariant():
        raise NotImplementedError(f"attention: cannot run under batch_invariant, since it has no kernel for {feature}")
    query, key, _ = heads
    if (selected := _selected_keys(module, key.shape[2], options)) is not None:
        hidden = False if mask is None or mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        mask = selected if mask is None else mask.masked_fill(~selected, hidden)
    eager = needs_eager(module, options)
    warn_once(type(module).__name__, feature, "eager" if eager else "sdpa")
    if not eager:
        return sdpa_attention_forward(module, *heads, mask, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, query.dtype)
    attend = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if attend is None:
        raise refusal(f"{feature} in {type(module).__name__}")
    return attend(module, *heads, mask, **options)


def _selected_keys(module: torch.nn.Module, key_count: int, options: dict[str, Any]) -> Tensor | None:
    """`[B, 1 or H, Sq, Sk]`. A sparse model makes this mask itself only for the back ends that it knows by name."""
    indices, size = options.get("indices"), 1
    if options.get("block_indices") is not None:
        indices, size = options["block_indices"], module.config.index_block_size  # type: ignore[union-attr, assignment]
    if indices is None:
        return None
    count = -(-key_count // size)
    indices = indices.long().where((indices >= 0) & (indices < count), count)
    indices = indices[:, None] if indices.ndim == 3 else indices
    selected = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool).scatter(-1, indices, True)
    selected = selected.repeat_interleave(size, -1)[..., :key_count]
    heads = getattr(module, "num_key_value_groups", 1) if selected.shape[1] > 1 else 1
    return selected.repeat_interleave(heads, 1)
