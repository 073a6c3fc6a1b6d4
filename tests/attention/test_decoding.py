"""Few queries against long keys, which a GPU splits and merges."""

import random

import pytest
import torch

import tilewright as tw
from tests.helpers import promises

from .reference import Problem, assert_accurate, cumulative
from .test_edges import each_dim, poisoned_run
from .test_values import HALVES


def is_split(problem):
    plan = tw.explain(tw.attention, problem.q, problem.k, problem.v, **problem.options)["forward"]
    return plan.name == "forward_decoding" and plan.splits > 1


@each_dim
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("queries", "heads"), [(1, (8, 2)), (1, (2, 2)), (5, (7, 1)), (3, (96, 1)), (2, (71, 1)), (70, (4, 1))], ids=str
)
def test_packed_heads_and_split_keys(gpu, queries, heads, dim, dtype):
    problem = Problem.padded(gpu, 2, queries, 4200, heads, dim, dtype, causal=True).with_lse_gradient()
    assert is_split(problem)
    assert_accurate(problem, poisoned_run(problem))


def test_more_splits_than_the_merge_takes_at_once(gpu):
    assert_accurate(Problem.padded(gpu, 1, 1, 70_000, (4, 1), 72))


@pytest.mark.parametrize("seed", range(4))
def test_seeded_sweep(gpu, seed):
    rng = random.Random(seed)
    for _ in range(15):
        key_heads, count, longest = rng.randint(1, 3), rng.randint(1, 4), rng.randint(600, 5000)
        options = {
            "heads": (key_heads * rng.choice([1, 3, 4, 16]), key_heads),
            "dim": 8 * rng.randint(1, 32),
            "causal": rng.random() < 0.7,
            "window_size": (rng.choice([-1, -1, 5, 1000]), -1),
            "softcap": rng.choice([0.0, 2.0]),
        }
        lengths = [rng.choice([0, rng.randint(1, 40), rng.randint(1, longest), longest]) for _ in range(count)]
        if rng.random() < 0.5:
            cu_q = cumulative([rng.choice([0, 1, 1, 9, 32]) for _ in lengths])
            problem = Problem.packed(gpu, cu_q, cumulative(lengths), spare=2, **options)
        else:
            starts = [rng.randint(0, length) for length in lengths]
            problem = Problem.padded(
                gpu, count, rng.randint(1, 32), longest, key_start=starts, key_end=lengths, **options
            )
        assert_accurate(problem, poisoned_run(problem))


@pytest.mark.parametrize("peak", [0, 2000, 3999])
def test_one_split_outweighs_the_others(gpu, peak):
    problem = Problem.padded(gpu, 1, 1, 4000, (4, 1))
    problem.q[..., 0], problem.k[:, peak, :, 0] = 100, 100
    assert is_split(problem)
    out, _ = problem.forward(problem.q, problem.k, problem.v)
    assert torch.equal(out[0, 0], problem.v[0, peak].expand(4, -1))


def test_nan_in_one_split_reaches_its_own_rows_alone(gpu):
    problem = Problem.padded(gpu, 2, 1, 4000, (4, 2))
    expected = problem.forward(problem.q, problem.k, problem.v)
    problem.k[0, 3000, 0, 0] = torch.nan
    out, lse = problem.forward(problem.q, problem.k, problem.v)
    assert out[0, :, :2].isnan().all() and lse[0, :2].isnan().all()
    promises.assert_same_bits([out[1], out[0, :, 2:]], [expected[0][1], expected[0][0, :, 2:]])


def test_a_bad_key_end_gives_nan(gpu):
    problem = Problem.padded(gpu, 2, 1, 4000, key_end=[4001, 5])
    assert all(result.isnan().all() for result in problem.forward(problem.q, problem.k, problem.v))


def test_a_static_cache_grows_under_one_graph(gpu):
    problem = Problem.padded(gpu, 2, 1, 8192, causal=True, key_end=[1, 900])

    def step():
        return list(problem.forward(problem.q, problem.k, problem.v))

    promises.assert_never_waits(step)
    promises.assert_replays_in_graph(step, lambda: problem.options["key_end"].add_(777))
