"""The layers that a model's norms and MLPs become. Each can rotate its result for the layers that read it."""

import torch
from torch import Tensor

from ...nn._rotated import RotatedModule
from ...ops.hadamard import add_rms_norm_hadamard, rms_norm, rms_norm_hadamard, swiglu, swiglu_hadamard
from ._rotation import Rotation


class RMSNorm(RotatedModule):
    def __init__(self, weight: Tensor, eps: float, rotation: Rotation) -> None:
        super().__init__(len(weight), rotation.block, rotation.signs, weight.device)
        self.weight = torch.nn.Parameter(weight)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if self.block is None:
            return rms_norm(x, self.weight, self.eps)
        return rms_norm_hadamard(x, self.weight, self.eps, self.block, self.signs)

    def of_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        if self.block is None:
            total = x + residual
            return self(total), total
        return add_rms_norm_hadamard(x, residual, self.weight, self.eps, self.block, self.signs)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, block={self.block}"


def rotated_swiglu(gate: Tensor, up: Tensor, block: int | None, signs: Tensor | None) -> Tensor:
    return swiglu(gate, up) if block is None else swiglu_hadamard(gate, up, block, signs)


class SwiGLU(RotatedModule):
    def __init__(
        self, projections: list[torch.nn.Module], width: int, rotation: Rotation, device: torch.device
    ) -> None:
        super().__init__(width, rotation.block, rotation.signs, device)
        self.gate_proj, self.up_proj, self.down_proj = projections

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(rotated_swiglu(self.gate_proj(x), self.up_proj(x), self.block, self.signs))

    def extra_repr(self) -> str:
        return f"block={self.block}"


class TiledHeads(torch.nn.Module):
    """Hands value heads that are grouped by key head to a layer that wants them in llama.cpp's order."""

    def __init__(self, layer: torch.nn.Module, key_heads: int, head_dim: int) -> None:
        super().__init__()
        self.layer, self.grouped = layer, (key_heads, -1, head_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.unflatten(-1, self.grouped).transpose(-3, -2).flatten(-3))
