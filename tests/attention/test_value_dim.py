"""Values with another head size than the queries and keys."""

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_reproducible, poisoned_allocations

from .reference import Problem, assert_accurate
from .test_values import HALVES, each_mask

PAIRS = [(192, 128), (136, 40), (64, 128), (128, 56), (8, 64), (64, 192), (256, 8), (96, 256)]
each_pair = pytest.mark.parametrize("dims", PAIRS, ids=str)


@pytest.fixture(autouse=True)
def poisoned():
    with poisoned_allocations():
        yield


@each_mask
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_mla(device, dtype, mask, softcap):
    length = 700 if device.type == "cuda" else 270
    assert_accurate(Problem.padded(device, 1, length, length, (2, 2), (192, 128), dtype, softcap=softcap, **mask))


@each_pair
def test_packed_sequences_with_grouped_heads(device, dims):
    problem = Problem.packed(device, [0, 150, 150, 220], [0, 170, 180, 300], spare=3, dim=dims, causal=True)
    assert_accurate(problem.with_lse_gradient())


@each_pair
def test_decoding(device, dims):
    assert_accurate(Problem.padded(device, 2, 2, 1100, dim=dims, key_start=[5, 0], key_end=[1100, 600]))


def test_a_gradient_of_lse_alone():
    q, k, v = (torch.randn(1, 5, 2, dim, dtype=torch.float64, requires_grad=True) for dim in (16, 16, 8))
    assert torch.autograd.gradcheck(lambda *qkv: tw.attention_with_lse(*qkv)[1], (q, k, v))


def test_the_bits_of_mla_repeat(device):
    length = 3000 if device.type == "cuda" else 600
    assert_reproducible(Problem.padded(device, 1, length, length, dim=(192, 128), causal=True).run, device)


def test_mla_has_its_own_cost_on_hopper():
    def choices(dims):
        problem = Problem.padded("meta", 1, 4096, 4096, (8, 8), dims)
        return tw.explain(tw.attention, problem.q, problem.k, problem.v, gpu=tw.H100)

    mla, padded = choices((192, 128)), choices(192)
    assert (mla["forward"].tile, padded["forward"].tile) == ((128, 128), (128, 112))
    assert (mla["backward"].tile, padded["backward"].tile) == ((64, 128), (64, 64))
