"""Attention in plain PyTorch under an explicit mask, and the error rule for it."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy
import torch

import tilewright as tw
from tests.helpers.accuracy import assert_error_rule, largest

NAMES = ("out", "lse", "grad_q", "grad_k", "grad_v")


def band(queries, keys, causal=False, window_size=(-1, -1)):
    """[queries, keys]: who sees whom."""
    left, right = window_size[0], 0 if causal else window_size[1]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def within_ranges(starts, ends, keys):
    """[B, Sq, keys], from a range for each query."""
    columns = torch.arange(keys)
    return (columns >= starts.cpu()[..., None]) & (columns < ends.cpu()[..., None])


def _split_mix(state, index):
    bits = state + (index + 1) * numpy.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * numpy.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * numpy.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def dropout_mask(seed, rate, batch, heads, queries, keys):
    """[B, Hq, Sq, Sk]: the weights that stay, as docs/kernels/attention.md defines them."""

    def words(count, side, rows):
        entry, head, row = (index.astype(numpy.uint64) for index in numpy.ogrid[:batch, :count, :rows])
        state = _split_mix(seed.cpu().numpy().view(numpy.uint64), entry << 32 | 2 * head + side)
        return (_split_mix(state, row) >> 32 | 1).astype(numpy.uint32)

    of_keys = words(heads[1], 1, keys).repeat(heads[0] // heads[1], 1)
    return torch.from_numpy(words(heads[0], 0, queries)[..., None] * of_keys[:, :, None] >= int(rate * 2**32))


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
        """`dim` may be a pair, whose second is the values'."""
        dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
        shapes = [(queries, heads[0], dim), (queries, heads[0], value_dim)]
        shapes += [(keys, heads[1], dim), (keys, heads[1], value_dim)]
        q, grad_out, k, v = (torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes)
        tensors = {name: int32(options[name], device) for name in ("key_start", "key_end") if name in options}
        if "dropout_p" in options:
            tensors["dropout_seed"] = torch.randint(-(2**63), 2**63 - 1, [1]).to(device)
        return cls(q, k, v, grad_out, options=options | tensors)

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
        operators = torch.ops.tilewright if "dropout_seed" in self.options else tw
        if self.cu_seqlens:
            return operators.attention_varlen_with_lse(q, k, v, *self.cu_seqlens, **self.options)
        return operators.attention_with_lse(q, k, v, **self.options)

    def run(self):
        """Our results, in the order of NAMES."""
        leaves = [tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v)]
        results = self.forward(*leaves)
        grads = [self.grad_out] if self.grad_lse is None else [self.grad_out, self.grad_lse]
        return [*(result.detach() for result in results), *torch.autograd.grad(results[: len(grads)], leaves, grads)]

    def mask(self):
        """[B, 1, Sq, Sk]"""
        queries, keys = self.q.shape[-3], self.k.shape[-3]
        window = {name: self.options[name] for name in ("causal", "window_size") if name in self.options}
        if (given := self.options.get("key_start", self.options.get("key_end"))) is not None and given.dim() == 2:
            starts, ends = self.options.get("key_start", 0 * given), self.options.get("key_end", 0 * given + keys)
            return (within_ranges(starts, ends, keys) & band(queries, keys, **window))[:, None].to(self.q.device)
        if self.cu_seqlens:
            batch = 1
            parts = [(0, *spans) for spans in zip(*(pairwise(cu.tolist()) for cu in self.cu_seqlens[:2]), strict=True)]
        else:
            batch = len(self.q)
            starts = self.options.get("key_start", torch.tensor([0] * batch)).tolist()
            ends = self.options.get("key_end", torch.tensor([keys] * batch)).tolist()
            parts = [(entry, (0, queries), span) for entry, span in enumerate(zip(starts, ends, strict=True))]
        mask = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
        for entry, (top, bottom), (left, right) in parts:
            mask[entry, 0, top:bottom, left:right] = band(bottom - top, right - left, **window)
        return mask.to(self.q.device)

    def dropout_factors(self):
        """For the weights, in float64: [B, H, Sq, Sk], or 1."""
        if not (rate := self.options.get("dropout_p")):
            return torch.ones((), dtype=torch.float64, device=self.q.device)
        batch, heads = 1 if self.cu_seqlens else len(self.q), (self.q.shape[-2], self.k.shape[-2])
        kept = dropout_mask(self.options["dropout_seed"], rate, batch, heads, self.q.shape[-3], self.k.shape[-3])
        return kept.to(self.q.device, torch.float64) * (1 / (1 - rate) if rate < 1 else 0)

    def in_pages(self, size, spare=2):
        """A packed problem's arguments of attention_paged, in shuffled pages. What no sequence owns is NaN or -1."""
        cu_q, cu_k, longest, _ = self.cu_seqlens
        counts = (-(-cu_k.diff() // size)).tolist()
        order = torch.randperm(sum(counts) + spare, dtype=torch.int32).split([*counts, spare])
        table = torch.full((len(counts), max(counts, default=0) + spare), -1, dtype=torch.int32)
        caches = [each.new_full((sum(counts) + spare, size, *each.shape[1:]), torch.nan) for each in (self.k, self.v)]
        for row, pages, (begin, end) in zip(table, order, pairwise(cu_k.tolist()), strict=False):
            row[: len(pages)], keys = pages, torch.arange(end - begin)
            for cache, tensor in zip(caches, (self.k, self.v), strict=True):
                cache[pages[keys // size], keys % size] = tensor[begin:end]
        return self.q, *caches, table.to(cu_k.device), cu_q, cu_k.diff(), longest


class Formula:
    """Each method returns results in the order of NAMES, with the problem's shapes."""

    def __init__(self, problem):
        self.problem, self.mask, self.factors = problem, problem.mask(), problem.dropout_factors()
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
        out = (weights * self.factors).to(dtype) @ self.spread(leaves[2])
        return self.shaped(out, lse, *torch.autograd.grad([out, lse], leaves, [grad_out, grad_lse]))

    def model(self):
        """Rounds P, O and dS, as any kernel on tensor cores must."""
        dtype = self.problem.q.dtype
        wide = torch.promote_types(dtype, torch.float32)

        def rounded(tensor):
            return tensor.to(dtype).to(wide)

        q, k, v, grad_out, grad_lse = self.operands(wide)
        scores, weights, lse = self.softmax(q, k)
        factors = self.factors.to(wide)
        kept = rounded(weights) * factors
        out = rounded(kept @ self.spread(v))
        delta = (out * grad_out).sum(-1) - grad_lse
        grads = weights * (grad_out @ self.spread(v).mT * factors - delta[..., None])
        grads = rounded(grads * (1 - (scores / self.cap) ** 2) if self.cap else grads) * self.scale
        results = grads @ self.spread(k), self.gather(grads.mT @ q), self.gather(kept.mT @ grad_out)
        return self.shaped(out.to(dtype), lse, *(result.to(dtype) for result in results))

    def magnitudes(self):
        """The formula on absolute values, with the true weights."""
        operands = self.operands(torch.float64)
        _, weights, lse = self.softmax(*operands[:2])
        q, k, v, grad_out, grad_lse = (tensor.abs() for tensor in operands)
        kept = weights * self.factors
        out = kept @ self.spread(v)
        delta = (out * grad_out).sum(-1) + grad_lse
        grads = weights * (grad_out @ self.spread(v).mT * self.factors + delta[..., None]) * abs(self.scale)
        lse = lse.abs() + (weights @ self.spread(k) * q).sum(-1) * abs(self.scale)
        return self.shaped(out, lse, grads @ self.spread(k), self.gather(grads.mT @ q), self.gather(kept.mT @ grad_out))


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
    """Holds all five results, or the first two if those are given, to the error rule. Returns them."""
    results, (sees, rules) = results or problem.run(), references(problem)
    assert len(results) in (2, 5) and torch.equal(results[1] == -torch.inf, ~sees)
    for name, ours, rule in zip(NAMES, [results[0], results[1].where(sees, 0), *results[2:]], rules, strict=False):
        assert_error_rule(ours, *rule, name)
    return results


def random_ranges(rng, batch, queries, keys):
    """`key_start` and `key_end` as lists, in runs, with empty ranges and with keys between that no query sees."""
    starts, ends = [], []
    for _ in range(batch):
        runs = rng.choice([1, 2, 5, queries])
        first = sorted(rng.randint(0, keys) for _ in range(runs))
        longest = rng.choice([1, keys // 8, keys, keys])
        last = list(accumulate((min(start + rng.randint(0, longest), keys) for start in first), max))
        run_of = sorted(rng.randrange(runs) for _ in range(queries))
        starts.append([first[run] for run in run_of])
        ends.append([last[run] for run in run_of])
    return {"key_start": starts, "key_end": ends}
