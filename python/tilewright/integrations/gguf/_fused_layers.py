"""Stand-ins for transformers' norm and MLP. Each can rotate its result for the layers that read it."""

import torch
from torch import Tensor

from ...nn._rotated import RotatedModule
from ...ops.hadamard import rms_norm, rms_norm_hadamard, swiglu, swiglu_hadamard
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

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, block={self.block}"


class SwiGLU(RotatedModule):
    def __init__(
        self, projections: list[torch.nn.Module], width: int, rotation: Rotation, device: torch.device
    ) -> None:
        super().__init__(width, rotation.block, rotation.signs, device)
        self.gate_proj, self.up_proj, self.down_proj = projections

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if self.block is None:
            return self.down_proj(swiglu(gate, up))
        return self.down_proj(swiglu_hadamard(gate, up, self.block, self.signs))

    def extra_repr(self) -> str:
        return f"block={self.block}"
