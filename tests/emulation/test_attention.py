"""Attention's portable kernels, on emulated AMD chips."""

import random

import pytest
import torch

from tests.attention.conftest import time_limit  # noqa: F401
from tests.attention.reference import Problem, assert_accurate, random_ranges
from tests.attention.test_ranges import packing


def run(ops, problem):
    q, k, v, options = problem.q, problem.k, problem.v, dict(problem.options)
    if bounds := problem.cu_seqlens:
        out, lse = ops.attention_varlen_with_lse(q, k, v, *bounds, **options)
    else:
        out, lse = ops.attention_with_lse(q, k, v, **options)
        bounds = (options.pop("key_start", None), options.pop("key_end", None), 0, 0)
    grads = ops._attention_backward(problem.grad_out, problem.grad_lse, q, k, v, out, lse, *bounds, **options)
    return [out, lse, *grads]


def check(ops, problem):
    assert_accurate(problem, run(ops, problem))


@pytest.mark.parametrize(
    ("dim", "dtype", "options"),
    [
        (64, torch.bfloat16, {"causal": True}),
        (40, torch.float16, {"window_size": (30, 50), "deterministic": False}),
        (128, torch.float16, {"causal": True, "softcap": 2.0}),
        (200, torch.bfloat16, {"window_size": (20, 0), "softmax_scale": -0.1}),
    ],
    ids=str,
)
def test_training(emulated, dim, dtype, options):
    check(emulated, Problem.padded("cpu", 1, 135, 150, (2, 1), dim, dtype, **options).with_lse_gradient())


def test_items_that_take_a_whole_group(emulated):
    check(emulated, Problem.padded("cpu", 6, 40, 20, (4, 2), 8))


def test_packed_sequences(emulated):
    check(emulated, Problem.packed("cpu", [0, 70, 70, 107], [0, 33, 40, 130], spare=3, heads=(1, 1), causal=True))


@pytest.mark.parametrize(("queries", "heads", "dim"), [(1, (4, 1), 128), (14, (5, 1), 16), (2, (1, 1), 136)], ids=str)
def test_decoding(emulated, queries, heads, dim):
    check(emulated, Problem.padded("cpu", 1, queries, 520, heads, dim, causal=True, key_start=[9], key_end=[300]))


def test_decoding_with_lanes_that_share_the_merge(emulated):
    check(emulated, Problem.padded("cpu", 1, 1, 1300, (2, 1), 8))


@pytest.mark.parametrize("dims", [(72, 24), (16, 136)], ids=str)
def test_another_head_size_for_values(emulated, dims):
    check(emulated, Problem.packed("cpu", [0, 40], [0, 70], spare=2, heads=(2, 1), dim=dims))
    check(emulated, Problem.padded("cpu", 1, 1, 520, (1, 1), dims))


@pytest.mark.parametrize(("seed", "queries"), [(0, 140), (1, 140), (2, 70), (3, 5)])
def test_random_ranges(emulated, seed, queries):
    ranges = random_ranges(random.Random(seed), 2, queries, 300)
    check(emulated, Problem.padded("cpu", 2, queries, 300, (1, 1), 8, causal=seed == 1, **ranges))


def test_packing_by_ranges(emulated):
    check(emulated, Problem.padded("cpu", 1, 230, 230, (2, 1), 16, causal=True, **packing([30, 200])))


@pytest.mark.parametrize("dim", [16, 72, 136])
def test_dropout(emulated, dim):
    check(emulated, Problem.packed("cpu", [0, 3, 70], [0, 9, 90], heads=(2, 1), dim=dim, softcap=2.0, dropout_p=0.3))


@pytest.mark.parametrize(("cu_q", "size"), [([0, 1, 3], 16), ([0, 1, 50], 48)], ids=str)
def test_pages(emulated, cu_q, size):
    problem = Problem.packed("cpu", cu_q, [0, 530, 600], spare=1, heads=(2, 1), dim=16, causal=True)
    assert_accurate(problem, emulated.attention_paged_with_lse(*problem.in_pages(size), causal=True))
