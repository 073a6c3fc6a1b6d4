"""Linear layers that read the same input, as one launch where their weights can be stacked."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..integrations.gguf._fused_layers import TiledHeads
from ..nn import TernaryLinear
from ..ops.linear import linear


class Dense(Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        # On the CPU torch's is the faster.
        return (torch.nn.functional.linear if x.is_cpu else linear)(x, self.weight, self.bias)


def on_our_gemm(layer: Module) -> Module:
    if isinstance(layer, TiledHeads):
        layer.layer = on_our_gemm(layer.layer)
    return Dense(layer.weight, layer.bias) if type(layer) is torch.nn.Linear else layer


class Projections(Module):
    """Returns each layer's result. Ternary layers of one width that rotate have the same rotation."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.widths = [layer.out_features for layer in layers]
        kinds = {
            (layer.bias is None, *(getattr(layer, name, 0) for name in ("group", "bits", "block"))) for layer in layers
        }
        self.layers = torch.nn.ModuleList([_stacked(layers)] if len(kinds) == 1 else map(on_our_gemm, layers))

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.split([layer(x) for layer in self.layers])

    def split(self, results: list[Tensor]) -> list[Tensor]:
        return results if len(results) > 1 else list(results[0].split(self.widths, dim=-1))


def _stacked(layers: list[Any]) -> Module:
    first = layers[0]
    bias = None if first.bias is None else torch.cat([layer.bias for layer in layers])
    if not isinstance(first, TernaryLinear):
        return Dense(torch.cat([layer.weight for layer in layers]), bias)
    packed = torch.cat([layer.packed for layer in layers])
    return TernaryLinear.from_packed(
        packed, bias, group=first.group, bits=first.bits, block=first.block, signs=first.signs
    )
