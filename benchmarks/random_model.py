"""Writes GGUF files with the shapes of Bonsai's models, and random weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

DELTA_KEY_HEADS, DELTA_HEADS, DELTA_DIM, TAPS, INTERVAL = 16, 48, 128, 4, 4
TYPE_IDS = {2: 142, 1: 41}  # of PQ2_0 and Q1_0, by the bits of a weight


@dataclass(frozen=True)
class Sizes:
    hybrid: bool  # a rotated qwen35, and else a qwen3 without a rotation
    layers: int
    width: int
    mlp_width: int
    vocabulary: int
    heads: int
    key_heads: int
    head_dim: int
    bits: int = 2

    @property
    def architecture(self) -> str:
        return "qwen35" if self.hybrid else "qwen3"


_27B = Sizes(True, 64, 5120, 17408, 248320, 24, 4, 256)
MODELS = {"27b": _27B, "27b-q1": replace(_27B, bits=1), "8b": Sizes(False, 36, 4096, 12288, 151669, 32, 8, 128)}


def shapes(sizes: Sizes) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether it is packed."""
    width, inner, queries, values = sizes.width, sizes.mlp_width, sizes.heads * sizes.head_dim, DELTA_HEADS * DELTA_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    attention = {"attn_q": ((1 + sizes.hybrid) * queries, width), "attn_output": (width, queries)}
    attention |= dict.fromkeys(["attn_k", "attn_v"], (sizes.key_heads * sizes.head_dim, width))
    delta = {"attn_qkv": (channels, width), "attn_gate": (values, width), "ssm_out": (width, values)}
    beside_delta: dict[str, tuple[int, ...]] = {"ssm_conv1d.weight": (channels, TAPS), "ssm_norm.weight": (DELTA_DIM,)}
    beside_delta |= dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight"], (DELTA_HEADS, width))
    beside_delta |= dict.fromkeys(["ssm_a", "ssm_dt.bias"], (DELTA_HEADS,))
    beside_attention = dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (sizes.head_dim,))
    norms = dict.fromkeys(["attn_norm.weight", f"{'post_attention' if sizes.hybrid else 'ffn'}_norm.weight"], (width,))

    yield from ((f"{stem}.weight", (sizes.vocabulary, width), True) for stem in ("token_embd", "output"))
    yield "output_norm.weight", (width,), False
    for index in range(sizes.layers):
        is_recurrent = sizes.hybrid and (index + 1) % INTERVAL
        matrices, others = (delta, beside_delta) if is_recurrent else (attention, beside_attention)
        yield from ((f"blk.{index}.{stem}.weight", shape, True) for stem, shape in (matrices | mlp).items())
        yield from ((f"blk.{index}.{name}", shape, False) for name, shape in {**others, **norms}.items())


def keys(sizes: Sizes, random: np.random.Generator) -> dict[str, Any]:
    own = {
        "block_count": sizes.layers,
        "context_length": 262144,
        "embedding_length": sizes.width,
        "feed_forward_length": sizes.mlp_width,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.key_heads,
        "attention.key_length": sizes.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
    }
    of_hybrid = {
        "full_attention_interval": INTERVAL,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_DIM,
        "ssm.group_count": DELTA_KEY_HEADS,
        "ssm.time_step_rank": DELTA_HEADS,
        "ssm.inner_size": DELTA_HEADS * DELTA_DIM,
    }
    embedding, *rotated = (name for name, _, packed in shapes(sizes) if packed)
    widths = sorted({shape[1] for _, shape, packed in shapes(sizes) if packed})
    rotation = {
        "version": 1,
        "block_size": 1024,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": random.choice([-1, 1], sum(widths)).tolist(),
        "weight_names": rotated,
        "inverse_weight_names": [embedding],
        "gdn_v_grouped": True,
    }
    return {
        **{f"{sizes.architecture}.{key}": value for key, value in (own | of_hybrid if sizes.hybrid else own).items()},
        **{f"prism.hadamard.{key}": value for key, value in rotation.items() if sizes.hybrid},
        "tokenizer.ggml.tokens": [f"token{index}" for index in range(sizes.vocabulary)],
    }


def write_model(path: Path, sizes: Sizes) -> None:
    random, bits, group_bytes = np.random.default_rng(0), sizes.bits, 2 + 16 * sizes.bits
    without_threes = np.array([byte for byte in range(256) if bits == 1 or not byte & byte >> 1 & 0x55], np.uint8)

    @cache
    def packed(rows: int, cols: int) -> np.ndarray:
        """Tensors of one shape are alike, and their rows repeat. That changes no kernel's time."""
        groups = random.choice(without_threes, (1021, cols // 128, group_bytes))
        scales = (random.random((1021, cols // 128, 1)) + 0.5) / cols**0.5
        groups[..., :2] = scales.astype(np.float16).view(np.uint8)
        return groups.reshape(1021, -1)[np.arange(rows) % 1021]

    def plain(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        return -np.exp(8 * values) if name.endswith("ssm_a") else values + np.float32("norm" in name)

    writer = gguf.GGUFWriter(path, sizes.architecture)
    for key, value in keys(sizes, random).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape, is_packed in shapes(sizes):
        # The package does not know PQ2_0, and leaves the shape of int8 alone.
        data: Any = packed(*shape).view(np.int8) if is_packed else plain(name, shape)
        writer.add_tensor(name, data, shape, TYPE_IDS[bits] if is_packed else None)  # type: ignore[arg-type]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
