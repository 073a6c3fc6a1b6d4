"""Continuous batching. transformers keeps the paged cache, and hands attention each request's keys end to end."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager


def allow_continuous_batching(implementation: str) -> None:
    """transformers would switch the model to a back end that it knows by name, or refuse it."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(switch)
    def keep_ours(manager: ContinuousBatchingManager, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != implementation:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours  # type: ignore[method-assign, assignment]


def read_paged_cache(
    module: torch.nn.Module, key: Tensor, value: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """transformers 5.17 leaves the cache to attention. This does what later versions' layers do, to `options` too."""
    window = getattr(module, "sliding_window", None) or options.get("sliding_window")
    cu_k, max_k = options["cu_seq_lens_k"], options["max_seqlen_k"]
    if isinstance(cu_k, dict):
        kind = "sliding_attention" if window else "full_attention"
        cu_k, max_k = cu_k[kind], max_k[kind]
    options.update(cu_seq_lens_k=cu_k, max_length_q=options["max_seqlen_q"], max_length_k=max_k, sliding_window=window)
    key, value = options["cache"].update(key, value, module.layer_idx, options["read_index"], options["write_index"])
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
