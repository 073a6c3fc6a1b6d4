"""Sequences are cut, padded, packed, paged and reordered, and every token keeps the bits of a prefill alone."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tests.helpers.promises import assert_same_bits, poisoned_allocations

HUGE = 3e4  # fills what no query sees


@dataclass
class Piece:
    """The queries from `begin` to `end` of a sequence, whose keys before `dropped` have left the cache."""

    sequence: int
    begin: int
    end: int
    dropped: int = 0


class Batch:
    def __init__(self, rng, device, lengths=None):
        self.rng, self.device, on_gpu = rng, device, device.type == "cuda"
        dtype = rng.choice([torch.bfloat16, torch.float16])
        dim, value_dim = rng.choice([(128, 128)] * 3 + [(64, 64)] * 2 + [(96, 96), (40, 24), (256, 256), (192, 128)])
        key_heads, group = rng.choice([(2, 4), (1, 8), (2, 1), (1, 7), (1, 16)] if on_gpu else [(1, 2)])
        longest = rng.choice([300, 1100, 4500]) if on_gpu else 400
        self.lengths = lengths or [longest, *(rng.randint(1, longest) for _ in range(3))]
        self.left = rng.choice([-1, -1, 23, 127, 300, 700])
        self.options = {"causal": True, "window_size": (self.left, 0), "softcap": rng.choice([0.0, 0.0, 30.0])}
        growth = rng.choice([0, 0, 12])  # with it, the softmax's reference moves again and again

        def sequence(length):
            q, k, v = (
                torch.randn(length, heads, width, device=device)
                for heads, width in [(key_heads * group, dim), (key_heads, dim), (key_heads, value_dim)]
            )
            k *= torch.linspace(1, 1 + growth, length, device=device)[:, None, None]
            return [each.to(dtype) for each in (q * (1 + (growth > 0)), k, v)]

        self.tensors = list(map(sequence, self.lengths))
        self.alone = [tw.attention_with_lse(*(each[None] for each in qkv), **self.options) for qkv in self.tensors]

    def integers(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def pieces(self, queries, drops=False):
        """In a new order, and some sequences twice. `queries` is their most."""
        pieces = []
        for sequence in self.rng.choices(range(len(self.lengths)), k=self.rng.choice([1, 5])):
            end = self.rng.choice([self.lengths[sequence], self.rng.randint(1, self.lengths[sequence])])
            begin = max(end - self.rng.choice([queries, self.rng.randint(1, queries)]), 0)
            most_dropped = max(begin - self.left, 0) if drops and self.left >= 0 else 0
            pieces.append(Piece(sequence, begin, end, self.rng.choice([most_dropped, most_dropped // 2])))
        return pieces

    def operands(self, piece):
        q, k, v = self.tensors[piece.sequence]
        return q[piece.begin : piece.end], k[piece.dropped : piece.end], v[piece.dropped : piece.end]

    def offsets(self, pieces):
        return self.integers(piece.dropped for piece in pieces) if any(piece.dropped for piece in pieces) else None

    def check(self, pieces, results):
        for piece, (out, lse) in zip(pieces, results, strict=True):
            rows, (whole_out, whole_lse) = slice(piece.begin, piece.end), self.alone[piece.sequence]
            assert_same_bits([out, lse], [whole_out[0, rows], whole_lse[0, :, rows]])

    def check_packed(self, pieces, out, lse):
        sizes = [piece.end - piece.begin for piece in pieces]
        self.check(pieces, zip(out.split(sizes), lse.split(sizes, 1), strict=True))

    def padded(self, pieces):
        operands = list(map(self.operands, pieces))
        starts = [self.rng.choice([0, self.rng.randint(0, 200)]) for _ in pieces]
        ends = [start + len(k) for start, (_, k, _) in zip(starts, operands, strict=True)]
        queries, capacity = max(len(q) for q, _, _ in operands), max(ends) + self.rng.choice([0, 900])
        q, k, v = (
            like.new_full((len(pieces), rows, *like.shape[1:]), HUGE)
            for like, rows in zip(operands[0], (queries, capacity, capacity), strict=True)
        )
        for row, (own_q, own_k, own_v) in enumerate(operands):
            keys = slice(starts[row], ends[row])
            q[row, -len(own_q) :], k[row, keys], v[row, keys] = own_q, own_k, own_v
        bounds = {
            "key_start": self.integers(starts),
            "key_end": self.integers(ends),
            "key_offset": self.offsets(pieces),
        }
        out, lse = tw.attention_with_lse(q, k, v, **bounds, **self.options)
        counts = [len(own_q) for own_q, _, _ in operands]
        self.check(pieces, [(out[row, -count:], lse[row, :, -count:]) for row, count in enumerate(counts)])

    def packed(self, pieces):
        parts = list(zip(*map(self.operands, pieces), strict=True))
        cu_q, cu_k = (self.integers(accumulate(map(len, each), initial=0)) for each in parts[:2])
        bounds = (cu_q, cu_k, max(map(len, parts[0])), self.rng.choice([max, sum])(map(len, parts[1])))
        results = tw.attention_varlen_with_lse(
            *map(torch.cat, parts), *bounds, key_offset=self.offsets(pieces), **self.options
        )
        self.check_packed(pieces, *results)

    def paged(self, pieces):
        qs, ks, vs = zip(*map(self.operands, pieces), strict=True)
        size = self.rng.choice([16, 48, 256])
        width = max(map(len, ks)) // size + self.rng.choice([1, 9])
        table = torch.randperm(len(pieces) * width, device=self.device).view(-1, width)
        caches = [parts[0].new_full((table.numel() * size, *parts[0].shape[1:]), HUGE) for parts in (ks, vs)]
        for pages, *own in zip(table, ks, vs, strict=True):
            slots = (pages[:, None] * size + torch.arange(size, device=self.device)).flatten()[: len(own[0])]
            caches[0][slots], caches[1][slots] = own
        bounds = (
            table.int(),
            self.integers(accumulate(map(len, qs), initial=0)),
            self.integers(map(len, ks)),
            max(map(len, qs)),
        )
        caches = [cache.unflatten(0, (-1, size)) for cache in caches]
        self.check_packed(pieces, *tw.attention_paged_with_lse(torch.cat(qs), *caches, *bounds, **self.options))

    def ranged(self, pieces, last_queries):
        """Whole beginnings of sequences end to end in one row, of which only the last queries are given."""
        pieces = [Piece(piece.sequence, 0, piece.end) for piece in pieces]
        q, k, v = (torch.cat(parts)[None] for parts in zip(*map(self.operands, pieces), strict=True))
        firsts = accumulate((piece.end for piece in pieces), initial=0)
        start = self.integers(first for first, piece in zip(firsts, pieces, strict=False) for _ in range(piece.end))
        out, lse = tw.attention_with_lse(
            q[:, -last_queries:], k, v, key_start=start[None, -last_queries:], **self.options
        )
        expected = [[each[0] for each in self.alone[piece.sequence]] for piece in pieces]
        whole_out = torch.cat([own[: piece.end] for piece, (own, _) in zip(pieces, expected, strict=True)])
        whole_lse = torch.cat([own[:, : piece.end] for piece, (_, own) in zip(pieces, expected, strict=True)], 1)
        assert_same_bits([out[0], lse[0]], [whole_out[-last_queries:], whole_lse[:, -last_queries:]])


@pytest.mark.parametrize("seed", range(40))
def test_every_form_of_a_call(device, rng, seed):
    if device.type == "cpu" and seed >= 10:
        pytest.skip("the CPU has one kernel")
    batch = Batch(rng, device)
    with poisoned_allocations():
        for queries in (1, 2, 20, 500):
            batch.padded(batch.pieces(queries, drops=rng.random() < 0.5))
            batch.packed(batch.pieces(queries, drops=rng.random() < 0.5))
            batch.paged(batch.pieces(queries))
            batch.ranged(batch.pieces(1), queries)
        batch.ranged(batch.pieces(1), 10**6)


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_that_fills_the_gpu(gpu, rng, seed):
    batch = Batch(rng, gpu, [900, 333])
    pieces = [
        Piece(index % 2, end - 1, end) for index in range(600) for end in [rng.randint(1, batch.lengths[index % 2])]
    ]
    batch.packed(pieces)


@pytest.mark.parametrize("seed", range(6))
def test_the_bits_are_right_and_the_same_with_a_gradient(device, rng, seed):
    batch = Batch(rng, device, [390])
    q, k, v = (each[None].requires_grad_() for each in batch.tensors[0])
    options = batch.options | {"softcap": 0.0}
    out = tw.attention(q, k, v, **options)
    with torch.no_grad():
        assert_same_bits([tw.attention(q, k, v, **options)], [out])
    distance = torch.arange(390, device=device)[:, None] - torch.arange(390, device=device)
    seen = (distance >= 0) & (distance <= (batch.left if batch.left >= 0 else 390))
    wide = [each.detach().double().requires_grad_() for each in (q, k, v)]
    exact = scaled_dot_product_attention(*(each.transpose(1, 2) for each in wide), seen, enable_gqa=True).transpose(
        1, 2
    )
    grad = torch.randn_like(out)
    pairs = zip(
        [out, *torch.autograd.grad(out, [q, k, v], grad)],
        [exact, *torch.autograd.grad(exact, wide, grad.double())],
        strict=True,
    )
    for actual, expected in pairs:
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_queries_without_keys(device):
    q, k = (torch.randn(2, rows, 2, 64, device=device, dtype=torch.bfloat16) for rows in (1, 600))
    ends = torch.tensor([0, 600], dtype=torch.int32, device=device)
    with poisoned_allocations():
        out, lse = tw.attention_with_lse(q, k, k, key_end=ends)
    assert not out[0].any() and (lse[0] == -torch.inf).all() and lse[1].isfinite().all()


def test_bad_bounds_give_nan_on_a_gpu(gpu):
    q, k = (torch.randn(2, rows, 2, 64, device=gpu, dtype=torch.bfloat16) for rows in (1, 600))
    assert tw.attention(q, k, k, key_end=torch.tensor([601, 5], dtype=torch.int32, device=gpu)).isnan().all()


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dim", "name"),
    [
        (1, 1, 32768, 128, "forward_two_passes"),
        (512, 1, 2048, 128, "forward_decoding"),
        (1, 1, 100, 128, "forward_decoding"),
        (2, 4096, 4096, 128, "forward_sm90"),
        (2, 4096, 4096, 256, "forward_portable"),
    ],
)
def test_which_kernel_runs(batch, queries, keys, dim, name):
    q, k = (
        torch.empty(batch, *sizes, dim, dtype=torch.bfloat16, device="meta") for sizes in [(queries, 32), (keys, 8)]
    )
    choice = tw.explain(tw.attention, q, k, k, causal=True, gpu=tw.H100)["forward"]
    assert choice.name == name and choice.blocks >= min(132, 8 * keys // 128)


def test_bad_key_offsets():
    q, offset = torch.zeros(2, 3, 1, 8), torch.zeros(2, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"key_offset must have shape \[B\] = \[2\], got \[1\]"):
        tw.attention(q, q, q, key_offset=offset[:1])
    with pytest.raises(RuntimeError, match="key_offset must be None beside a range for each query"):
        tw.attention(q, q, q, key_start=offset[:, None].expand(2, 3), key_offset=offset)
