"""Translates a file's keys into a transformers configuration."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ._metadata import Metadata
from ._rotation import EMBEDDING
from ._tensor_table import StoredTensor

# The model is built on the meta device before its shapes can be compared with the file's. That must stay cheap.
_MAX_LAYERS = 512
_MAX_SIZE = 1 << 20
_MAX_CONTEXT = 1 << 32

_SCALING_KEYS = ("type", "factor", "original_context_length", "finetuned", "yarn_beta_fast", "yarn_beta_slow")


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
    bos, *ends = (
        metadata.integer(f"tokenizer.ggml.{role}_token_id", 0, vocabulary - 1, None)
        for role in ("bos", "eos", "eot", "eom")
    )
    return AutoConfig.for_model(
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
        bos_token_id=bos,
        eos_token_id=[token for token in dict.fromkeys(ends) if token is not None] or None,
        tie_word_embeddings=False,  # transformers can tie only a parameter named weight; the loader shares the bytes
    )


def _rope_parameters(metadata: Metadata, prefix: str, context: int) -> dict[str, Any]:
    """The defaults are llama.cpp's, where a factor without a type scales linearly."""
    scaling = prefix + "scaling."
    for key in metadata:
        if key.startswith(scaling) and key.removeprefix(scaling) not in _SCALING_KEYS:
            raise ValueError(f"key {key} is not supported; of {scaling}* only {', '.join(_SCALING_KEYS)} are")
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
