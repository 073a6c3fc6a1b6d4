"""A scale per block, and dequantising: bit for bit against the reference."""

import pytest
import torch

import tilewright as tw
from tests.fp8 import reference
from tests.fp8.reference import E4M3, every_format, every_input, random_values, scalar
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

every_block = pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, -1)], ids=str)
SHAPES = [(0, 64), (3, 0), (0, 4, 4), (1, 1), (1481, 677), (256, 384), (2, 3, 144, 272), (3, 129, 130), (70, 1, 256)]


def assert_quantizes(x, block, dtype=E4M3, power_of_two=False):
    with poisoned_allocations():
        plain = tw.fp8_quantize_blockwise(x, dtype, block, power_of_two)
        both = tw.fp8_quantize_blockwise_both(x, dtype, block, power_of_two)
    expected, expected_t = (reference.quantize_blockwise(view, dtype, block, power_of_two) for view in (x, x.mT))
    assert_same_bits([*plain, *both], [*expected, *expected, *expected_t])
    for data, scale_inv in (plain, both[:2], both[2:]):
        assert data.is_contiguous()
        assert (scale_inv.mT if block == (1, 128) else scale_inv).is_contiguous()


@every_input
@every_block
def test_shapes(place, source, block):
    for shape in SHAPES:
        assert_quantizes(random_values(shape, source, place), block)


@every_input
@pytest.mark.parametrize("cols", [8, 136, 520, 1024, 4104, 32768, 32776])
def test_whole_rows_of_any_length(place, source, cols):
    assert_quantizes(random_values([11, cols], source, place), (1, -1))


@every_format
@every_block
@pytest.mark.parametrize("power_of_two", [False, True])
def test_formats_and_extreme_magnitudes(place, dtype, block, power_of_two):
    magnitudes = torch.tensor([0, 1e-44, 1e-38, 1e-35, 1, 1e30, 3e38]).view(-1, 1, 1)
    assert_quantizes((torch.rand(7, 144, 160) * magnitudes).to(place), block, dtype, power_of_two)


@every_block
def test_layouts(place, block):
    x = random_values([2, 144, 272], torch.bfloat16, place)
    views = [x[:, 1:], x[:1].expand(3, -1, -1), x.view(2, 4, 36, 272).transpose(0, 1), x[:, :1], x.transpose(0, 1)]
    for view in [*layouts(x).values(), *views]:
        assert_quantizes(view, block)


@every_block
def test_an_all_zero_block_has_a_finite_scale(place, block):
    data, scale_inv = tw.fp8_quantize_blockwise(torch.zeros(128, 128, device=place), block=block)
    assert (data.float().unique().tolist(), scale_inv.unique().tolist()) == ([0], [1])


@every_input
@every_block
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_block_alone(place, source, block, value):
    x = torch.ones(256, 256, dtype=source, device=place)
    x[130, 3] = value
    assert_quantizes(x, block)
    data, scale_inv = tw.fp8_quantize_blockwise(x, block=block)
    assert scale_inv.isnan().sum() == 1
    assert data.float().isnan().sum() == block[0] * (256 if block[1] < 0 else block[1])


@pytest.mark.parametrize("block", [(1, 128), (1, -1)], ids=str)
def test_scaled_mm_accepts_the_results(gpu, block):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch multiplies these recipes on Hopper")
    a, b = torch.randn(256, 512, device=gpu), torch.randn(384, 512, device=gpu)
    (a8, a_scales), (b8, b_scales) = (tw.fp8_quantize_blockwise(x, block=block) for x in (a, b))
    product = torch._scaled_mm(a8, b8.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)
    assert (product - a @ b.T).norm() < 0.05 * (a @ b.T).norm()


@every_format
@pytest.mark.parametrize("target", reference.INPUTS, ids=reference.name_of)
def test_dequantize_every_code(device, dtype, target):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    for value in [1, 0.3, -1e-6, 300.7, 1e-40, 1e37, 0, torch.nan]:
        scale_inv = scalar(value, device)
        for data in (codes, codes[3:], codes.view(16, 16).T):
            assert_same_bits(
                [tw.fp8_dequantize(data, scale_inv, target)], [reference.dequantize(data, scale_inv, target)]
            )


@every_block
def test_dequantize_blocks(device, block):
    for shape in SHAPES:
        data, scale_inv = reference.quantize_blockwise(random_values(shape, torch.float32, device), E4M3, block)
        expected = reference.dequantize(data, reference.spread(scale_inv, block, shape), torch.bfloat16)
        views = zip(layouts(data).values(), layouts(scale_inv).values(), strict=True) if data.numel() else []
        for arguments in [(data, scale_inv), *views]:
            with poisoned_allocations():
                assert_same_bits([tw.fp8_dequantize(*arguments)], [expected])
