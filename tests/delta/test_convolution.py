import pytest
import torch

import tilewright as tw
from tests.hadamard.reference import every_dtype
from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

from .reference import convolution, convolution_and_baseline


def operands(device, dtype, tokens, channels, taps=4):
    x, state = (torch.randn(2, length, channels, device=device).to(dtype) for length in (tokens, taps - 1))
    return x, torch.randn(channels, taps, device=device), state


@every_dtype
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
@pytest.mark.parametrize("channels", [5, 328])
def test_values_and_the_new_state(device, dtype, taps, channels):
    for tokens in [0, 1, 2, 3, 8, 9, 50]:
        x, weight, state = operands(device, dtype, tokens, channels, taps)
        with poisoned_allocations():
            held = state.clone()
            assert_error_rule(tw.causal_conv_silu(x, weight, held), *convolution_and_baseline(x, weight, state))
            assert_error_rule(tw.causal_conv_silu(x, weight.to(dtype)), *convolution_and_baseline(x, weight.to(dtype)))
        assert_same_bits([held], [convolution(x, weight, state)[1]])


def test_it_is_torchs_convolution(device):
    x, weight, _ = operands("cpu", torch.float32, 20, 16)
    expected = torch.nn.functional.conv1d(x.mT, weight[:, None], padding=3, groups=16)[:, :, :20].mT
    torch.testing.assert_close(
        tw.causal_conv_silu(x.to(device), weight.to(device)).cpu(), expected * expected.sigmoid()
    )


@every_dtype
def test_pieces_and_layouts_give_the_same_bits(device, dtype):
    x, weight, state = operands(device, dtype, 30, 64)
    whole = tw.causal_conv_silu(x, weight, state.clone())
    for view, weights in zip(layouts(x).values(), layouts(weight).values(), strict=True):
        held = state.clone()
        pieces = [tw.causal_conv_silu(piece, weights, held) for piece in view.split([1, 2, 17, 1, 9], dim=1)]
        assert_same_bits([torch.cat(pieces, dim=1)], [whole])


def test_a_nan_reaches_only_its_window(device):
    x, weight, _ = operands(device, torch.bfloat16, 20, 8, taps=2)
    x[1, 7, 3] = torch.nan
    assert tw.causal_conv_silu(x, weight).isnan().nonzero().tolist() == [[1, 7, 3], [1, 8, 3]]


def test_bad_arguments_are_named(operator):
    (x, weight, state), run = operands("cpu", torch.float32, 3, 8), operator("causal_conv_silu")
    for args, message in [
        ((x[0], weight), r"x must be 3-D \[B, T, C\]"),
        ((x, weight[:4]), r"weight must have shape \[C, taps\] = \[8, 4\], got \[4, 4\]"),
        ((x, torch.ones(8, 5)), "weight must have 1 to 4 taps, got 5"),
        ((x, weight, state[:1]), r"state must have shape .* = \[2, 3, 8\], got \[1, 3, 8\]"),
        ((x, weight, state.half()), "state must have the dtype of x, float32, got float16"),
        ((x, weight, layouts(state)["padded"]), "state must be contiguous"),
        ((x, weight, x), "state must not share memory with x"),
        ((x, torch.nn.Parameter(weight)), "causal_conv_silu has no gradient"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(*args)
