"""Random ternary weights, in the form that each contender reads."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import tilewright as tw

GROUP = 128


@dataclass
class Weights:
    """The other forms hold the same values, and are made when first used."""

    packed: Tensor

    @staticmethod
    def random(rows: int, cols: int, device: torch.device) -> "Weights":
        """Each level is as likely as the others. A GEMM is about as large as its input."""
        levels = torch.randint(-1, 2, (rows, cols // GROUP, GROUP), device=device, dtype=torch.bfloat16)
        scales = (torch.rand(rows, cols // GROUP, 1, device=device) + 0.5) / cols**0.5
        return Weights(tw.pq2_quantize(levels.mul_(scales.bfloat16()).flatten(1)))

    def copy(self) -> "Weights":
        return Weights(self.packed.clone())

    @cached_property
    def dense(self) -> Tensor:
        return tw.pq2_dequantize(self.packed, torch.bfloat16)

    @cached_property
    def int4(self) -> tuple[Tensor, Tensor]:
        """torch's kernel computes (code - 8) * scale + zero."""
        groups = tw.pq2_dequantize(self.packed, torch.bfloat16).unflatten(1, (-1, GROUP))
        codes, scales = (groups.sign() + 8).to(torch.uint8).flatten(1), groups.abs().amax(-1).T
        pairs = codes[:, ::2] << 4 | codes[:, 1::2]
        return torch._convert_weight_to_int4pack(pairs, 8), torch.stack([scales, torch.zeros_like(scales)], dim=-1)


def ours(x: Tensor, weights: Weights) -> Tensor:
    return tw.pq2_linear(x, weights.packed)


def torch_bf16(x: Tensor, weights: Weights) -> Tensor:
    return torch.nn.functional.linear(x, weights.dense)


def torch_int4(x: Tensor, weights: Weights) -> Tensor:
    codes, scales = weights.int4
    return torch._weight_int4pack_mm(x, codes, GROUP, scales)
