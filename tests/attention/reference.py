"""Attention in plain PyTorch under an explicit mask, and the error rule for it."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch

import tilewright as tw
from tests.helpers.accuracy import assert_error_rule, largest

NAMES = ("out", "lse", "grad_q", "grad_k", "grad_v")


def band(queries, keys, causal=False, window_size=(-1, -1)):
    """[queries, keys]: who sees whom."""
    left, right = window_size[0], 0 if causal else window_size[1]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def cumulative(lengths):
    return list(accumulate(lengths, initial=0))


@dataclass
class Problem:
    """Tensors [B, S, H, D], or [total, H, D] if there are `cu_seqlens`, and all that a call takes."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None = None
    cu_seqlens: tuple | None = None
    options: dict = field(default_factory=dict)

    @classmethod
    def padded(cls, device, batch, queries, keys, heads=(4, 2), dim=64, dtype=torch.bfloat16, **options):
        def randn(rows, count):
            return torch.randn(batch, rows, count, dim, device=device).to(dtype)

        ranges = {name: int32(options[name], device) for name in ("key_start", "key_end") if name in options}
        q, grad_out, k, v = (randn(*sizes) for sizes in 2 * [(queries, heads[0])] + 2 * [(keys, heads[1])])
        return cls(q, k, v, grad_out, options=options | ranges)

    @classmethod
    def packed(cls, device, cu_q, cu_k=None, spare=0, **options):
        """`spare` tokens follow the last sequence."""
        cu_k = cu_k or cu_q
        whole = cls.padded(device, 1, cu_q[-1] + spare, cu_k[-1] + spare, **options)
        longest = [max((end - begin for begin, end in pairwise(cu)), default=0) for cu in (cu_q, cu_k)]
        cu_seqlens = (int32(cu_q, device), int32(cu_k, device), *longest)
        return cls(whole.q[0], whole.k[0], whole.v[0], whole.grad_out[0], None, cu_seqlens, whole.options)

    def with_lse_gradient(self):
        *batch, rows, heads, _ = self.q.shape
        dtype = torch.promote_types(self.q.dtype, torch.float32)
        self.grad_lse = torch.randn(*batch, heads, rows, dtype=dtype, device=self.q.device)
        return self

    def forward(self, q, k, v):
        if self.cu_seqlens:
            return tw.attention_varlen_with_lse(q, k, v, *self.cu_seqlens, **self.options)
        return tw.attention_with_lse(q, k, v, **self.options)

    def run(self):
        """Our results, in the order of NAMES."""
        leaves = [tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v)]
        results = self.forward(*leaves)
        grads = [self.grad_out] if self.grad_lse is None else [self.grad_out, self.grad_lse]
        return [*(result.detach() for result in results), *torch.autograd.grad(results[: len(grads)], leaves, grads)]

    def mask(self):
        """[B, 1, Sq, Sk]"""
        queries, keys = self.q.shape[-3], self.k.shape[-3]
        if self.cu_seqlens:
            batch = 1
            parts = [(0, *spans) for spans in zip(*(pairwise(cu.tolist()) for cu in self.cu_seqlens[:2]), strict=True)]
        else:
            batch = len(self.q)
            starts = self.options.get("key_start", torch.tensor([0] * batch)).tolist()
            ends = self.options.get("key_end", torch.tensor([keys] * batch)).tolist()
            parts = [(entry, (0, queries), span) for entry, span in enumerate(zip(starts, ends, strict=True))]
        window = {name: self.options[name] for name in ("causal", "window_size") if name in self.options}
        mask = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
        for entry, (top, bottom), (left, right) in parts:
            mask[entry, 0, top:bottom, left:right] = band(bottom - top, right - left, **window)
        return mask.to(self.q.device)


class Formula:
    """Each method returns results in the order of NAMES, with the problem's shapes."""

    def __init__(self, problem):
        self.problem, self.mask = problem, problem.mask()
        self.group = problem.q.shape[-2] // problem.k.shape[-2]
        self.scale = problem.options.get("softmax_scale", problem.q.shape[-1] ** -0.5)
        self.cap = problem.options.get("softcap", 0)
        self.sees = self.mask.any(-1, keepdim=True)

    def operands(self, dtype):
        """[B, H, S, D], with zeros in place of the NaN that tests put where nothing may read."""
        tensors = (self.problem.q, self.problem.k, self.problem.v, self.problem.grad_out)
        batched = (tensor if tensor.dim() == 4 else tensor[None] for tensor in tensors)
        q, k, v, grad_out = (tensor.transpose(1, 2).to(dtype).nan_to_num(0).contiguous() for tensor in batched)
        grad_lse = q.new_zeros(q.shape[:3]) if self.problem.grad_lse is None else self.problem.grad_lse
        return q, k, v, grad_out, grad_lse.view(q.shape[:3]).to(dtype)

    def shaped(self, out, lse, *grads):
        out, *grads = (tensor.detach().transpose(1, 2) for tensor in (out, *grads))
        return [tensor[0] if self.problem.cu_seqlens else tensor for tensor in (out, lse.detach(), *grads)]

    def spread(self, tensor):
        return tensor.repeat_interleave(self.group, 1)

    def gather(self, tensor):
        return tensor.unflatten(1, (-1, self.group)).sum(2)

    def softmax(self, q, k):
        """The scores, the weights, and lse with 0 for a row without keys."""
        scores = q @ self.spread(k).mT * self.scale
        scores = self.cap * torch.tanh(scores / self.cap) if self.cap else scores
        masked = scores.masked_fill(~self.mask & self.sees, -torch.inf)
        return scores, masked.softmax(-1) * self.sees, masked.logsumexp(-1) * self.sees[..., 0]

    def plain(self, dtype):
        q, k, v, grad_out, grad_lse = self.operands(dtype)
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        _, weights, lse = self.softmax(*leaves[:2])
        out = weights @ self.spread(leaves[2])
        return self.shaped(out, lse, *torch.autograd.grad([out, lse], leaves, [grad_out, grad_lse]))

    def model(self):
        """Rounds P, O and dS, as any kernel on tensor cores must."""
        dtype = self.problem.q.dtype
        wide = torch.promote_types(dtype, torch.float32)

        def rounded(tensor):
            return tensor.to(dtype).to(wide)

        q, k, v, grad_out, grad_lse = self.operands(wide)
        scores, weights, lse = self.softmax(q, k)
        out = rounded(rounded(weights) @ self.spread(v))
        delta = (out * grad_out).sum(-1) - grad_lse
        grads = weights * (grad_out @ self.spread(v).mT - delta[..., None])
        grads = rounded(grads * (1 - (scores / self.cap) ** 2) if self.cap else grads) * self.scale
        results = grads @ self.spread(k), self.gather(grads.mT @ q), self.gather(rounded(weights).mT @ grad_out)
        return self.shaped(out.to(dtype), lse, *(result.to(dtype) for result in results))

    def magnitudes(self):
        """The formula on absolute values, with the true weights."""
        operands = self.operands(torch.float64)
        _, weights, lse = self.softmax(*operands[:2])
        q, k, v, grad_out, grad_lse = (tensor.abs() for tensor in operands)
        out = weights @ self.spread(v)
        delta = (out * grad_out).sum(-1) + grad_lse
        grads = weights * (grad_out @ self.spread(v).mT + delta[..., None]) * abs(self.scale)
        lse = lse.abs() + (weights @ self.spread(k) * q).sum(-1) * abs(self.scale)
        return self.shaped(
            out, lse, grads @ self.spread(k), self.gather(grads.mT @ q), self.gather(weights.mT @ grad_out)
        )


def references(problem):
    """Where lse is finite, and the error rule's arguments for each result. lse's baseline is the model's float32."""
    formula, rules = Formula(problem), []
    allowance = 2**-20 if (formula.mask.sum(-1) >= 16).any() else 2**-10
    evaluated = formula.plain(torch.float64), formula.plain(problem.q.dtype), formula.model(), formula.magnitudes()
    for name, exact, plain, model, magnitude in zip(NAMES, *evaluated, strict=True):
        baselines = [model] if name == "lse" else [plain, model]
        worse = max(baselines, key=lambda baseline, exact=exact: largest(baseline.double() - exact))
        rules.append((exact, worse, magnitude, 2**-20 if name == "lse" else allowance))
    return formula.sees[..., 0].expand(-1, problem.q.shape[-2], -1).reshape(rules[1][0].shape), rules


def assert_accurate(problem, results=None):
    """Holds all five results to the error rule, and returns them."""
    results, (sees, rules) = results or problem.run(), references(problem)
    assert torch.equal(results[1] == -torch.inf, ~sees)
    for name, ours, rule in zip(NAMES, [results[0], results[1].where(sees, 0), *results[2:]], rules, strict=True):
        assert_error_rule(ours, *rule, name)
    return results
