"""Q1_0, against the same weights in two bits."""

import pickle

import pytest
import torch

import tilewright as tw
from tests.hadamard.reference import every_dtype
from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tests.ternary.reference import assert_is_linear, dequantize, in_two_bits, random_packed
from tilewright._explain import overridden
from tilewright.nn import TernaryEmbedding, TernaryLinear


@every_dtype
@pytest.mark.parametrize("groups", [1, 3, 6, 8, 9, 20, 40])
def test_every_alignment_and_token_count(device, dtype, groups):
    packed, bias = random_packed(77, 128 * groups, device, bits=1), torch.randn(77, device=device).to(dtype)
    for tokens in [1, 2, 8, 9, 33, 129]:
        x = torch.randn(tokens, 128 * groups, device=device).to(dtype)
        with poisoned_allocations():
            assert_is_linear(tw.pq2_linear(x, packed, bias, bits=1), x, in_two_bits(packed), bias)


@every_dtype
@pytest.mark.parametrize("groups", [9, 16])
def test_every_weight_is_read_exactly(device, dtype, groups):
    packed, ids = random_packed(19, groups * 128, device, bits=1), torch.tensor([18, 0, 3], device=device)
    weights = dequantize(in_two_bits(packed)).to(dtype)
    units = torch.eye(groups * 128, device=device, dtype=dtype)
    assert torch.equal(torch.cat([tw.pq2_linear(tokens, packed, bits=1) for tokens in units.split(8)]).T, weights)
    assert torch.equal(tw.pq2_dequantize(packed, dtype, bits=1), weights)
    assert torch.equal(tw.pq2_embedding(ids, packed, dtype, bits=1), weights[ids])


@pytest.mark.parametrize(("rows", "cols"), [(17408, 5120), (5120, 17408)])
def test_every_row_tile_gives_the_same_bits(gpu, rows, cols):
    x, packed = torch.randn(5, cols, device=gpu).bfloat16(), random_packed(rows, cols, gpu, bits=1)
    expected = tw.pq2_linear(x, packed, bits=1)
    assert_is_linear(expected, x, in_two_bits(packed))
    for tile in [16, 24, 32, 40, 48]:
        with overridden(row_tile=tile):
            assert_same_bits([tw.pq2_linear(x[2:3], packed, bits=1)], [expected[2:3]])


def test_gradients(device):
    packed, x = random_packed(75, 512, device, bits=1), torch.randn(6, 512, device=device)
    weight = dequantize(in_two_bits(packed))
    assert_matches_formula(
        lambda x: [tw.pq2_linear(x, packed, bits=1)], lambda x: [x @ weight.T.to(x.dtype)], [x], [x[:, :75]]
    )


@pytest.mark.parametrize("kind", [TernaryLinear, TernaryEmbedding])
def test_a_layer_loads_the_state_of_either(kind):
    packed = random_packed(5, 256, "cpu", bits=1)
    x = torch.eye(256) if kind is TernaryLinear else torch.arange(5)
    layers = {1: kind.from_packed(packed, bits=1), 2: kind.from_packed(in_two_bits(packed))}
    for bits, stored in layers.items():
        layer = kind.from_packed(torch.zeros_like(layers[3 - bits].packed), bits=3 - bits)
        layer.load_state_dict(stored.state_dict())
        assert layer.bits == bits and torch.equal(torch.jit.script(layer)(x), layers[2](x))
    del layers[2].bits  # as 0.1.0 pickled it
    assert torch.equal(pickle.loads(pickle.dumps(layers[2]))(x), layers[1](x))


@pytest.mark.parametrize(("group", "bits"), [(64, 1), (128, 3), (128, 0)])
def test_other_formats_are_refused(group, bits):
    message = f"bits must be 2, or 1 with a group of 128, got {bits} with {group}"
    with pytest.raises(RuntimeError, match=message):
        tw.pq2_dequantize(random_packed(1, 128, "cpu"), group=group, bits=bits)
    with pytest.raises(ValueError, match=message):
        TernaryLinear(128, 1, group=group, bits=bits)
