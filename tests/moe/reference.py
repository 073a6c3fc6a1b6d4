"""Inputs and plain-PyTorch references for the mixture-of-experts operators."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch.nn.functional import gelu, linear, silu

from tests.gemm.cases import segment_formula
from tests.helpers.accuracy import assert_error_rule, outputs_and_gradients
from tests.helpers.promises import poisoned_allocations
from tilewright import moe_experts, segment_matmul_fp8

ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh")}
NAMES = ["out", "hidden", "top_k_weights", "gate_up", "down", "gate_up_bias", "down_bias"]


def stable_sort(hidden, index, experts):
    buckets = torch.where((index >= 0) & (index < experts), index, experts).flatten()
    order = buckets.argsort(stable=True)
    ptr = torch.searchsorted(buckets[order], torch.arange(experts + 1, device=index.device))
    positions = torch.where(buckets < experts, order.argsort(), -1).view(index.shape)
    rows = hidden.repeat_interleave(index.shape[1], 0)[order]
    rows[ptr[-1] :] = 0
    return rows, ptr.int(), positions.int()


def gather_sum_formula(values, index, ptr, weights):
    read = slice(int(ptr[0]), int(ptr[-1]))
    wide = torch.promote_types(values.dtype, torch.float32)
    terms = values.to(wide)[index[read]] * weights[read, None]
    out = terms.new_zeros(len(ptr) - 1, values.shape[1])
    return out.index_add(0, torch.repeat_interleave(ptr.diff()), terms).to(values.dtype)


def gated(first, activation="silu", limit=None, interleaved=False):
    """`activation` may also be a function."""
    gate, up = (first[:, ::2], first[:, 1::2]) if interleaved else first.tensor_split(2, dim=1)
    if limit is not None:
        # A value on the limit keeps its gradient, which clamp alone drops from torch 2.14 on.
        gate = gate.where(gate <= limit, gate.clamp(max=limit))
        up = up.where(up.abs() <= limit, up.clamp(-limit, limit))
    if activation == "gpt_oss":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return ACTIVATIONS.get(activation, activation)(gate) * up


def experts_formula(index, hidden, weights, gate_up, down, *biases, **gate):
    slots = hidden.new_zeros(*index.shape, hidden.shape[1]) + 0 * hidden[:0].sum()
    per_expert = zip(gate_up, down, *biases, strict=True)
    for expert, (first, second, *added) in enumerate(per_expert):
        first_bias, second_bias = added or (None, None)
        token, choice = torch.where(index == expert)
        rows = linear(gated(linear(hidden[token], first, first_bias), **gate), second, second_bias)
        slots = slots.index_put((token, choice), (rows * weights[token, choice, None]).to(hidden.dtype))
    return [slots.sum(1)]


@dataclass
class Layer:
    index: torch.Tensor
    operands: list[torch.Tensor]  # in the order of NAMES
    grad: torch.Tensor
    options: dict = field(default_factory=dict)

    @classmethod
    def random(cls, device, dtype, tokens, experts, k, width, inner, bias=False, ids=None, **options):
        """`ids` is the range that the slots choose from, by default the experts."""
        randn = partial(torch.randn, device=device, dtype=dtype)
        index = torch.randint(*(ids or (0, experts)), (tokens, k), device=device)
        gate_up = randn(experts, 2 * inner, width) / max(width, 1) ** 0.5
        down = randn(experts, width, inner) / max(inner, 1) ** 0.5
        biases = [randn(experts, 2 * inner), randn(experts, width)] if bias else []
        operands = [randn(tokens, width), randn(tokens, k), gate_up, down, *biases]
        return cls(index, operands, randn(tokens, width), options)

    def transpose_weights(self):
        """In memory, as gpt-oss and Llama 4 have them."""
        self.operands[2:4] = [weights.mT.contiguous().mT for weights in self.operands[2:4]]
        return self

    def operator(self, hidden, *rest):
        return [moe_experts(hidden, self.index, *rest, **self.options)]

    def run(self):
        return outputs_and_gradients(self.operator, self.operands, [self.grad])

    def formula(self, convert, **options):
        formula = partial(experts_formula, self.index, **options)
        return outputs_and_gradients(formula, [convert(t) for t in self.operands], [convert(self.grad)])

    def check(self, results=None):
        if results is None:
            with poisoned_allocations():
                results = self.run()
        exact = self.formula(torch.Tensor.double, **self.options)
        baseline = self.formula(torch.Tensor.contiguous, **self.options)
        layout = {"interleaved": self.options.get("interleaved", False)}
        magnitude = self.formula(lambda tensor: tensor.double().abs(), activation=torch.positive, **layout)
        for name, *tensors in zip(NAMES[: len(exact)], results, exact, baseline, magnitude, strict=True):
            assert_error_rule(*tensors, name=name)


@dataclass
class Fp8Segments:
    inputs: torch.Tensor
    inputs_scale: torch.Tensor
    ptr: torch.Tensor
    other: torch.Tensor
    other_scale: torch.Tensor

    @classmethod
    def random(cls, device, sizes, k, n, before=0, after=0, dtype=torch.float8_e4m3fn):
        def codes(*shape):
            return (torch.randn(shape, device=device) * 30).to(dtype)

        def scales(*shape):
            return torch.randn(shape, device=device).exp() / 100

        ptr = torch.tensor([before, *sizes], device=device).cumsum(0)
        rows, groups, down, across = before + sum(sizes) + after, len(sizes), -(-k // 128), -(-n // 128)
        return cls(codes(rows, k), scales(down, rows).T, ptr, codes(groups, n, k).mT, scales(groups, across, down).mT)

    def run(self, *out_dtype):
        return [segment_matmul_fp8(*vars(self).values(), *out_dtype)]

    def values(self):
        _, k, n = self.other.shape
        of_inputs = self.inputs_scale.repeat_interleave(128, 1)[:, :k]
        of_other = self.other_scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :k, :n]
        return self.inputs.double() * of_inputs, self.other.double() * of_other

    def references(self, out_dtype):
        """The exact result, the baseline and the magnitude."""
        inputs, other = self.values()
        baseline = segment_formula(inputs.bfloat16(), self.ptr, other.bfloat16()).to(out_dtype)
        return segment_formula(inputs, self.ptr, other), baseline, segment_formula(inputs.abs(), self.ptr, other.abs())

    def check(self, out_dtype=torch.bfloat16, result=None):
        if result is None:
            with poisoned_allocations():
                (result,) = self.run(out_dtype)
        assert_error_rule(result, *self.references(out_dtype))
