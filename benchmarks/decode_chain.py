"""One token through the 27B model's norms, rotations and projections, with random weights and no attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import silu

import tilewright as tw
from tilewright import _plain

from . import ternary_weights
from .graphs import GraphCase, environment
from .hadamard import BLOCK, add_norm_in_pytorch, add_norm_unfused, random_signs
from .harness import copy_bytes_per_us
from .ternary_weights import Weights

HIDDEN, MIXED, INNER, VOCABULARY, LAYERS = 5120, 6144, 17408, 248320, 64


@dataclass
class Layer:
    norms: Tensor
    mixer_inputs: list[Weights]
    mixer_output: Weights
    gate: Weights
    up: Weights
    down: Weights


@dataclass
class Model:
    layers: list[Layer]
    norm: Tensor
    head: Weights
    signs: dict[int, Tensor]

    def projections(self) -> list[Weights]:
        inner = [[*layer.mixer_inputs, layer.mixer_output, layer.gate, layer.up, layer.down] for layer in self.layers]
        return [self.head, *(weights for of_layer in inner for weights in of_layer)]


def random_model(device: torch.device) -> Model:
    """Projections of one shape have the same values, each in memory of its own."""
    template = cache(partial(Weights.random, device=device))

    def layer(index: int) -> Layer:
        widths = [12288, 1024, 1024] if index % 4 == 3 else [10240, MIXED]
        shapes = [(HIDDEN, MIXED), (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
        norms = torch.rand(2, HIDDEN, device=device, dtype=torch.bfloat16) / 4
        return Layer(
            norms, [template(rows, HIDDEN).copy() for rows in widths], *(template(*shape).copy() for shape in shapes)
        )

    signs = {width: random_signs(width, device) for width in (HIDDEN, MIXED, INNER)}
    norm = torch.ones(HIDDEN, device=device, dtype=torch.bfloat16)
    return Model(list(map(layer, range(LAYERS))), norm, template(VOCABULARY, HIDDEN), signs)


@dataclass
class Decoder:
    add_norm: Callable[..., tuple[Tensor, Tensor] | list[Tensor]]
    rotate: Callable[..., Tensor]
    swiglu: Callable[..., Tensor]
    linear: Callable[[Tensor, Weights], Tensor]

    def __call__(self, x: Tensor, model: Model) -> list[Tensor]:
        residual, signs = x, model.signs
        for layer in model.layers:
            x, residual = self.add_norm(x, residual, layer.norms[0], signs=signs[HIDDEN])
            mixed, *_ = [self.linear(x, weights) for weights in layer.mixer_inputs]  # in place of attention's output
            x = self.linear(self.rotate(mixed[:, :MIXED], signs=signs[MIXED]), layer.mixer_output)
            x, residual = self.add_norm(x, residual, layer.norms[1], signs=signs[HIDDEN])
            x = self.swiglu(self.linear(x, layer.gate), self.linear(x, layer.up), signs=signs[INNER])
            x = self.linear(x, layer.down)
        x, _ = self.add_norm(x, residual, model.norm, signs=signs[HIDDEN])
        return [self.linear(x, model.head)]


def make_case(device: torch.device) -> GraphCase:
    model, matrix = random_model(device), _plain.hadamard_matrix(BLOCK, torch.bfloat16, device)
    bytes_moved = sum(weights.packed.nbytes for weights in model.projections())
    unfused = Decoder(
        add_norm_unfused,
        tw.hadamard,
        lambda gate, up, signs: tw.hadamard(tw.swiglu(gate, up), BLOCK, signs),
        ternary_weights.ours,
    )
    pytorch = Decoder(
        partial(add_norm_in_pytorch, matrix=matrix),
        partial(_plain.hadamard, matrix=matrix),
        lambda gate, up, signs: _plain.hadamard(silu(gate) * up, signs, matrix),
        ternary_weights.torch_int4,
    )
    return GraphCase(
        inputs=lambda _: [(torch.randn(1, HIDDEN, device=device, dtype=torch.bfloat16), model)],
        ours=Decoder(tw.add_rms_norm_hadamard, tw.hadamard, tw.swiglu_hadamard, ternary_weights.ours),
        peers={"torch int4": pytorch},
        bytes_moved=bytes_moved,
        shape=f"one token: all {LAYERS} layers' norms, rotations and projections, and the head",
        variants={"no dependent launch": environment(TILEWRIGHT_PDL="0")},
        alternatives={"unfused": unfused},
        roundings=8,
        rotates=False,
        limit_us=lambda: bytes_moved / copy_bytes_per_us(device),
    )
