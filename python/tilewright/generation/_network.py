"""The layers of llama, qwen3 and qwen35, with their caches. Tensors are [sequences, tokens, features]."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention

from ..integrations.gguf._architecture import Architecture
from ..integrations.gguf._fused_layers import rotated_swiglu
from ..integrations.gguf._loader import Loader, reorder_rows
from ..ops.attention import attention
from ..ops.delta import causal_conv_silu, gated_delta_layer
from ..ops.hadamard import swiglu
from ._projections import Projections, on_our_gemm


class Pass(NamedTuple):
    """Where some tokens lie in the caches."""

    slots: slice  # the sequences
    positions: Tensor  # [sequences, tokens]
    keys: int  # that any of the sequences has, with these tokens
    key_ends: Tensor | None  # those of each, if they differ
    cosines: Tensor
    sines: Tensor


class Attention(Module):
    def __init__(self, loader: Loader, index: int, context: int, batch: int) -> None:
        super().__init__()
        parts, self.sizes = loader.attention(index), loader.architecture
        self.norm, self.q_norm, self.k_norm = parts.norm, parts.q_norm, parts.k_norm
        if self.sizes.gates_attention:  # so that the gates are contiguous, behind the queries
            rows = torch.arange(2 * self.sizes.heads * self.sizes.head_dim)
            reorder_rows(parts.q, rows.view(-1, 2, self.sizes.head_dim).transpose(0, 1).flatten())
        self.qkv, self.out = Projections([parts.q, parts.k, parts.v]), on_our_gemm(parts.out)
        shape = (2, batch, context, self.sizes.key_heads, self.sizes.head_dim)
        self.cache = torch.zeros(shape, dtype=loader.dtype, device=loader.weights.device)

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        sizes = self.sizes
        q, k, v, gate = self.heads(self.qkv(x))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        both = torch.cat([q, k], dim=2)
        pairs = both[..., : sizes.rotary_dim].unflatten(3, (2, -1))
        torch.addcmul(pairs * at.cosines, pairs.flip(3), at.sines, out=pairs)
        q, k = both.split([sizes.heads, sizes.key_heads], dim=2)

        keys, values = self.cache[:, at.slots, : at.keys]
        places = at.positions[:, :, None, None].expand_as(k)
        y = _attend(q, keys.scatter_(1, places, k), values.scatter_(1, places, v), at).flatten(2)
        return self.out(y if gate is None else y * gate.sigmoid())

    def heads(self, projected: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k and v by heads, and the gate."""
        q, k, v = projected
        q, gate = q.chunk(2, dim=2) if self.sizes.gates_attention else (q, None)
        q, k, v = (part.unflatten(2, (-1, self.sizes.head_dim)) for part in (q, k, v))
        return q, k, v, gate


def has_attention_kernel(head_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    return head_dim % 8 == 0 and head_dim <= 256 and (device.type == "cpu" or dtype.itemsize == 2)


def _attend(q: Tensor, keys: Tensor, values: Tensor, at: Pass) -> Tensor:
    if has_attention_kernel(q.shape[3], q.dtype, q.device):
        return attention(q, keys, values, causal=True, key_end=at.key_ends)
    # Beyond that operator's limits, such as in float32 on a GPU.
    seen = torch.arange(at.keys, device=q.device) <= at.positions[:, None, :, None]
    q, keys, values = (tensor.transpose(1, 2) for tensor in (q, keys, values))
    return scaled_dot_product_attention(q, keys, values, seen, enable_gqa=True).transpose(1, 2)


class DeltaRule(Module):
    def __init__(self, loader: Loader, index: int, batch: int) -> None:
        super().__init__()
        parts, sizes, device = loader.delta(index), loader.architecture.delta, loader.weights.device
        self.sizes, self.norm, self.out_norm = sizes, parts.norm, parts.out_norm
        self.qkv_gate, self.alpha_beta = Projections([parts.qkv, parts.gate]), Projections([parts.alpha, parts.beta])
        self.out = on_our_gemm(parts.out)
        self.convolution, self.rates, self.shifts = parts.convolution, parts.rates, parts.shifts
        self.history = torch.zeros(batch, sizes.taps - 1, sizes.channels, dtype=loader.dtype, device=device)
        self.state = torch.zeros(
            batch, sizes.value_heads, sizes.head_dim, sizes.head_dim, dtype=torch.float32, device=device
        )

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        (qkv, gate), (alpha, beta) = self.qkv_gate(x), self.alpha_beta(x)
        y = self.rule(self.convolve(qkv, at.slots), alpha, beta, at.slots)
        return self.out(swiglu(gate, self.out_norm(y).flatten(2)))

    def convolve(self, qkv: Tensor, slots: slice) -> Tensor:
        return causal_conv_silu(qkv, self.convolution, self.history[slots])

    def rule(self, convolved: Tensor, alpha: Tensor, beta: Tensor, slots: slice) -> Tensor:
        sizes = self.sizes
        heads = convolved.unflatten(2, (-1, sizes.head_dim))
        q, k, v = heads.split([sizes.key_heads, sizes.key_heads, sizes.value_heads], dim=2)
        return gated_delta_layer(q, k, v, alpha, beta, self.rates, self.shifts, self.state[slots])


class Mlp(Module):
    def __init__(self, loader: Loader, index: int) -> None:
        super().__init__()
        self.norm, parts = loader.mlp(index)
        self.gate_up, self.down = Projections([parts.gate_proj, parts.up_proj]), on_our_gemm(parts.down_proj)
        self.block, self.signs = parts.block, parts.signs

    def forward(self, x: Tensor, at: Pass) -> Tensor:
        gate, up = self.gate_up(x)
        return self.down(rotated_swiglu(gate, up, self.block, self.signs))


class Network(Module):
    def __init__(self, loader: Loader, context: int, batch: int) -> None:
        super().__init__()
        self.sizes, self.context, self.batch = loader.architecture, context, batch
        self.device, self.dtype = loader.weights.device, loader.dtype
        self.embedding = loader.embedding()
        self.branches: list[Attention | DeltaRule | Mlp] = []
        for index, recurrent in enumerate(self.sizes.recurrent):
            mixer = DeltaRule(loader, index, batch) if recurrent else Attention(loader, index, context, batch)
            self.branches += [mixer, Mlp(loader, index)]
        self.norm, self.head = loader.final_norm(), on_our_gemm(loader.head(self.embedding))
        frequencies, self.amplitude = _rope(self.sizes)
        self.frequencies = frequencies.to(self.device) / loader.frequency_divisors()
        self.sine_signs = torch.tensor([[-self.amplitude], [self.amplitude]], dtype=torch.float32, device=self.device)
        loader.refuse_unused()

    def forward(self, ids: Tensor, slots: slice, positions: Tensor, keys: int, key_ends: Tensor | None) -> Tensor:
        """Appends the tokens to their sequences' caches, and returns what the head reads."""
        angles = positions[:, :, None, None, None] * self.frequencies
        at = Pass(slots, positions, keys, key_ends, angles.cos() * self.amplitude, angles.sin() * self.sine_signs)
        residual = self.embedding(ids)
        x = self.branches[0].norm(residual)
        next_norms = [branch.norm for branch in self.branches[1:]] + [self.norm]
        for branch, norm in zip(self.branches, next_norms, strict=True):
            x, residual = norm.of_sum(branch(x, at), residual)
        return x

    def recurrent_states(self, slot: int) -> list[Tensor]:
        mixers = [branch for branch in self.branches if isinstance(branch, DeltaRule)]
        return [tensor[slot] for mixer in mixers for tensor in (mixer.history, mixer.state)]


def cache_bytes(sizes: Architecture, dtype: torch.dtype, context: int, batch: int) -> int:
    """With a second copy of one sequence's recurrent states, which a conversation keeps."""
    delta, recurrent = sizes.delta, sum(sizes.recurrent)
    of_attention = 2 * context * sizes.key_heads * sizes.head_dim * dtype.itemsize
    of_delta = 4 * delta.value_width * delta.head_dim + (delta.taps - 1) * delta.channels * dtype.itemsize
    return (len(sizes.recurrent) - recurrent) * batch * of_attention + recurrent * (batch + 1) * of_delta


def _rope(sizes: Architecture) -> tuple[Tensor, float]:
    """The angle of each pair of features for one position, and the factor of the sines and cosines."""
    rope, pairs = sizes.rope, torch.arange(sizes.rotary_dim // 2, dtype=torch.float64)
    frequencies, factor = rope["rope_theta"] ** (-2 * pairs / sizes.rotary_dim), rope.get("factor", 1)
    if rope["rope_type"] != "yarn":
        return (frequencies / factor).float(), 1.0

    def pair_that_turns(times: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (times * 2 * math.pi)
        return sizes.rotary_dim / 2 * math.log(wavelengths, rope["rope_theta"])

    # YaRN leaves the fast pairs alone, slows the slow ones by the factor, and blends those between.
    first = max(math.floor(pair_that_turns(rope["beta_fast"])), 0)
    last = min(math.ceil(pair_that_turns(rope["beta_slow"])), sizes.rotary_dim - 1)
    slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return frequencies.lerp(frequencies / factor, slowed).float(), 1 + 0.1 * math.log(max(factor, 1))
