"""One token for each sequence, in as few launches as can be. The network's own `forward` is its reference."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from ..integrations.gguf._fused_layers import RMSNorm
from ..nn import TernaryLinear
from ..nn._rotated import RotatedModule
from ..ops import decoding
from ..ops.decoding import Source
from ..ops.hadamard import hadamard
from ._network import Attention, DeltaRule, Mlp, Network, has_attention_kernel
from ._projections import Dense, Projections


class Input(NamedTuple):
    """What a kernel has made for a linear layer."""

    values: Tensor
    reader: Module | None = None  # the layer, if the values have its rotation
    digits: Tensor | None = None  # the same values, for that layer's integer MMAs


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
        y, residual = network.embedding(ids), None
        for branch in network.branches:
            if isinstance(branch, Attention):
                x, residual = _normed(branch.norm, branch.qkv, y, residual)
                y = self._attention(branch, x, slots, positions)
            elif isinstance(branch, DeltaRule):
                x, residual = _normed(branch.norm, branch.qkv_gate, y, residual)
                y = self._delta_rule(branch, x, slots)
            else:
                x, residual = _normed(branch.norm, branch.gate_up, y, residual)
                y = self._mlp(branch, x)
        x, _ = _input_of(network.head, Source.ADD_NORM, y, residual, network.norm)
        return self._linear(network.head, x)[:, 0]

    def _attention(self, layer: Attention, x: Input, slots: slice, positions: Tensor) -> Tensor:
        q, k, v, gate = layer.heads(self._project(layer.qkv, x))
        norms, rope = (*self._head_norms[layer], layer.sizes.eps), (self._network.frequencies, self._network.amplitude)
        y = decoding.attention_step(q, k, v, *norms, *rope, positions[:, 0], *layer.cache[:, slots]).flatten(2)
        return self._linear(
            layer.out, Input(y) if gate is None else _input_of(layer.out, Source.SIGMOID_GATE, gate, y)[0]
        )

    def _delta_rule(self, layer: DeltaRule, x: Input, slots: slice) -> Tensor:
        qkv, gate = self._project(layer.qkv_gate, x)
        dense, *others = layer.alpha_beta.layers
        if isinstance(dense, Dense) and dense.bias is None and not others and dense.weight.shape[1] % 8 == 0:
            history = layer.history[slots]
            convolved, both = decoding.delta_step_inputs(qkv, layer.convolution, history, x.values, dense.weight)
            alpha, beta = both.chunk(2, dim=2)
        else:
            convolved, (alpha, beta) = layer.convolve(qkv, slots), self._project(layer.alpha_beta, x)
        y = layer.rule(convolved, alpha, beta, slots)
        if layer.sizes.head_dim in decoding.GATED_NORM_HEADS:
            x, _ = _input_of(layer.out, Source.GATED_NORM, gate, y.flatten(2), layer.out_norm)
        else:
            x, _ = _input_of(layer.out, Source.SWIGLU, gate, layer.out_norm(y).flatten(2))
        return self._linear(layer.out, x)

    def _mlp(self, layer: Mlp, x: Input) -> Tensor:
        gate, up = self._project(layer.gate_up, x)
        return self._linear(layer.down, _input_of(layer.down, Source.SWIGLU, gate, up, shared=layer)[0])

    def _project(self, projections: Projections, x: Input) -> list[Tensor]:
        return projections.split([self._linear(layer, x) for layer in projections.layers])

    def _linear(self, layer: Module, x: Input) -> Tensor:
        if not isinstance(layer, TernaryLinear):
            return layer(x.values)
        if x.reader is not layer:
            x = Input(x.values if layer.block is None else hadamard(x.values, layer.block, layer.signs))
        following = self._following[layer].packed
        return decoding.frozen_linear(x.values, layer.packed, layer.bias, layer.group, layer.bits, x.digits, following)


def _normed(norm: RMSNorm, readers: Projections, x: Tensor, residual: Tensor | None) -> tuple[Input, Tensor]:
    """With the sum that was normed."""
    source = Source.NORM if residual is None else Source.ADD_NORM
    normed, total = _input_of(readers.layers[0], source, x, residual, norm, shared=norm)
    return normed, x if residual is None else total


def _input_of(
    layer: Module,
    source: Source,
    x: Tensor,
    other: Tensor | None,
    norm: RMSNorm | None = None,
    shared: RotatedModule | Mlp | None = None,
) -> tuple[Input, Tensor]:
    """`shared` holds the rotation for all who read the result. Without it, `layer` alone does, and gets its own."""
    packed = layer if isinstance(layer, TernaryLinear) else None
    if shared is not None:
        reader = packed if packed and packed.block is None else None
    else:
        reader = packed if packed and (packed.block or 0) <= decoding.MAX_GATE_BLOCK else None
    rotated = shared or reader
    block, signs = (rotated.block, rotated.signs) if rotated else (None, None)
    weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    group, bits = (reader.group, reader.bits) if reader else (0, 0)
    values, total, digits = decoding.layer_input(source, x, other, weight, eps, block, signs, group, bits)
    return Input(values, reader, digits), total
