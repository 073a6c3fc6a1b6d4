"""Scales from amaxes, and the histories of delayed scaling."""

import pytest
import torch

import tilewright as tw
from tests.fp8 import reference
from tests.fp8.reference import E5M2, every_format
from tests.helpers.promises import assert_same_bits, layouts


def test_amaxes_without_a_useful_scale(device):
    scales = tw.fp8_scale_from_amax(torch.tensor([0, torch.inf, 1e-40, torch.nan], device=device))
    assert scales.tolist() == [1, 1, torch.finfo(torch.float32).max, 1]


@every_format
@pytest.mark.parametrize("margin", [0, 3, -2, 20, 100])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_scale_from_amax(device, dtype, margin, power_of_two):
    amax = torch.randint(2**31 - 1, [4, 50, 100], dtype=torch.int32).view(torch.float32).to(device)
    expected = reference.scale_from_amax(amax, dtype, margin, power_of_two)
    for view in [amax, *layouts(amax).values()]:
        assert_same_bits([tw.fp8_scale_from_amax(view, dtype, margin, power_of_two)], [expected])
    assert_same_bits([tw.fp8_scale_from_amax(amax[0, 0, 0], dtype, margin, power_of_two)], [expected[0, 0, 0]])


@pytest.mark.parametrize("length", [1, 3, 256, 700])
@pytest.mark.parametrize("rule", [(reference.E4M3, 0, False), (E5M2, 2, True)], ids=["plain", "margin"])
def test_delayed_scaling(device, length, rule):
    table = torch.ones(5, 3, device=device)  # its columns are the amaxes, the scales and their reciprocals
    amax, scale, scale_inv = table.T
    history = torch.rand(length, 5, device=device).T
    for _ in range(5):
        amax.copy_(torch.tensor([0, torch.inf, torch.nan, *torch.randn(2).exp()])[torch.randperm(5)])
        states = zip(amax.tolist(), history.tolist(), scale.tolist(), scale_inv.tolist(), strict=True)
        expected = [reference.updated(*state, *rule) for state in states]
        tw.fp8_update_scales(*([part[:4], part[4]] for part in (amax, history, scale, scale_inv)), *rule)
        assert list(zip(history.tolist(), scale.tolist(), scale_inv.tolist(), strict=True)) == expected
        assert not amax.any()


def test_an_infinity_in_a_history_keeps_the_old_scale(device):
    amax, history, scale = (torch.tensor(value, device=device) for value in ([7.0], [torch.inf, 1.0], [5.0]))
    tw.fp8_update_scales([amax], [history], [scale])
    assert (history.tolist(), scale.item()) == ([7, torch.inf], 5)


@pytest.mark.parametrize("pieces", [1, 450])
def test_many_layers(device, pieces):
    amax, history = torch.rand(1350, device=device) + 1, torch.rand(1350, 4, device=device)
    scale, expected = torch.ones_like(amax), reference.scale_from_amax(amax, reference.E4M3)
    tw.fp8_update_scales(*(list(part.chunk(pieces)) for part in (amax, history, scale)))
    assert_same_bits([scale], [expected])
