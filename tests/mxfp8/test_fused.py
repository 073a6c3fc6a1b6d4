"""Quantising with the bias gradient, and after a gated activation or its backward pass."""

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import E5M2, assert_sums_columns, every_input, random_values
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tests.mxfp8 import reference
from tests.mxfp8.reference import either_layout

every_activation = pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
GATED_SHAPES = [(0, 8), (3, 0), (1, 1), (133, 67), (96, 40), (130, 96), (2, 144, 192)]


@every_input
@either_layout
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (1, 1), (481, 277), (512, 384), (3, 150, 48), (20000, 16)], ids=str)
def test_bias_gradient(device, source, shape, swizzle):
    grad = random_values(shape, source, device) / 64
    with poisoned_allocations():
        *rows, row_sums = tw.mxfp8_quantize_dbias(grad, E5M2, "floor", swizzle)
        *both, both_sums = tw.mxfp8_quantize_both_dbias(grad, E5M2, "floor", swizzle)
    expected = reference.quantize_both(grad, E5M2, "floor", swizzle)
    assert_same_bits([*rows, *both], [*expected[:2], *expected])
    for sums in (row_sums, both_sums):
        assert_sums_columns(sums, grad)


def gated_inputs(shape, source, device):
    """`shape` is that of the gradient."""
    return torch.randn(shape).to(device, source), (2 * torch.randn(*shape[:-1], 2 * shape[-1])).to(device, source)


def check_gated(grad, x, activation, swizzle):
    with poisoned_allocations():
        forward = tw.mxfp8_quantize_both_gated(x, activation, swizzle=swizzle)
        backward = tw.mxfp8_quantize_both_gated_backward(grad, x, activation, swizzle=swizzle)
        assert_same_bits(tw.mxfp8_quantize_gated(x, activation, swizzle=swizzle), forward[:2])
        assert_same_bits(tw.mxfp8_quantize_gated_backward(grad, x, activation, swizzle=swizzle), backward[:2])
    expected = reference.gated_within(x, activation), reference.gated_backward_within(grad, x, activation)
    for results, (exact, slack) in zip((forward, backward), expected, strict=True):
        reference.assert_quantizes(*results[:2], exact, slack, swizzle=swizzle)
        reference.assert_quantizes(*results[2:], exact.mT, slack.mT, swizzle=swizzle)


@every_input
@either_layout
@pytest.mark.parametrize("shape", GATED_SHAPES, ids=str)
def test_gated_shapes(device, source, shape, swizzle):
    check_gated(*gated_inputs(shape, source, device), "silu", swizzle)


@every_input
@every_activation
@pytest.mark.parametrize("shape", [(200, 256), (65, 130)], ids=str)
def test_gated_activations(device, source, activation, shape):
    check_gated(*gated_inputs(shape, source, device), activation, False)


@every_input
@either_layout
@pytest.mark.parametrize("shape", [(4096, 2112), (4099, 2080)], ids=str)
def test_large_tiles_equal_small_ones(gpu, source, shape, swizzle):
    grad, x = (
        torch.randn(shape, device=gpu, dtype=source),
        torch.randn(shape[0], 2 * shape[1], device=gpu, dtype=source),
    )
    with poisoned_allocations():
        large = every_fused_result(grad, x, swizzle)
        assert_same_bits(large, every_fused_result(layouts(grad)["offset"], layouts(x)["offset"], swizzle))


@every_activation
def test_extreme_gates_and_nan(device, activation):
    gate = torch.tensor([0.0, -0.0, 1e-30, 30, -30, 100, -100, 1e4, -1e4, 1e15, -1e15], device=device)[:, None]
    x = torch.cat([gate, torch.ones_like(gate)], dim=-1)
    check_gated(torch.ones_like(gate), x, activation, False)
    x[3, 0] = x[5, 1] = torch.nan
    results = (
        tw.mxfp8_quantize_gated(x, activation),
        tw.mxfp8_quantize_gated_backward(torch.ones_like(gate), x, activation),
    )
    for _, scales in results:
        assert scales.float().isnan().nonzero()[:, 0].tolist() == [3, 5]


def every_fused_result(grad, x, swizzle=False):
    return [
        *tw.mxfp8_quantize_dbias(grad, swizzle=swizzle),
        *tw.mxfp8_quantize_both_dbias(grad, swizzle=swizzle),
        *tw.mxfp8_quantize_gated(x, "gelu", swizzle=swizzle),
        *tw.mxfp8_quantize_both_gated(x, "silu", swizzle=swizzle),
        *tw.mxfp8_quantize_gated_backward(grad, x, "gelu_tanh", swizzle=swizzle),
        *tw.mxfp8_quantize_both_gated_backward(grad, x, "gelu", swizzle=swizzle),
    ]


@every_input
@pytest.mark.parametrize("shape", [(400, 288), (3, 100, 64)], ids=str)
def test_the_bits_do_not_depend_on_the_layout(device, source, shape):
    grad, x = gated_inputs(shape, source, device)
    expected = every_fused_result(grad, x)
    for grad_view, x_view in zip(layouts(grad).values(), layouts(x).values(), strict=True):
        assert_same_bits(every_fused_result(grad_view, x), expected)
        assert_same_bits(every_fused_result(grad, x_view), expected)


def test_vectors(device):
    grad, x = gated_inputs([100], torch.float32, device)
    for function, args in [(tw.mxfp8_quantize_gated, [x]), (tw.mxfp8_quantize_gated_backward, [grad, x])]:
        assert_same_bits(function(*args, "silu"), [result[0] for result in function(*(t[None] for t in args), "silu")])
    assert_same_bits(tw.mxfp8_quantize_dbias(grad), [*reference.quantize(grad), grad])
