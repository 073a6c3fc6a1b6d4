"""The families that work row by row: norms and rotations, ternary weights, sums over edges, and the delta rule."""

import torch
from torch import Tensor

import tilewright as tw
from tests.delta.reference import operands as delta_operands
from tests.graph.test_gather_sum import LENGTHS, random_call
from tests.hadamard.reference import operands
from tests.ternary.reference import random_packed

from .family import Family


class Transforms(torch.nn.Module):
    def forward(self, x: Tensor, other: Tensor, weight: Tensor, signs: Tensor) -> list[Tensor]:
        results = [tw.hadamard(x, 128, signs, inverse=True), tw.rms_norm(x, weight), tw.swiglu(x, other)]
        results += [tw.rms_norm_hadamard(x, weight, block=256), tw.swiglu_hadamard(x, other, 512, signs)]
        return results + list(tw.add_rms_norm_hadamard(x, other, weight, 1e-5, 32, signs))


def hadamard_calls(device):
    *leaves, signs = operands([2, 3, 256], torch.float32, device)
    x, other, weight = (leaf.clone().requires_grad_() for leaf in leaves)
    yield "hadamard", (x, 64, signs, True)
    yield "rms_norm", (x, weight.detach().half().requires_grad_())
    yield "rms_norm_hadamard", (x, weight, 1e-5, 256)
    yield "add_rms_norm_hadamard", (x, other, weight, 1e-5, 32, signs)
    yield "swiglu", (x, other)
    yield "swiglu_hadamard", (x, other, 128)


DECODING_SIZES = {"small": [(6, 1024), (41, 1536)], "busy": [(6, 1024), (301, 1024)], "modest": (15, 16384)}
HADAMARD = Family(
    Transforms,
    lambda device, *shape: tuple(operands(shape, torch.bfloat16, device)),
    **DECODING_SIZES,
    opcheck=hadamard_calls,
    differentiable=(0, 1, 2),
)


class Ternary(torch.nn.Module):
    def forward(self, weight: Tensor, x: Tensor, ids: Tensor) -> list[Tensor]:
        packed = tw.pq2_quantize(weight)
        results = [packed, tw.pq2_dequantize(packed, x.dtype), tw.pq2_embedding(ids, packed)]
        results += [tw.pq2_linear(x, packed, weight[:, 0]), tw.pq2_linear(x[0], tw.pq2_quantize(weight, 64), group=64)]
        return results


def ternary_arguments(device, rows, cols):
    return *operands([rows, cols], torch.bfloat16, device)[:2], torch.randint(rows, [rows + 1], device=device)


def ternary_calls(device):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 256), (256,)])
    packed = random_packed(256, 256, device)
    yield "pq2_quantize", (x.detach()[0], 64)
    yield "pq2_dequantize", (packed, torch.float16)
    yield "pq2_embedding", (torch.tensor([[3, 1]], device=device), packed)
    yield "pq2_linear", (x, packed, bias)
    yield "_pq2_linear_backward", (x, packed, 128)


TERNARY = Family(Ternary, ternary_arguments, **DECODING_SIZES, opcheck=ternary_calls, differentiable=(1,))


class Neighbours(torch.nn.Module):
    def forward(self, values: Tensor, index: Tensor, ptr: Tensor, weights: Tensor) -> list[Tensor]:
        return [tw.gather_sum(values, index, ptr, weights)]


def graph_arguments(device, repeats, longest, rows=50):
    return tuple(random_call(device, torch.float32, [*LENGTHS * repeats, longest], rows, 128))


def graph_calls(device):
    values, index, ptr, weights = random_call(device, torch.float32, [2, 0, 70])
    yield "gather_sum", (values.requires_grad_(), index, ptr, weights.requires_grad_())


GRAPH = Family(
    Neighbours,
    graph_arguments,
    small=[(1, 70), (2, 9, 60)],
    busy=[(50, 30_000, 500)],
    modest=(20, 3),
    opcheck=graph_calls,
    differentiable=(0, 3),
    change=lambda values, index, *_: index.random_(len(values)),
)


class Delta(torch.nn.Module):
    def forward(
        self, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, state: Tensor, weight: Tensor
    ) -> list[Tensor]:
        x = v.flatten(2)
        earlier = x[:, :3].clone()
        results = [tw.causal_conv_silu(x, weight, earlier), earlier, tw.causal_conv_silu(x, weight)]
        return results + list(tw.gated_delta_rule(q, k, v, g, beta, state, normalize=True))


def delta_arguments(device, batch, tokens):
    q, k, v, *rest = delta_operands(device, torch.bfloat16, batch, tokens, 2, 6, 64, 72)
    return v, q, k, *rest, torch.randn(6 * 72, 4, device=device)


def delta_calls(device):
    v, q, k, g, beta, state, weight = delta_arguments(device, 2, 3)
    yield "gated_delta_rule", (q, k, v, g, beta, state, 0.5, True)
    yield "_gated_delta_layer", (q, k, v, g, beta, -g[0, 0].exp(), g[0, 0].clone(), state)
    yield "causal_conv_silu", (v.flatten(2), weight, v.flatten(2).clone())


DELTA = Family(
    Delta, delta_arguments, small=[(5, 9), (7, 70)], busy=[(40, 5), (30, 700)], modest=(2, 40), opcheck=delta_calls
)
