"""Writes a GGUF file with the shapes and the rotation of Bonsai's 27B, and random weights."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY, INTERVAL = 64, 5120, 17408, 248320, 4
HEADS, KEY_HEADS, HEAD_DIM = 24, 4, 256
DELTA_KEY_HEADS, DELTA_HEADS, DELTA_DIM, TAPS = 16, 48, 128, 4
TYPE_IDS = {2: 142, 1: 41}  # of PQ2_0 and Q1_0, by the bits of a weight


def shapes() -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each tensor's name and shape, and whether it is packed."""
    values = DELTA_HEADS * DELTA_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values
    mlp = {"ffn_gate": (MLP_WIDTH, WIDTH), "ffn_up": (MLP_WIDTH, WIDTH), "ffn_down": (WIDTH, MLP_WIDTH)}
    attention = {"attn_q": (2 * HEADS * HEAD_DIM, WIDTH), "attn_output": (WIDTH, HEADS * HEAD_DIM)}
    attention |= dict.fromkeys(["attn_k", "attn_v"], (KEY_HEADS * HEAD_DIM, WIDTH))
    delta = {"attn_qkv": (channels, WIDTH), "attn_gate": (values, WIDTH), "ssm_out": (WIDTH, values)}
    beside_delta: dict[str, tuple[int, ...]] = {"ssm_conv1d.weight": (channels, TAPS), "ssm_norm.weight": (DELTA_DIM,)}
    beside_delta |= dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight"], (DELTA_HEADS, WIDTH))
    beside_delta |= dict.fromkeys(["ssm_a", "ssm_dt.bias"], (DELTA_HEADS,))
    beside_attention = dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (HEAD_DIM,))
    norms = dict.fromkeys(["attn_norm.weight", "post_attention_norm.weight"], (WIDTH,))

    yield from ((f"{stem}.weight", (VOCABULARY, WIDTH), True) for stem in ("token_embd", "output"))
    yield "output_norm.weight", (WIDTH,), False
    for index in range(LAYERS):
        matrices, others = (delta, beside_delta) if (index + 1) % INTERVAL else (attention, beside_attention)
        yield from ((f"blk.{index}.{stem}.weight", shape, True) for stem, shape in (matrices | mlp).items())
        yield from ((f"blk.{index}.{name}", shape, False) for name, shape in {**others, **norms}.items())


def keys(random: np.random.Generator) -> dict[str, Any]:
    sizes = {
        "block_count": LAYERS,
        "context_length": 262144,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP_WIDTH,
        "full_attention_interval": INTERVAL,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_DIM,
        "ssm.group_count": DELTA_KEY_HEADS,
        "ssm.time_step_rank": DELTA_HEADS,
        "ssm.inner_size": DELTA_HEADS * DELTA_DIM,
    }
    embedding, *rotated = (name for name, _, packed in shapes() if packed)
    widths = sorted({shape[1] for _, shape, packed in shapes() if packed})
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
        **{f"qwen35.{key}": value for key, value in sizes.items()},
        **{f"prism.hadamard.{key}": value for key, value in rotation.items()},
        "tokenizer.ggml.tokens": [f"token{index}" for index in range(VOCABULARY)],
    }


def write_model(path: Path, bits: int) -> None:
    random, group_bytes = np.random.default_rng(0), 2 + 16 * bits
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

    writer = gguf.GGUFWriter(path, "qwen35")
    for key, value in keys(random).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape, is_packed in shapes():
        # The package does not know PQ2_0, and leaves the shape of int8 alone.
        data: Any = packed(*shape).view(np.int8) if is_packed else plain(name, shape)
        writer.add_tensor(name, data, shape, TYPE_IDS[bits] if is_packed else None)  # type: ignore[arg-type]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
