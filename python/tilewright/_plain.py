"""The E4M3 casts of finite matrices in plain PyTorch, for `python -m tilewright` and the benchmarks to time."""

import torch
from torch import Tensor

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
