"""Turns a file's tensors into the parts of a model, for transformers' classes and for our own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ...nn import TernaryEmbedding, TernaryLinear
from ...ops.hadamard import hadamard
from ._architecture import read_architecture
from ._fused_layers import RMSNorm, SwiGLU, TiledHeads
from ._repack import held_bytes
from ._rotation import EMBEDDING, GDN_V_GROUPED, HEAD, NO_ROTATION, Rotation
from ._tensor_table import TQ1_0, TQ2_0
from ._weights import Weights, tied_head

_ROPE_FACTORS = "rope_freqs.weight"


class AttentionParts(NamedTuple):
    """RoPE turns features that are half of `rotary_dim` apart. With a gate, each head of `q` has its gate behind it."""

    norm: RMSNorm
    q: Module
    k: Module
    v: Module
    out: Module
    q_norm: RMSNorm | None
    k_norm: RMSNorm | None


class DeltaParts(NamedTuple):
    """Value heads are grouped by their key head."""

    norm: RMSNorm
    qkv: Module
    gate: Module
    alpha: Module
    beta: Module
    convolution: Tensor  # [channels, taps]; this and the next two are float32
    rates: Tensor
    shifts: Tensor
    out_norm: RMSNorm
    out: Module


class Loader:
    """A stem is a tensor's name without `.weight`. `progress` hears of the file's bytes as they are taken."""

    def __init__(self, weights: Weights, dtype: torch.dtype, progress: Callable[[int], object] | None = None) -> None:
        self.weights, self.dtype, self._progress = weights, dtype, progress
        self.architecture = read_architecture(weights.metadata, weights.stored)
        for index in range(len(self.architecture.recurrent)):
            self._split_merged_tensors(index)
        skipped = tuple(f"blk.{index}." for index in self.architecture.skipped_layers)
        self._unused = {name for name in weights.stored if not name.startswith(skipped)}

    def held_bytes(self) -> int:
        """Of the tensors that are still to be loaded."""
        return sum(held_bytes(self.weights.stored[name], self.dtype) for name in self._unused)

    def embedding(self) -> Module:
        shape = (self.architecture.vocabulary, self.architecture.width)
        if self.weights.stored[EMBEDDING].is_ternary:
            self._claim(EMBEDDING, shape)
            return self.weights.embedding(self.dtype)
        return torch.nn.Embedding.from_pretrained(self._dense(EMBEDDING, shape, self.dtype))

    def attention(self, index: int) -> AttentionParts:
        sizes, prefix = self.architecture, f"blk.{index}."
        projections = self._attention_rows(prefix)
        shared = self._shared_rotation(*projections)
        norm = self._norm(prefix + "attn_norm", sizes.width, shared)
        q, k, v = (self._linear(stem, rows, sizes.width, shared) for stem, rows in projections.items())
        out = self._linear(prefix + "attn_output", sizes.width, sizes.heads * sizes.head_dim)
        if sizes.name != "llama":
            q_norm, k_norm = (self._norm(f"{prefix}attn_{name}_norm", sizes.head_dim) for name in "qk")
            return AttentionParts(norm, q, k, v, out, q_norm, k_norm)
        # In a llama file the two rows that turn together are neighbours.
        for layer, heads in ((q, sizes.heads), (k, sizes.key_heads)):
            reorder_rows(layer, torch.arange(heads * sizes.head_dim).view(heads, -1, 2).mT.flatten())
        return AttentionParts(norm, q, k, v, out, None, None)

    def delta(self, index: int) -> DeltaParts:
        sizes, width, prefix = self.architecture.delta, self.architecture.width, f"blk.{index}."
        shared = self._shared_rotation(prefix + "attn_qkv", prefix + "attn_gate")
        norm = self._norm(prefix + "attn_norm", width, shared)
        qkv = self._linear(prefix + "attn_qkv", sizes.channels, width, shared)
        gate = self._linear(prefix + "attn_gate", sizes.value_width, width, shared)
        alpha, beta = (self._absorbing(prefix + stem, sizes.value_heads, shared) for stem in ("ssm_alpha", "ssm_beta"))
        convolution = self._dense(prefix + "ssm_conv1d.weight", (sizes.channels, sizes.taps), torch.float32)
        rates = self._dense(prefix + "ssm_a", (sizes.value_heads,), torch.float32)
        shifts = self._dense(prefix + "ssm_dt.bias", (sizes.value_heads,), torch.float32)
        if not (rates <= 0).all():
            raise ValueError(
                f"tensor {prefix}ssm_a must hold -exp(A_log), so nothing above 0, got {rates.max().item()}"
            )
        out_norm = self._norm(prefix + "ssm_norm", sizes.head_dim)
        out = self._linear(prefix + "ssm_out", width, sizes.value_width)

        # In the file, value head n reads key head n % key_heads.
        heads = torch.arange(sizes.value_heads).view(-1, sizes.key_heads).T.flatten()
        values = torch.arange(sizes.value_width).view(-1, sizes.head_dim)[heads].flatten()
        channels = torch.cat([torch.arange(2 * sizes.key_width), 2 * sizes.key_width + values])
        for layer, order in ((qkv, channels), (gate, values), (alpha, heads), (beta, heads)):
            reorder_rows(layer, order)
        is_grouped = self.weights.metadata.get(GDN_V_GROUPED) and prefix + "ssm_out.weight" in self.weights.rotations
        if not is_grouped and 1 < sizes.key_heads < sizes.value_heads:
            out = TiledHeads(out, sizes.key_heads, sizes.head_dim)
        vectors = convolution[channels], rates[heads], shifts[heads]
        return DeltaParts(norm, qkv, gate, alpha, beta, *vectors, out_norm, out)

    def mlp(self, index: int) -> tuple[RMSNorm, SwiGLU]:
        sizes, prefix = self.architecture, f"blk.{index}."
        outer = self._shared_rotation(prefix + "ffn_gate", prefix + "ffn_up")
        inner = self._shared_rotation(prefix + "ffn_down")
        norm = self._norm(
            prefix + ("post_attention_norm" if sizes.name == "qwen35" else "ffn_norm"), sizes.width, outer
        )
        projections = [
            self._linear(prefix + "ffn_gate", sizes.mlp_width, sizes.width, outer),
            self._linear(prefix + "ffn_up", sizes.mlp_width, sizes.width, outer),
            self._linear(prefix + "ffn_down", sizes.width, sizes.mlp_width, inner),
        ]
        return norm, SwiGLU(projections, sizes.mlp_width, inner, self.weights.device)

    def final_norm(self) -> RMSNorm:
        """It never rotates, since callers see its result."""
        return self._norm("output_norm", self.architecture.width)

    def head(self, embedding: Module) -> Module:
        if HEAD in self.weights.stored:
            return self._linear("output", self.architecture.vocabulary, self.architecture.width)
        if isinstance(embedding, TernaryEmbedding):
            return tied_head(embedding)
        return _dense_linear(embedding.get_parameter("weight"))

    def frequency_divisors(self) -> Tensor | float:
        """Llama 3's scaling of RoPE."""
        if _ROPE_FACTORS not in self.weights.stored:
            return 1.0
        return self._dense(_ROPE_FACTORS, (self.architecture.rotary_dim // 2,), torch.float32)

    def refuse_unused(self) -> None:
        if self._unused:
            raise ValueError(f"tensor {min(self._unused)} has no place in this {self.architecture.name} model")

    def _attention_rows(self, prefix: str) -> dict[str, int]:
        sizes = self.architecture
        queries, keys = sizes.heads * sizes.head_dim * (1 + sizes.gates_attention), sizes.key_heads * sizes.head_dim
        return {prefix + "attn_q": queries, prefix + "attn_k": keys, prefix + "attn_v": keys}

    def _split_merged_tensors(self, index: int) -> None:
        sizes, prefix = self.architecture.delta, f"blk.{index}."
        merged = {"attn_qkv": self._attention_rows(prefix)}
        if self.architecture.recurrent[index]:
            merged = {
                "attn_qkv_gate": {prefix + "attn_qkv": sizes.channels, prefix + "attn_gate": sizes.value_width},
                "ssm_beta_alpha": dict.fromkeys([prefix + "ssm_beta", prefix + "ssm_alpha"], sizes.value_heads),
            }
        for stem, parts in merged.items():
            for suffix in (".weight", ".bias"):
                self.weights.split(prefix + stem + suffix, {part + suffix: rows for part, rows in parts.items()})

    def _shared_rotation(self, *stems: str) -> Rotation:
        """What the producer of these layers' input can apply for them all. Equal widths have equal rotations."""
        names = [self._present(stem + ".weight") for stem in stems]
        # The state dicts of 0.1.0 hold these two types dense, behind a norm that does not rotate.
        if any(self.weights.stored[name].type in (TQ1_0, TQ2_0) for name in names):
            return NO_ROTATION
        rotations = [self.weights.input_rotation(name) for name in names]
        return rotations[0] if all(rotation.block for rotation in rotations) else NO_ROTATION

    def _present(self, name: str) -> str:
        if name not in self.weights.stored:
            raise ValueError(f"tensor {name} is missing")
        return name

    def _claim(self, name: str, shape: tuple[int, ...]) -> str:
        tensor = self.weights.stored[self._present(name)]
        if tensor.shape != shape:
            raise ValueError(
                f"tensor {name} must have shape {list(shape)}, by the file's keys, got {list(tensor.shape)}"
            )
        self._unused.remove(name)
        if self._progress:
            self._progress(tensor.rows.nbytes)
        return name

    def _dense(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.weights.dense(self._claim(name, shape), dtype)

    def _with_bias(self, layer: Module, stem: str, rows: int) -> Module:
        if stem + ".bias" in self.weights.stored:
            layer.bias = Parameter(self._dense(stem + ".bias", (rows,), self.dtype))
        return layer

    def _linear(self, stem: str, rows: int, cols: int, applied: Rotation = NO_ROTATION) -> Module:
        """`applied` is the rotation that the input arrives with."""
        name = self._claim(stem + ".weight", (rows, cols))
        if not self.weights.stored[name].is_ternary:
            return self._with_bias(_dense_linear(Parameter(self.weights.dense(name, self.dtype))), stem, rows)
        layer = self.weights.linear(name, NO_ROTATION if applied.block else self.weights.input_rotation(name))
        return self._with_bias(layer, stem, rows)

    def _absorbing(self, stem: str, rows: int, applied: Rotation) -> Module:
        """A small layer that wants its input unrotated. Rotating its rows too leaves each product as it was."""
        weight = self._dense(stem + ".weight", (rows, self.architecture.width), torch.float32)
        if applied.block:
            weight = hadamard(weight, applied.block, None if applied.signs is None else applied.signs.to(weight.device))
        return self._with_bias(_dense_linear(Parameter(weight.to(self.dtype))), stem, rows)

    def _norm(self, stem: str, width: int, rotation: Rotation = NO_ROTATION) -> RMSNorm:
        # qwen35's weights are 1 + w, and 16 bits would keep little of w.
        dtype = torch.float32 if self.architecture.name == "qwen35" else self.dtype
        return RMSNorm(self._dense(stem + ".weight", (width,), dtype), self.architecture.eps, rotation)


def _dense_linear(weight: Parameter) -> Module:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    return layer


def reorder_rows(layer: Module, order: Tensor) -> None:
    if isinstance(layer, TernaryLinear):
        layer.packed = layer.packed[order]
    for parameter in layer.parameters():
        parameter.data = parameter.data[order]
