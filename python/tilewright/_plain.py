"""Operators in plain PyTorch, on finite values and to E4M3, for `python -m tilewright` and the benchmarks to time."""

from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

_E4M3_MAX = 448.0


def cast(x: Tensor, scale: Tensor) -> list[Tensor]:
    return [(x.float() * scale).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)]


def transpose(x: Tensor) -> list[Tensor]:
    return [x.T.contiguous()]


def cast_transpose(x: Tensor, scale: Tensor) -> list[Tensor]:
    (data,) = cast(x, scale)
    return [data, *transpose(data)]


def blockwise(x: Tensor) -> list[Tensor]:
    """For widths that 128 divides, and blocks that are not all zero."""
    blocks = x.unflatten(-1, (-1, 128))
    amax = blocks.abs().amax(-1, keepdim=True).float()
    scale = torch.full_like(amax, _E4M3_MAX) / amax  # a number over a tensor would round twice
    (data,) = cast(blocks, scale)
    return [data.flatten(-2), scale.squeeze(-1).reciprocal()]


def mxfp8(x: Tensor) -> list[Tensor]:
    """Rounding up, for blocks that are not all but zero."""
    width = x.shape[-1]
    blocks = (pad(x, (0, -width % 32)) if width % 32 else x).unflatten(-1, (-1, 32))
    amax = blocks.abs().amax(-1, keepdim=True).float()
    # The sum carries into the exponent where the mantissa is above that of 448.
    scales = ((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    data = (blocks.float() * ((254 - scales) << 23).view(torch.float32)).to(torch.float8_e4m3fn)
    return [data.flatten(-2)[..., :width], scales.squeeze(-1).to(torch.uint8).view(torch.float8_e8m0fnu)]


def mxfp8_dequantize(data: Tensor, scales: Tensor) -> list[Tensor]:
    factors = (scales.view(torch.uint8).int() << 23).view(torch.float32).repeat_interleave(32, dim=-1)
    return [(data.float() * factors[..., : data.shape[-1]]).bfloat16()]


@cache
def hadamard_matrix(block: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    return (reduce(torch.kron, [pair] * (block.bit_length() - 1)) / block**0.5).to(dtype)


def hadamard(x: Tensor, signs: Tensor, matrix: Tensor) -> Tensor:
    return ((x * signs).unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def rms_norm_hadamard(x: Tensor, weight: Tensor, signs: Tensor, matrix: Tensor) -> Tensor:
    return hadamard(torch.rms_norm(x, weight.shape, weight, 1e-6), signs, matrix)


def moe_experts(hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(hidden, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, choice = torch.where(index == expert)
        gate, up = (hidden[token] @ first.T).chunk(2, dim=1)
        rows = (torch.nn.functional.silu(gate) * up) @ second.T
        out.index_add_(0, token, rows * weights[token, choice, None].float())
    return out.to(hidden.dtype)


def decode_over_pages(q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor) -> Tensor:
    """One query for each sequence, whose pages are full."""
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return torch.nn.functional.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)[:, :, 0]


def delta_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> list[Tensor]:
    """One token, with a key head for each value head."""
    q, k, v, g, beta = (each[:, 0, :, None] for each in (q, k, v, g[..., None], beta[..., None]))
    state = state * g.exp()
    state = state + k.mT * (beta * (v - k @ state))
    return [(q @ state * q.shape[-1] ** -0.5).transpose(1, 2), state]


def conv_silu(x: Tensor, weight: Tensor) -> Tensor:
    padded = pad(x.mT, (weight.shape[1] - 1, 0))
    return torch.nn.functional.silu(torch.conv1d(padded, weight[:, None], groups=len(weight))).mT
