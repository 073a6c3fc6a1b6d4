"""Any size, rank and strides."""

import random

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import E4M3, E5M2, INPUTS, every_input, random_values
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tests.mxfp8 import reference
from tests.mxfp8.reference import either_dim, either_layout

SHAPES = [(0, 64), (5, 0), (0, 3, 40), (1, 1), (1, 4096), (4096, 32), (130, 96), (256, 384), (333, 131), (257, 264)]
SHAPES += [(144, 1000), (3, 50, 48), (2, 3, 128, 64), (70, 1, 96)]
LARGE_SHAPES = [(4096, 4096), (4099, 3080), (3088, 4099), (3, 2048, 2176)]


def assert_all_match_reference(x, dtype=E4M3, rounding="ceil", swizzle=False):
    output = x.dtype
    for dim in (-1, -2):
        with poisoned_allocations():
            results = tw.mxfp8_quantize(x, dtype, dim, rounding, swizzle)
            back = tw.mxfp8_dequantize(*results, output, dim, swizzle)
        assert_same_bits(results, reference.quantize(x, dtype, dim, rounding, swizzle))
        assert_same_bits([back], [reference.dequantize(*results, output, dim, swizzle)])
    with poisoned_allocations():
        results = tw.mxfp8_quantize_both(x, dtype, rounding, swizzle)
    assert_same_bits(results, reference.quantize_both(x, dtype, rounding, swizzle))
    assert all(result.is_contiguous() for result in results)


@every_input
@either_layout
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, source, shape, swizzle):
    assert_all_match_reference(random_values(shape, source, device), swizzle=swizzle)


@pytest.mark.parametrize("seed", range(20))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    shape = [*pick([[], [], [2]]), *(pick(range(1, 20)) * pick([1, 8, 16, 32]) for _ in range(2))]
    x = random_values(shape, pick(INPUTS), device)
    x = pick([x, *layouts(x).values()])
    assert_all_match_reference(x, pick([E4M3, E5M2]), pick(["ceil", "floor"]), pick([False, True]))


@every_input
@either_layout
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_large_tiles_equal_the_cpu(gpu, source, shape, swizzle):
    def run(x):
        rows, columns = (tw.mxfp8_quantize(x, dim=dim, swizzle=swizzle) for dim in (-1, -2))
        back = [tw.mxfp8_dequantize(*pair, source, dim, swizzle) for dim, pair in [(-1, rows), (-2, columns)]]
        return [result.to(gpu) for result in (*rows, *columns, *back, *tw.mxfp8_quantize_both(x, swizzle=swizzle))]

    x = torch.randn(shape, device=gpu).pow(5).to(source)
    with poisoned_allocations():
        assert_same_bits(run(x), run(x.cpu()))


@pytest.mark.parametrize("length", [0, 1, 33, 96, 4096, 5000])
def test_vectors(device, length):
    x = random_values([length], torch.bfloat16, device)
    results = tw.mxfp8_quantize(x)
    assert_same_bits(
        [*results, tw.mxfp8_dequantize(*results)], [*reference.quantize(x), reference.dequantize(*results)]
    )


@every_input
@either_layout
@pytest.mark.parametrize("shape", [(160, 192), (2, 45, 64)], ids=str)
def test_layouts_of_the_input(device, source, shape, swizzle):
    x = random_values(shape, source, device)
    broadcast = [x[:1].expand(shape), x[..., :1].expand(shape)]
    permuted = torch.stack([x, -x]).transpose(0, 1)
    for view in [*layouts(x).values(), *broadcast, permuted]:
        assert_all_match_reference(view, swizzle=swizzle)


@either_dim
@either_layout
@pytest.mark.parametrize("shape", [(160, 192), (2, 45, 64)], ids=str)
def test_layouts_of_data_and_scales(device, shape, dim, swizzle):
    data, scales = tw.mxfp8_quantize(random_values(shape, torch.float32, device), dim=dim, swizzle=swizzle)
    pairs = [(view, scales) for view in layouts(data).values()] + [(data, view) for view in layouts(scales).values()]
    results = [tw.mxfp8_dequantize(*pair, torch.float32, dim, swizzle) for pair in pairs]
    assert_same_bits(results, [reference.dequantize(data, scales, torch.float32, dim, swizzle)] * len(pairs))


def test_more_than_2_to_the_31_elements(gpu):
    if torch.cuda.get_device_properties(gpu).total_memory < 40e9:
        pytest.skip("needs 40 GB")
    x = torch.randn(2**16 + 128, 2**15, device=gpu, dtype=torch.bfloat16)
    data, scales, data_t, scales_t = tw.mxfp8_quantize_both(x)
    expected = reference.quantize_both(x[-128:])
    assert_same_bits([data[-128:], scales[-128:], data_t[:, -128:], scales_t[:, -4:]], expected)
    assert_same_bits(tw.mxfp8_quantize(x), [data, scales])
    assert_same_bits([tw.mxfp8_dequantize(data, scales)[-128:]], [reference.dequantize(*expected[:2])])
