"""The delta rule's kernels, run on the CPU as AMD's chips would."""

import pytest
import torch

from tests.delta.reference import alike_keys, assert_is_delta_rule, convolution, convolution_and_baseline, operands
from tests.helpers.accuracy import assert_error_rule


@pytest.mark.parametrize(
    ("dtype", "tokens", "key_dim", "value_dim"),
    [
        (torch.float32, 5, 24, 40),
        (torch.bfloat16, 1, 128, 24),
        (torch.float16, 2, 256, 8),
        (torch.bfloat16, 150, 128, 72),
        (torch.float16, 70, 40, 16),
    ],
)
def test_both_forms(emulated, dtype, tokens, key_dim, value_dim):
    *args, state = operands("cpu", dtype, 1 + (key_dim < 64), tokens, 1, 2, key_dim, value_dim)
    for options in [(state, None, True), (None, 2.0, False)]:
        assert_is_delta_rule(emulated.gated_delta_rule(*args, *options), *args, *options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keys_that_hardly_differ_and_nothing_forgotten(emulated, dtype):
    args = alike_keys("cpu", dtype, beta=1.9)
    assert_is_delta_rule(emulated.gated_delta_rule(*args), *args)


@pytest.mark.parametrize(("tokens", "channels", "taps"), [(1, 16, 4), (2, 7, 4), (19, 136, 3)])
def test_convolution(emulated, tokens, channels, taps):
    x, state = (torch.randn(2, length, channels).bfloat16() for length in (tokens, taps - 1))
    weight, held = torch.randn(channels, taps), state.clone()
    assert_error_rule(emulated.causal_conv_silu(x, weight, held), *convolution_and_baseline(x, weight, state))
    assert torch.equal(held, convolution(x, weight, state)[1])
