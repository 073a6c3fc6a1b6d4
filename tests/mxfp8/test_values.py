"""Which scale a block gets, and what its elements become."""

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import E4M3, E5M2, every_input, name_of, random_values
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tests.mxfp8 import reference
from tests.mxfp8.reference import E8M0, either_dim, every_format, every_rounding


def as_ints(tensor):
    return tensor.view(torch.uint8).flatten().tolist()


def block_with(maximum, device, source=torch.float32):
    """Its other elements are a quarter as large."""
    return torch.tensor([[maximum / 4] * 31 + [maximum]], device=device).to(source)


def scales_of(values, device):
    return torch.tensor(values, dtype=torch.uint8, device=device).view(E8M0)


@every_input
@pytest.mark.parametrize(
    ("maximum", "rounding", "scale", "back"),
    [(448, "ceil", 127, 448), (448, "floor", 127, 448), (500, "ceil", 128, 512), (500, "floor", 127, 448)],
)
def test_maxima_around_the_largest_value(device, source, maximum, rounding, scale, back):
    data, scales = tw.mxfp8_quantize(block_with(maximum, device, source), rounding=rounding)
    assert as_ints(scales) == [scale]
    assert tw.mxfp8_dequantize(data, scales, torch.float32)[0, -1] == back


def test_a_maximum_whose_scale_is_all_but_subnormal(device):
    data, scales = tw.mxfp8_quantize(block_with(2.8094e-36, device))
    assert as_ints(scales) == [1]
    assert data.float()[0, -2:].tolist() == [60, 240]


def test_the_smallest_scale_and_the_nan_scale(device):
    ones = torch.ones(2, 32, device=device).to(E4M3)
    smallest, nan = tw.mxfp8_dequantize(ones, scales_of([[0], [255]], device), torch.float32)
    assert smallest.tolist() == [2.0**-127] * 32
    assert nan.isnan().all()


@every_rounding
def test_a_block_of_zeros_beside_a_normal_one(device, rounding):
    x = torch.tensor([[0.0] * 32 + [1.0] * 32], device=device)
    data, scales = tw.mxfp8_quantize(x, rounding=rounding)
    assert as_ints(scales) == [0, 119]
    assert as_ints(data)[:32] == [0] * 32
    assert torch.equal(tw.mxfp8_dequantize(data, scales, torch.float32), x)


def test_swizzled_padding_is_zero_in_dirty_memory(device):
    x = torch.ones(130, 96, device=device)
    dirt = [torch.full([1024], 0xAB, dtype=torch.uint8, device=device) for _ in range(64)]
    del dirt
    after_dirt = tw.mxfp8_quantize(x, swizzle=True)[1]
    with poisoned_allocations():
        poisoned = tw.mxfp8_quantize(x, swizzle=True)[1]
    for scales in (after_dirt, poisoned):
        assert scales.shape == (1024,)
        assert sorted(as_ints(scales)) == [0] * (1024 - 390) + [119] * 390


@every_format
@every_rounding
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=name_of)
def test_every_16_bit_maximum(device, source, dtype, rounding):
    maxima = torch.arange(-(2**15), 2**15).to(torch.int16).view(source)
    x = (maxima.double().nan_to_num(1, 1, 1)[:, None] * torch.empty(2**16, 32).uniform_(-1, 1)).to(source)
    x[torch.arange(2**16), torch.randint(32, [2**16])] = maxima
    x = x.to(device)
    expected = reference.quantize(x, dtype, -1, rounding)
    assert_same_bits(tw.mxfp8_quantize(x, dtype, -1, rounding), expected)
    assert_same_bits(tw.mxfp8_quantize_both(x.T.contiguous(), dtype, rounding)[2:], expected)


@every_format
@every_rounding
def test_float32_maxima_beside_every_boundary(device, dtype, rounding):
    boundaries = torch.arange(256)[:, None] << 23 | torch.tensor([0, 0x600000])
    bits = (boundaries[..., None] + torch.arange(-2, 3)).clamp(min=0).to(torch.int32)
    x = (bits.view(torch.float32).reshape(-1, 1) * torch.linspace(-1, 1, 32)).to(device)
    assert_same_bits(tw.mxfp8_quantize(x, dtype, -1, rounding), reference.quantize(x, dtype, -1, rounding))


@every_input
@every_format
@every_rounding
@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=["nan", "-nan", "inf", "-inf"])
def test_a_block_that_is_not_finite_is_nan_throughout(device, source, dtype, rounding, poison):
    x = torch.randn(64, 96).to(device, source)
    x[37, 70] = poison
    data, scales, data_t, scales_t = tw.mxfp8_quantize_both(x, dtype, rounding)
    assert_same_bits([data, scales, data_t, scales_t], reference.quantize_both(x, dtype, rounding))
    assert tw.mxfp8_dequantize(data, scales).isnan().nonzero().tolist() == [[37, col] for col in range(64, 96)]
    assert tw.mxfp8_dequantize(data_t, scales_t).isnan().nonzero().tolist() == [[70, row] for row in range(32, 64)]


@every_format
@either_dim
@pytest.mark.parametrize("output", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_every_code_with_every_scale(device, dtype, dim, output):
    codes = torch.arange(256, device=device).to(torch.uint8).repeat(256, 1)
    data, scales = (t.transpose(dim, -1).contiguous() for t in (codes, codes.T[:, :8]))
    data, scales = data.view(dtype), scales.view(E8M0)
    assert_same_bits(
        [tw.mxfp8_dequantize(data, scales, output, dim)], [reference.dequantize(data, scales, output, dim)]
    )


@every_input
@every_format
def test_the_largest_input_comes_back_finite(device, source, dtype):
    largest = torch.finfo(source).max
    x = torch.tensor([largest, -largest], dtype=source, device=device)
    assert tw.mxfp8_dequantize(*tw.mxfp8_quantize(x, dtype), source).tolist() == [largest, -largest]


def torchao_quantize(x, dtype, rounding, swizzle=False):
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    mode = mx_tensor.ScaleCalculationMode["RCEIL" if rounding == "ceil" else "FLOOR"]
    scales, data = mx_tensor.to_mx(x, dtype, 32, mode, swizzle)
    return data, scales.flatten() if swizzle else scales


@every_format
@every_rounding
@reference.either_layout
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=name_of)
def test_ordinary_blocks_equal_torchao(device, source, dtype, rounding, swizzle):
    x = random_values([416, 352], source, device) * torch.logspace(-20, 20, 416, device=device).to(source)[:, None]
    expected = [
        *torchao_quantize(x, dtype, rounding, swizzle),
        *torchao_quantize(x.T.contiguous(), dtype, rounding, swizzle),
    ]
    assert_same_bits(tw.mxfp8_quantize_both(x, dtype, rounding, swizzle), expected)


@pytest.mark.parametrize(
    ("maximum", "dtype", "rounding", "ours", "theirs"),
    [
        (torch.inf, E4M3, "ceil", (255, 0x7F), (254, 0x7E)),
        (torch.inf, E5M2, "floor", (255, 0x7F), (240, 0x7B)),
        (2.0**-120, E4M3, "ceil", (0, 0x70), (0, 0)),
        (2.0**-120, E4M3, "floor", (0, 0x70), (0, 0x68)),
        (448 * 2.0**20 * (1 + 2.0**-22), E4M3, "ceil", (148, 0x76), (147, 0x7E)),
    ],
)
def test_the_documented_differences_from_torchao(maximum, dtype, rounding, ours, theirs):
    """Each side's scale, and its code for the maximum."""
    x = block_with(maximum, "cpu")
    results = tw.mxfp8_quantize(x, dtype, -1, rounding), torchao_quantize(x, dtype, rounding)
    assert [(as_ints(scales)[0], as_ints(data)[-1]) for data, scales in results] == [ours, theirs]
