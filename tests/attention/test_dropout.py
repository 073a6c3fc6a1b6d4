"""Dropout: its results under a known mask, the mask's statistics, and how it follows torch's generator."""

from itertools import combinations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.helpers.promises import assert_reproducible, assert_same_bits, poisoned_allocations

from .reference import Problem, assert_accurate, int32
from .test_values import HALVES, each_mask


@each_mask
@pytest.mark.parametrize("dim", [64, 128, (192, 128)], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_against_a_reference_with_the_same_mask(device, dtype, dim, mask):
    with poisoned_allocations():
        assert_accurate(Problem.padded(device, 2, 150, 270, (2, 1), dim, dtype, dropout_p=0.2, **mask))


@pytest.mark.parametrize("rate", [1e-12, 0.1, 0.97, 1.0])
def test_with_packing_and_a_cap(device, rate):
    problem = Problem.packed(device, [0, 150, 150, 220], [0, 170, 180, 300], spare=3, softcap=2.0, dropout_p=rate)
    assert_accurate(problem.with_lse_gradient())


def test_few_queries(device):
    assert_accurate(Problem.padded(device, 2, 2, 700, key_start=[5, 0], key_end=[700, 600], dropout_p=0.5))


def test_float64():
    assert_accurate(Problem.padded("cpu", 1, 40, 50, dtype=torch.float64, dropout_p=0.1))


def drawn_mask(device, rate):
    """[B, H, Sq, Sk], as the operator itself shows it: each key's value is a feature of its own."""
    q = torch.zeros(2, 256, 4, 8, dtype=torch.bfloat16, device=device)
    v = torch.eye(256, dtype=q.dtype, device=device)[None, :, None].expand(2, -1, 2, -1)
    out = tw.attention(q, q[:, :, :2], v, dropout_p=rate).transpose(1, 2)
    torch.testing.assert_close(out.amax(), q.new_tensor(1 / 256 / (1 - rate)))
    return (out > 0).double().cpu()


def assert_standard_normal(scores):
    """Of many statistics that would each have a mean of 0 and a variance of 1."""
    spread = scores.numel() ** -0.5
    assert scores.abs().max() < 6.5 and scores.mean().abs() < 5 * spread and (scores.std() - 1).abs() < 5 * spread


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_rate_and_independence(device, rate):
    draws = (torch.stack([drawn_mask(device, rate) for _ in range(2)]) - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    assert draws.mean().abs() < 4 * draws.numel() ** -0.5
    planes = draws.flatten(0, 2)  # of each call, batch entry and head
    assert_standard_normal(torch.stack([(a * b).sum() / 256 for a, b in combinations(planes, 2)]))
    for lines in (planes, planes.mT):
        assert_standard_normal(lines.sum(-1) / 16)
        long_lines = lines.transpose(0, 1).flatten(1)
        assert_standard_normal((long_lines @ long_lines.T / 64)[torch.ones(256, 256).triu(1).bool()])
    # The products at a rectangle's corners are related, which their leading bits must not show.
    corners = planes[:, ::2, ::2] * planes[:, 1::2, ::2] * planes[:, ::2, 1::2] * planes[:, 1::2, 1::2]
    assert corners.mean().abs() < 4 * corners.numel() ** -0.5


def training_step(attend, q):
    leaf = q.detach().requires_grad_()
    out = attend(leaf)
    out.backward(q)
    return [out.detach(), leaf.grad]


def self_attention(q):
    return tw.attention(q, q, q, dropout_p=0.3)


def packed_self_attention(q):
    bounds = int32([0, 30, 70], "cpu")
    return tw.attention_varlen(q[0], q[0], q[0], bounds, bounds, 40, 40, dropout_p=0.3)[None]


def seeded(attend, q, seed=1):
    torch.manual_seed(seed)
    return training_step(attend, q)


@pytest.fixture
def q(device):
    return torch.randn(1, 70, 2, 16, device=device).bfloat16()


@pytest.mark.parametrize("attend", [self_attention, packed_self_attention])
def test_manual_seed_decides(device, q, attend):
    assert_reproducible(lambda: seeded(attend, q), device)
    first, following, other = seeded(attend, q), training_step(attend, q), seeded(attend, q, 2)
    assert not torch.equal(first[0], following[0]) and not torch.equal(first[0], other[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(q, reentrant):
    assert_same_bits(
        seeded(lambda q: checkpoint(self_attention, q, use_reentrant=reentrant), q), seeded(self_attention, q)
    )


def test_no_dropout_leaves_the_generator_alone():
    q, state = torch.ones(1, 3, 1, 8), torch.get_rng_state()
    tw.attention(q, q, q, dropout_p=0.0)
    assert torch.equal(torch.get_rng_state(), state)


def twice(q):
    return tw.attention(q, q, q, dropout_p=0.3) - tw.attention(q, q, q, dropout_p=0.3)


@pytest.mark.parametrize("convert", [torch.jit.script, torch.compile], ids=["script", "compile"])
def test_equal_calls_are_not_merged(q, convert):
    converted = convert(twice)
    results = [training_step(converted, q)[0] for _ in range(4)]
    assert all(result.any() for result in results) and not torch.equal(results[-1], results[-2])


def test_each_replay_of_a_graph_draws_anew(gpu):
    q, graph = torch.randn(1, 70, 2, 16, device=gpu).bfloat16(), torch.cuda.CUDAGraph()
    torch.manual_seed(1)
    expected = [self_attention(q) for _ in range(2)]
    with torch.cuda.graph(graph):
        out = self_attention(q)
    torch.manual_seed(1)
    for wanted in expected:
        graph.replay()
        assert_same_bits([out], [wanted])
