"""Reads the sizes and the arithmetic of a model from its file's keys."""

import math
from dataclasses import dataclass
from typing import Any

from ._metadata import Metadata
from ._rotation import EMBEDDING
from ._stop_tokens import stop_tokens, token_id
from ._tensor_table import StoredTensor

# A model is built on the meta device before its shapes can be compared with the file's. That must stay cheap.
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


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int = 0
    value_heads: int = 0
    head_dim: int = 0
    taps: int = 0

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: q, k and v."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Architecture:
    name: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_dim: int
    rotary_dim: int
    rope: dict[str, Any]  # in transformers' words
    eps: float
    context: int  # that the model was trained for
    recurrent: tuple[bool, ...]  # for each layer, whether the delta rule takes attention's place
    delta: DeltaSizes
    skipped_layers: range  # which predict further tokens
    bos: int | None
    stop_tokens: list[int]

    @property
    def gates_attention(self) -> bool:
        return self.name == "qwen35"


def read_architecture(metadata: Metadata, stored: dict[str, StoredTensor]) -> Architecture:
    name = metadata.one_of("general.architecture", ["llama", "qwen3", "qwen35"])
    prefix, hybrid = name + ".", name == "qwen35"
    metadata.one_of(prefix + "expert_count", [0], 0)
    width = metadata.integer(prefix + "embedding_length", 1, _MAX_SIZE)
    heads = metadata.integer(prefix + "attention.head_count", 1, _MAX_SIZE)
    key_heads = metadata.integer(prefix + "attention.head_count_kv", 1, heads, heads)
    head_dim = metadata.integer(prefix + "attention.key_length", 2, _MAX_SIZE, width // heads)
    if heads % key_heads:
        raise ValueError(f"key {prefix}attention.head_count_kv must divide the {heads} heads, got {key_heads}")
    if width % heads and name == "llama":
        raise ValueError(f"key {prefix}attention.head_count must divide the width {width}, got {heads}")
    if head_dim % 2 or not head_dim:
        raise ValueError(f"key {prefix}attention.key_length must be even and positive, got {head_dim}")
    metadata.one_of(prefix + "attention.value_length", [head_dim], None)
    if hybrid:
        rotary_dim = _multiple(metadata, prefix + "rope.dimension_count", 2, head_dim, head_dim)
        metadata.list_of(prefix + "rope.dimension_sections", int, None)  # text has one position for them all
    else:
        rotary_dim = metadata.one_of(prefix + "rope.dimension_count", [head_dim], head_dim)
    context = metadata.integer(prefix + "context_length", 1, _MAX_CONTEXT)

    if EMBEDDING not in stored or len(stored[EMBEDDING].shape) != 2:
        raise ValueError(f"tensor {EMBEDDING} is missing, or is not a matrix")
    vocabulary = stored[EMBEDDING].shape[0]
    _refuse_other_arithmetic(metadata, prefix, head_dim, context)
    blocks = metadata.integer(prefix + "block_count", 1, min(_MAX_LAYERS, len(stored)))
    layers = blocks - metadata.integer(prefix + "nextn_predict_layers", 0, blocks - 1, 0)
    architecture = Architecture(
        name=name,
        vocabulary=vocabulary,
        width=width,
        mlp_width=metadata.integer(prefix + "feed_forward_length", 1, _MAX_SIZE),
        heads=heads,
        key_heads=key_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim,
        rope=_rope_parameters(metadata, prefix + "rope.", context),
        eps=metadata.number(prefix + "attention.layer_norm_rms_epsilon", 0),
        context=context,
        recurrent=_recurrent_layers(metadata, prefix, blocks)[:layers] if hybrid else (False,) * layers,
        delta=_delta_sizes(metadata, prefix + "ssm.") if hybrid else DeltaSizes(),
        skipped_layers=range(layers, blocks),
        bos=token_id(metadata, "bos", vocabulary),
        stop_tokens=stop_tokens(metadata, vocabulary),
    )
    metadata.refuse_unexamined(prefix, _HARMLESS)
    return architecture


def _multiple(metadata: Metadata, key: str, step: int, high: int, *default: int) -> int:
    def accepts(value: Any) -> bool:
        return type(value) is int and 0 < value <= high and value % step == 0

    return metadata.checked(key, f"a multiple of {step}, from that to {high}", accepts, *default)


def _recurrent_layers(metadata: Metadata, prefix: str, blocks: int) -> tuple[bool, ...]:
    def one_flag_each(flags: Any) -> bool:
        return type(flags) is list and len(flags) == blocks and all(flag in (0, 1) for flag in flags)

    interval = metadata.integer(prefix + "full_attention_interval", 1, _MAX_SIZE, 4)
    usual = [(index + 1) % interval for index in range(blocks)]
    wanted = f"an array of {blocks} flags, one for each block"
    return tuple(map(bool, metadata.checked(prefix + "attention.recurrent_layers", wanted, one_flag_each, usual)))


def _delta_sizes(metadata: Metadata, prefix: str) -> DeltaSizes:
    key_heads = metadata.integer(prefix + "group_count", 1, _MAX_SIZE)
    sizes = DeltaSizes(
        key_heads=key_heads,
        value_heads=_multiple(metadata, prefix + "time_step_rank", key_heads, _MAX_SIZE),
        head_dim=_multiple(metadata, prefix + "state_size", 8, 256),
        taps=metadata.integer(prefix + "conv_kernel", 1, 4),
    )
    metadata.one_of(prefix + "inner_size", [sizes.value_width])
    return sizes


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
