"""Each differentiable operator beside its formula in plain PyTorch. Every draw has other offsets and ids."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import randint, randn
from torch.nn.functional import linear

import tilewright as tw
from tests.attention.reference import band
from tests.gemm.cases import segment_formula
from tests.hadamard import reference as rows
from tests.moe.reference import experts_formula, gather_sum_formula


@dataclass
class Case:
    function: Callable
    formula: Callable
    draw: Callable  # the arguments, on the CPU

    def arguments(self, device, dtype):
        return [arg.to(device, dtype if arg.is_floating_point() else arg.dtype) for arg in self.draw()]


def exact(args):
    return [arg.detach().cpu().double() if arg.is_floating_point() else arg.cpu() for arg in args]


def assert_near(actual, expected, dtype):
    """In norm, and a few roundings wide."""
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape
        error = (one.detach().cpu().double() - other).norm()
        assert error <= (0.04 if dtype == torch.bfloat16 else 1e-4) * other.norm() + 1e-6, (error, other.norm())


def offsets(count, most, dtype=torch.int64):
    return randint(most + 1, [count + 1]).sort().values.to(dtype)


def cu_seqlens(count, most):
    return offsets(count, most, torch.int32).index_fill(0, torch.tensor(0), 0)


def signs():
    return rows.random_signs(64, "cpu", torch.int8)


def packed():
    return tw.pq2_quantize(randint(-1, 2, (24, 128)) / 8)


def causal_attention(q, k, v, keys=None):
    """Of one sequence. A query without keys gets 0, and an lse of 0."""
    k, v = (each[:keys].repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    sees = band(len(q), len(k), causal=True)
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~sees & sees.any(1, keepdim=True), -torch.inf)
    lse = scores.logsumexp(2).where(sees.any(1), 0)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2) * sees, v), lse


def padded_formula(q, k, v, key_end):
    return [torch.stack(each) for each in zip(*map(causal_attention, q, k, v, key_end.tolist()), strict=True)]


def packed_formula(q, k, v, cu_q, cu_k):
    spans = zip(pairwise([*cu_q.tolist(), len(q)]), pairwise([*cu_k.tolist(), int(cu_k[-1])]), strict=True)
    outs, lses = zip(*(causal_attention(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans), strict=True)
    return [torch.cat(outs), torch.cat(lses, 1)]


def with_finite_lse(results):
    return [results[0], results[1].where(results[1].isfinite(), 0)]


def add_norm_formula(x, residual, weight, signs):
    return [rows.hadamard(rows.rms_norm(x + residual, weight), 32, signs), x + residual]


WITH_TANGENTS = {
    "segment_matmul": Case(
        lambda *args: [tw.segment_matmul(*args)],
        lambda *args: [segment_formula(*args)],
        lambda: (randn(20, 16), offsets(3, 20), randn(3, 16, 8), randn(3, 8)),
    ),
    "grouped_matmul": Case(
        lambda a, b, c, d, e, f: tw.grouped_matmul([a, b], [c, d], [e, f]),
        lambda a, b, c, d, e, f: [a @ c + e, b @ d + f],
        lambda: (randn(5, 8), randn(3, 7), randn(8, 16), randn(7, 2), randn(16), randn(2)),
    ),
    "linear": Case(
        lambda *args: [tw.linear(*args)],
        lambda *args: [linear(*args)],
        lambda: (randn(2, 5, 16), randn(8, 16), randn(8)),
    ),
    "pq2_linear": Case(
        lambda *args: [tw.pq2_linear(*args)],
        lambda x, packed, bias: [linear(x, tw.pq2_dequantize(packed).double(), bias)],
        lambda: (randn(5, 128), packed(), randn(24)),
    ),
    "gather_sum": Case(
        lambda *args: [tw.gather_sum(*args)],
        lambda *args: [gather_sum_formula(*args)],
        lambda: (randn(6, 8), randint(6, [30]), offsets(4, 30), randn(30)),
    ),
    "hadamard": Case(
        lambda x, signs: [tw.hadamard(x, 32, signs), tw.hadamard(x, 64, signs, inverse=True)],
        lambda x, signs: [rows.hadamard(x, 32, signs), rows.hadamard(x, 64, signs, inverse=True)],
        lambda: (randn(3, 64), signs()),
    ),
    "rms_norm": Case(
        lambda *args: [tw.rms_norm(*args)], lambda *args: [rows.rms_norm(*args)], lambda: (randn(3, 40), randn(40))
    ),
    "rms_norm_hadamard": Case(
        lambda x, weight, signs: [tw.rms_norm_hadamard(x, weight, block=32, signs=signs)],
        lambda x, weight, signs: [rows.hadamard(rows.rms_norm(x, weight), 32, signs)],
        lambda: (randn(3, 64), randn(64), signs()),
    ),
    "add_rms_norm_hadamard": Case(
        lambda x, residual, weight, signs: list(tw.add_rms_norm_hadamard(x, residual, weight, block=32, signs=signs)),
        add_norm_formula,
        lambda: (randn(3, 64), randn(3, 64), randn(64), signs()),
    ),
    "swiglu": Case(
        lambda *args: [tw.swiglu(*args)], lambda *args: [rows.swiglu(*args)], lambda: (randn(3, 40), randn(3, 40))
    ),
    "swiglu_hadamard": Case(
        lambda gate, up, signs: [tw.swiglu_hadamard(gate, up, 32, signs)],
        lambda gate, up, signs: [rows.hadamard(rows.swiglu(gate, up), 32, signs)],
        lambda: (randn(3, 64), randn(3, 64), signs()),
    ),
}

ATTENTION = {
    "attention": Case(
        lambda q, k, v, key_end: with_finite_lse(tw.attention_with_lse(q, k, v, causal=True, key_end=key_end)),
        padded_formula,
        lambda: (randn(2, 9, 4, 16), randn(2, 12, 2, 16), randn(2, 12, 2, 8), randint(4, 13, [2]).int()),
    ),
    "attention_varlen": Case(
        lambda *args: with_finite_lse(tw.attention_varlen_with_lse(*args, 20, 24, causal=True)),
        packed_formula,
        lambda: (randn(20, 4, 16), randn(24, 2, 16), randn(24, 2, 8), cu_seqlens(3, 20), cu_seqlens(3, 24)),
    ),
}

EXPERTS = Case(
    lambda *args: [tw.moe_experts(*args)],
    lambda hidden, index, *rest: experts_formula(index, hidden, *rest),
    lambda: (
        *(randn(10, 32), randint(-1, 4, (10, 2)), randn(10, 2)),
        *(randn(3, 32, 32) / 6, randn(3, 32, 16) / 4, randn(3, 32), randn(3, 32)),
    ),
)

CASES = WITH_TANGENTS | ATTENTION | {"moe_experts": EXPERTS}
