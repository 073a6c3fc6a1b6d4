"""The product of a loaded model's layers, which multiplies one token as integer digits."""

import pytest
import torch

from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tests.ternary.reference import FORMATS, assert_is_linear, dequantize, in_two_bits, random_packed
from tilewright.ops import decoding
from tilewright.ops.ternary import pq2_linear

half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
every_format = pytest.mark.parametrize(("group", "bits"), FORMATS)


def frozen_linear(x, packed, bias, group, bits, following):
    x, _, digits = decoding.layer_input(decoding.Source.PLAIN, x, None, None, 0.0, None, None, group, bits)
    assert digits.numel() > 0 or x.is_cpu or x.numel() > x.shape[-1] or torch.version.hip
    return decoding.frozen_linear(x, packed, bias, group, bits, digits, following)


def frozen_weights(rows, cols, device, group, bits):
    """With their equal in two bits. No kernel that writes them is still in flight."""
    packed = random_packed(rows, cols, device, group, bits)
    return packed, (in_two_bits(packed) if bits == 1 else packed).cpu().to(device)


@half_dtypes
@every_format
@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (77, 9), (5120, 33), (8000, 20), (20_011, 40), (2560, 136)])
def test_the_error_rule_with_outliers(device, dtype, group, bits, rows, groups):
    rows = min(rows, 77) if device.type == "cpu" else rows
    packed, plain = frozen_weights(rows, groups * group, device, group, bits)
    for tokens, outlier in [(1, 1), (1, 1000), (5, 1000), (16, 1000)]:
        x, bias = torch.randn(tokens, groups * group, device=device) / 4, torch.randn(rows, device=device).to(dtype)
        x[:, 3::301] *= outlier
        with poisoned_allocations():
            outs = [frozen_linear(x.to(dtype), packed, bias, group, bits, packed)]
            outs.append(pq2_linear(x.to(dtype), packed, bias, group, bits))
        for out in outs:
            assert_is_linear(out, x.to(dtype), plain, bias, group)


@half_dtypes
@every_format
def test_every_weight_is_used_exactly(gpu, dtype, group, bits):
    packed, plain = frozen_weights(19, 9 * group, gpu, group, bits)
    units = torch.eye(9 * group, device=gpu, dtype=dtype)
    out = torch.stack([frozen_linear(unit, packed, None, group, bits, None) for unit in units])
    assert torch.equal(out.T, dequantize(plain, group).to(dtype))


@pytest.mark.parametrize("scale", [2.0**-90, 1.0, 2.0**100])
def test_small_values_survive_beside_outliers_that_meet_zeros(gpu, scale):
    """The error rule would let these drown."""
    packed = random_packed(300, 1024, gpu)
    packed[:, 2::34] = 0x55
    x = (torch.randn(1024, device=gpu).sign() * (1 + torch.rand(1024, device=gpu)) * scale).bfloat16()
    x[::128] *= 1000
    torch.cuda.synchronize()
    expected = dequantize(packed) @ x.double()
    out = frozen_linear(x, packed, None, 128, 2, None)
    torch.testing.assert_close(out.double(), expected, rtol=2**-8, atol=2e-4 * scale)


@half_dtypes
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_every_row(device, dtype, value):
    packed, _ = frozen_weights(50, 1152, device, 128, 2)
    x = torch.zeros(1152, device=device, dtype=dtype)
    assert not frozen_linear(x, packed, None, 128, 2, None).any()
    x[1100] = value
    assert not frozen_linear(x, packed, None, 128, 2, None).isfinite().any()


def test_bits_depend_on_neither_the_other_rows_nor_their_addresses(gpu):
    packed, _ = frozen_weights(20_011, 33 * 128, gpu, 128, 2)
    x = torch.randn(33 * 128, device=gpu).bfloat16()
    whole = frozen_linear(x, packed, None, 128, 2, None)
    for rows in [slice(1), slice(3, 60), slice(5, 6000)]:
        moved = packed[rows].cpu().to(gpu)
        assert_same_bits([frozen_linear(x, moved, None, 128, 2, packed[:1])], [whole[rows]])
