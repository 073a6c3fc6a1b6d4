"""A range of keys for each query."""

import random
from itertools import pairwise

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_reproducible, assert_same_bits, poisoned_allocations

from .reference import Problem, assert_accurate, cumulative, random_ranges
from .test_values import HALVES, each_mask

DIMS = [64, 128, 192, (192, 128), 256]


def packing(lengths):
    spans = [(begin, end) for begin, end in pairwise(cumulative(lengths)) for _ in range(begin, end)]
    return {"key_start": [[begin for begin, _ in spans]], "key_end": [[end for _, end in spans]]}


@pytest.mark.parametrize("dim", DIMS, ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("options", [{"causal": True}, {"softcap": 2.0, "window_size": (150, 40)}], ids=str)
def test_packing_in_each_kernel(device, dim, dtype, options):
    with poisoned_allocations():
        assert_accurate(Problem.padded(device, 1, 500, 500, (2, 1), dim, dtype, **packing([70, 1, 400, 29]), **options))


@each_mask
@pytest.mark.parametrize("side", ["key_start", "key_end"])
def test_one_side_alone(device, side, mask):
    ranges = random_ranges(random.Random(0), 2, 200, 330)
    assert_accurate(Problem.padded(device, 2, 200, 330, **{side: ranges[side]}, **mask).with_lse_gradient())


@pytest.mark.parametrize("seed", range(40))
def test_random_ranges(device, seed):
    rng = random.Random(seed)
    batch, queries, keys = rng.randint(1, 2), rng.choice([1, 7, 65, 300, 600]), rng.choice([3, 128, 300, 900])
    options = rng.choice([{}, {}, {"causal": True}, {"window_size": (200, 100)}]) | random_ranges(
        rng, batch, queries, keys
    )
    options |= rng.choice([{}, {}, {"softcap": 1.0}, {"dropout_p": 0.3}, {"deterministic": False}])
    problem = Problem.padded(
        device, batch, queries, keys, rng.choice([(1, 1), (3, 1)]), rng.choice([24, *DIMS]), **options
    )
    for entry, (starts, ends) in enumerate(zip(options["key_start"], options["key_end"], strict=True)):
        for tensor in (problem.k, problem.v):
            tensor[entry, : starts[0]] = tensor[entry, ends[-1] :] = torch.nan
    with poisoned_allocations():
        assert_accurate(problem)


@pytest.mark.parametrize("dim", [64, 256])
def test_key_blocks_that_no_query_sees_between_two_that_one_block_does(device, dim):
    starts, ends = [[0] * 20 + [900] * 20], [[30] * 20 + [1000] * 20]
    assert_accurate(Problem.padded(device, 1, 40, 1000, (1, 1), dim, key_start=starts, key_end=ends))


def test_the_window_aligns_with_all_the_keys(device):
    """With one bound for the entry it aligns with that bound."""
    problem = Problem.padded(device, 1, 4, 10, causal=True, key_end=[[8] * 4])
    counts = problem.forward(0 * problem.q, problem.k, problem.v)[1].exp().round()
    assert counts[0, 0].tolist() == [7, 8, 8, 8]


def test_ranges_that_hide_nothing_change_no_bit(device):
    problem = Problem.padded(device, 2, 300, 400, dim=128, causal=True)
    expected = problem.run()
    problem.options["key_start"] = torch.zeros(1, 1, dtype=torch.int32).expand(2, 300)
    assert_same_bits(problem.run(), expected)


def test_the_bits_repeat(device):
    length = 4000 if device.type == "cuda" else 1000
    problem = Problem.padded(device, 1, length, length, **packing([length // 4, 3 * length // 4]), causal=True)
    assert_reproducible(problem.run, device)


@pytest.mark.parametrize("dim", [64, (192, 128)], ids=str)
def test_hopper_keeps_its_kernels(dim):
    problem = Problem.padded("meta", 1, 500, 500, dim=dim, **packing([500]))
    choices = tw.explain(tw.attention, problem.q, problem.k, problem.v, **problem.options, gpu=tw.H100)
    assert [choice.name for choice in choices.values()] == ["forward_sm90", "backward_sm90"]
