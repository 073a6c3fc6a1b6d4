"""Cast-transposes with the bias gradient, and with an activation's derivative."""

import pytest
import torch

import tilewright as tw
from tests.fp8 import reference
from tests.fp8.reference import (
    ACTIVATIONS,
    E5M2,
    as_matrix,
    assert_sums_columns,
    every_input,
    input_gradient,
    random_values,
    scalar,
    transposed,
)
from tests.helpers.accuracy import assert_error_rule
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

SHAPES = [(0, 64), (5, 0), (1, 1), (1481, 677), (512, 384), (3, 50, 48), (20000, 16)]


@every_input
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bias_gradient(place, source, shape):
    grad, scale, amax = random_values(shape, source, place) / 64, scalar(50, place), scalar(0, place)
    with poisoned_allocations():
        data, data_t, sums = tw.fp8_cast_transpose_dbias(grad, scale, E5M2, amax)
    expected = reference.cast(grad, scale, E5M2)
    assert_same_bits([data, data_t, amax], [expected, transposed(expected), reference.amax(grad)])
    assert_sums_columns(sums, grad)


@every_input
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(0, 8), (333, 131), (2, 128, 256)], ids=str)
def test_activation_gradient(place, source, activation, shape):
    grad, x = torch.randn(shape).to(place, source), (3 * torch.randn(shape)).to(place, source)
    scale, amax = scalar(64, place), scalar(0, place)
    with poisoned_allocations():
        data, data_t, sums = tw.fp8_cast_transpose_dact_dbias(grad, x, activation, scale, amax=amax)

    exact = input_gradient(activation, grad.double(), x.double())
    reference.assert_casts_within(data, exact, reference.DERIVATIVE_ERROR * grad.double().abs(), scale)
    assert_same_bits([data_t], [transposed(data)])
    torch.testing.assert_close(amax, reference.amax(exact), rtol=1e-5, atol=0)
    baseline = as_matrix(input_gradient(activation, grad, x)).sum(0)
    assert_error_rule(sums, as_matrix(exact).sum(0), baseline, as_matrix(exact).abs().sum(0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_derivative_in_float32(place, activation):
    """The sums of a single row are the values before the cast."""
    extremes = torch.tensor([0.0, -0.0, 1e-30, 30, -30, 100, -100, 1e4, -1e4, 1e15, -1e15])
    x = torch.cat([torch.linspace(-12, 12, 20001), extremes]).to(place)[None]
    grad = torch.ones_like(x)
    actual = tw.fp8_cast_transpose_dact_dbias(grad, x, activation, scalar(1, place))[2]
    exact = input_gradient(activation, grad.double(), x.double())[0]
    assert_error_rule(actual, exact, input_gradient(activation, grad, x)[0], exact.abs())


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_nan_reaches_the_sums_and_the_data(place, activation):
    grad, x = torch.ones(2, 16, 16, device=place)
    grad[3, 4] = x[5, 6] = torch.nan
    data, _, sums = tw.fp8_cast_transpose_dact_dbias(grad, x, activation, scalar(1, place))
    assert data.float().isnan().nonzero().tolist() == [[3, 4], [5, 6]]
    assert sums.isnan().nonzero().tolist() == [[4], [6]]


@every_input
def test_the_bits_do_not_depend_on_the_layout(place, source):
    grad, x = torch.randn(2, 400, 272).to(place, source)
    scale = scalar(100, place)

    def run(grad, x):
        return *tw.fp8_cast_transpose_dbias(grad, scale), *tw.fp8_cast_transpose_dact_dbias(grad, x, "gelu", scale)

    expected = run(grad, x)
    for grad_view, x_view in zip(layouts(grad).values(), layouts(x).values(), strict=True):
        assert_same_bits(run(grad_view, x), expected)
        assert_same_bits(run(grad, x_view), expected)
