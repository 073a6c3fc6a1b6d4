"""One token for each sequence, in as few launches as can be. The network's own `forward` is its reference."""

from torch import Tensor
from torch.nn import Module

from ..integrations.gguf._fused_layers import RMSNorm, rotated_swiglu
from ..nn import TernaryLinear
from ..ops import decoding
from ..ops.hadamard import hadamard, swiglu
from ._network import Attention, DeltaRule, Mlp, Network, has_attention_kernel
from ._projections import Dense, Projections

Rotation = tuple[int | None, Tensor | None]


class Step:
    """Returns the logits of the first sequences' next tokens. It is called in inference mode."""

    def __init__(self, network: Network) -> None:
        self._network = network
        parts = [*network.branches, network.head]
        packed = [layer for part in parts for layer in part.modules() if isinstance(layer, TernaryLinear)]
        self._following = dict(zip(packed, packed[1:] + packed[:1], strict=True))
        self._head_norms = {
            branch: [None if norm is None else norm.weight.float() for norm in (branch.q_norm, branch.k_norm)]
            for branch in network.branches
            if isinstance(branch, Attention)
        }

    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        network, slots = self._network, slice(len(ids))
        if not has_attention_kernel(network.sizes.head_dim, network.dtype, network.device):
            return network.head(network(ids, slots, positions, network.context, positions[:, 0].int() + 1)[:, 0])
        residual = network.embedding(ids)
        x = network.branches[0].norm(residual)
        head_rotation = _rotation_of(network.head)
        for branch, after in zip(network.branches, [*network.branches[1:], None], strict=True):
            if isinstance(branch, Attention):
                y = self._attention(branch, x, slots, positions)
            else:
                y = self._mlp(branch, x) if isinstance(branch, Mlp) else self._delta_rule(branch, x, slots)
            x, residual = after.norm.of_sum(y, residual) if after else network.norm.of_sum(y, residual, *head_rotation)
        return self._linear(network.head, x[:, 0], head_rotation)

    def _attention(self, layer: Attention, x: Tensor, slots: slice, positions: Tensor) -> Tensor:
        q, k, v, gate = layer.heads(self._project(layer.qkv, x))
        norms, rope = (*self._head_norms[layer], layer.sizes.eps), (self._network.frequencies, self._network.amplitude)
        y = decoding.attention_step(q, k, v, *norms, *rope, positions[:, 0], *layer.cache[:, slots]).flatten(2)
        return self._linear(layer.out, y) if gate is None else self._gated(layer.out, gate, y, None)

    def _delta_rule(self, layer: DeltaRule, x: Tensor, slots: slice) -> Tensor:
        qkv, gate = self._project(layer.qkv_gate, x)
        dense, *others = layer.alpha_beta.layers
        if isinstance(dense, Dense) and dense.bias is None and not others and x.shape[2] % 8 == 0:
            convolved, both = decoding.delta_step_inputs(qkv, layer.convolution, layer.history[slots], x, dense.weight)
            y = layer.rule(convolved, *both.chunk(2, dim=2), slots)
        else:
            y = layer.rule(layer.convolve(qkv, slots), *self._project(layer.alpha_beta, x), slots)
        if layer.sizes.head_dim in decoding.GATED_NORM_HEADS:
            return self._gated(layer.out, gate, y.flatten(2), layer.out_norm)
        return self._linear(layer.out, swiglu(gate, layer.out_norm(y).flatten(2)))

    def _mlp(self, layer: Mlp, x: Tensor) -> Tensor:
        gate, up = self._project(layer.gate_up, x)
        return self._linear(layer.down, rotated_swiglu(gate, up, layer.block, layer.signs))

    def _gated(self, out: Module, gate: Tensor, y: Tensor, norm: RMSNorm | None) -> Tensor:
        rotation = _rotation_of(out)
        weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
        return self._linear(out, decoding.output_gate(gate, y, weight, eps, *rotation), rotation)

    def _project(self, projections: Projections, x: Tensor) -> list[Tensor]:
        return projections.split([self._linear(layer, x) for layer in projections.layers])

    def _linear(self, layer: Module, x: Tensor, applied: Rotation = (None, None)) -> Tensor:
        if not isinstance(layer, TernaryLinear):
            return layer(x)
        if layer.block is not None and applied[0] is None:
            x = hadamard(x, layer.block, layer.signs)
        following = self._following[layer].packed
        return decoding.frozen_linear(x, layer.packed, layer.bias, layer.group, layer.bits, following)


def _rotation_of(layer: Module) -> Rotation:
    """What the kernel in front can do in the layer's place."""
    if isinstance(layer, TernaryLinear) and (layer.block or 0) <= decoding.MAX_GATE_BLOCK:
        return layer.block, layer.signs
    return None, None
