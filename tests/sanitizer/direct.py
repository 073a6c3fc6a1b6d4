"""Calls that have no property cases: the private operators of a decoding step, and those of FP8 training."""

import torch

from tests.moe.reference import Layer
from tests.ternary.reference import random_packed
from tilewright.nn import Float8Linear
from tilewright.ops import decoding
from tilewright.ops.decoding import Source


def decoding_step(dtype, sequences, rows, cols, group=128, bits=2, **_):
    def random(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    packed, norm = random_packed(rows, cols, "cuda", group, bits), torch.rand(128, device="cuda")
    torch.cuda.synchronize()
    x = random(sequences, 1, cols)
    for source, weight in [(Source.GATED_NORM, norm), (Source.SIGMOID_GATE, None)]:
        values, _, digits = decoding.layer_input(source, x, x, weight, 1e-6, 128, None, group, bits)
        decoding.frozen_linear(values, packed, None, group, bits, digits, packed)
    decoding.delta_step_inputs(x, random(cols, 4).float(), random(sequences, 3, cols), x, random(6, cols))
    q, k, v = random(sequences, 1, 8, 128).split([4, 2, 2], dim=2)
    positions, caches = torch.full([sequences], 599, device="cuda"), [random(sequences, 600, 2, 128) for _ in "kv"]
    decoding.attention_step(q, k, v, norm, norm, 1e-6, norm[:32], 1.0, positions, *caches)


def moe_experts_fp8(dtype, tokens, experts, width, inner, bias, **_):
    Layer.random("cuda", dtype, tokens, experts, 2, width, inner, bias, (-1, experts - 1), recipe="blockwise").run()


def moe_experts_gpt_oss(dtype, tokens, experts, width, inner, **_):
    gate = {"activation": "gpt_oss", "interleaved": True}
    Layer.random("cuda", dtype, tokens, experts, 2, width, inner, True, (-1, experts), **gate).transpose_weights().run()


def float8_linear(dtype, recipe, tokens, k, n, **_):
    x = torch.randn(tokens, k, device="cuda", dtype=dtype, requires_grad=True)
    Float8Linear(k, n, True, "cuda", dtype, recipe=recipe)(x + 1).square().sum().backward()


DIRECT = {call.__name__: call for call in (decoding_step, moe_experts_fp8, moe_experts_gpt_oss, float8_linear)}
