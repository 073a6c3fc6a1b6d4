"""Translates a file's keys into a transformers configuration."""

import math
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ._metadata import Metadata
from ._rotation import EMBEDDING
from ._stop_tokens import stop_tokens, token_id
from ._tensor_table import StoredTensor

# The model is built on the meta device before its shapes can be compared with the file's. That must stay cheap.
_MAX_LAYERS = 512
_MAX_SIZE = 1 << 20
_MAX_CONTEXT = 1 << 32

# Under the architecture's prefix: keys that change no logit, or only beside a key that is checked.
_HARMLESS = (
    "vocab_size",
    "pooling_type",
    "classifier.output_labels",
    "expert_used_count",
    "attention.sliding_window_pattern",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
)


def read_config(metadata: Metadata, stored: dict[str, StoredTensor]) -> PreTrainedConfig:
    architecture = metadata.one_of("general.architecture", ["llama", "qwen3"])
    prefix = architecture + "."
    metadata.one_of(prefix + "expert_count", [0], 0)
    width = metadata.integer(prefix + "embedding_length", 1, _MAX_SIZE)
    heads = metadata.integer(prefix + "attention.head_count", 1, _MAX_SIZE)
    key_heads = metadata.integer(prefix + "attention.head_count_kv", 1, heads, heads)
    head_dim = metadata.integer(prefix + "attention.key_length", 2, _MAX_SIZE, width // heads)
    if heads % key_heads:
        raise ValueError(f"key {prefix}attention.head_count_kv must divide the {heads} heads, got {key_heads}")
    if width % heads and architecture == "llama":
        raise ValueError(f"key {prefix}attention.head_count must divide the width {width}, got {heads}")
    if head_dim % 2 or not head_dim:
        raise ValueError(f"key {prefix}attention.key_length must be even and positive, got {head_dim}")
    metadata.one_of(prefix + "attention.value_length", [head_dim], None)
    metadata.one_of(prefix + "rope.dimension_count", [head_dim], None)
    context = metadata.integer(prefix + "context_length", 1, _MAX_CONTEXT)

    if EMBEDDING not in stored or len(stored[EMBEDDING].shape) != 2:
        raise ValueError(f"tensor {EMBEDDING} is missing, or is not a matrix")
    vocabulary = stored[EMBEDDING].shape[0]
    _refuse_other_arithmetic(metadata, prefix, head_dim, context)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=metadata.integer(prefix + "feed_forward_length", 1, _MAX_SIZE),
        num_hidden_layers=metadata.integer(prefix + "block_count", 1, min(_MAX_LAYERS, len(stored))),
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=head_dim,
        max_position_embeddings=context,
        rms_norm_eps=metadata.number(prefix + "attention.layer_norm_rms_epsilon", 0),
        rope_parameters=_rope_parameters(metadata, prefix + "rope.", context),
        bos_token_id=token_id(metadata, "bos", vocabulary),
        eos_token_id=stop_tokens(metadata, vocabulary) or None,
        tie_word_embeddings=False,  # transformers can tie only a parameter named weight; the loader shares the bytes
    )
    metadata.refuse_unexamined(prefix, _HARMLESS)
    return config


def _refuse_other_arithmetic(metadata: Metadata, prefix: str, head_dim: int, context: int) -> None:
    """Writers store these keys with values that change nothing, too. For llama.cpp a 0 means that one is not set."""

    def unset_or(key: str, neutral: float) -> None:
        def accepts(value: Any) -> bool:
            return type(value) in (int, float) and (value == 0 or math.isclose(value, neutral, rel_tol=1e-6))

        metadata.checked(prefix + key, f"0 or {neutral:g}" if neutral else "0", accepts, None)

    def covers_context(window: Any) -> bool:
        return type(window) is int and not 0 < window < context

    metadata.one_of(prefix + "attention.causal", [True], None)
    metadata.checked(prefix + "attention.sliding_window", f"0 or at least the context, {context}", covers_context, None)
    unset_or("attention.scale", head_dim**-0.5)
    for key in ("logit_scale", "embedding_scale", "residual_scale"):
        unset_or(key, 1)
    for key in ("attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping", "final_logit_softcapping"):
        unset_or(key, 0)


def _rope_parameters(metadata: Metadata, prefix: str, context: int) -> dict[str, Any]:
    """The defaults are llama.cpp's, where a factor without a type scales linearly."""
    scaling = prefix + "scaling."
    parameters = {"rope_type": "default", "rope_theta": metadata.number(prefix + "freq_base", 1, default=10000)}
    kind = metadata.one_of(scaling + "type", ["none", "linear", "yarn"], "linear")
    if kind == "none":
        return parameters
    factor = metadata.number(scaling + "factor", 0, default=metadata.number(prefix + "scale_linear", 0, default=1))
    if factor != 1:
        parameters |= {"rope_type": kind, "factor": factor}
    if parameters["rope_type"] == "yarn":
        parameters |= {
            "original_max_position_embeddings": metadata.integer(
                scaling + "original_context_length", 1, _MAX_CONTEXT, context
            ),
            "beta_fast": metadata.number(scaling + "yarn_beta_fast", 1e-6, default=32),
            "beta_slow": metadata.number(scaling + "yarn_beta_slow", 1e-6, default=1),
        }
    return parameters
