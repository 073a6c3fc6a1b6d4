"""The casts with one scale per tensor, and the transpose: bit for bit against the reference."""

import random

import pytest
import torch

import tilewright as tw
from tests.fp8 import reference
from tests.fp8.reference import E4M3, E5M2, every_format, every_input, random_values, scalar, transposed
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

SHAPES = [(0, 64), (64, 0), (1, 1), (1481, 677), (256, 384), (136, 264), (259, 128), (3, 5, 48), (5000,), (300, 1), ()]


def assert_casts(x, dtype=E4M3, scale=1.7):
    scale = scalar(scale, x.device)
    expected, amaxes = reference.cast(x, scale, dtype), torch.zeros(3, 1, device=x.device)
    with poisoned_allocations():
        plain = tw.fp8_cast(x, scale, dtype, amaxes[0])
        both = tw.fp8_cast_transpose(x, scale, dtype, amaxes[1])
        tw.fp8_amax(x, amaxes[2])
    assert_same_bits([plain, *both, *amaxes], [expected, expected, transposed(expected), *[reference.amax(x)] * 3])
    assert plain.is_contiguous() and both[0].is_contiguous() and both[1].is_contiguous()


@every_format
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=reference.name_of)
def test_every_16_bit_pattern(place, source, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=place).view(source).view(256, 256)
    for scale in [1.0, 0.37, 1234.5, -3.0, 2.0**-120, 2.0**126, 1e-40, 0.0, torch.inf, torch.nan]:
        assert_casts(x, dtype, scale)


@every_format
def test_float32_around_every_tie(place, dtype):
    values = torch.arange(128, dtype=torch.uint8).view(dtype).float().nan_to_num(1e5, 1e5)
    ties = ((values[1:] + values[:-1]) / 2).view(torch.int32)
    near = (ties[:, None] + torch.arange(-8, 8, dtype=torch.int32)).view(torch.float32)
    assert_casts(torch.cat([near, -near, torch.zeros(2, 16)]).to(place), dtype, 1.0)


def test_overflow_saturates(place):
    x = torch.tensor([17, 19, 465, 1e6, torch.inf, -torch.inf], device=place)
    assert tw.fp8_cast(x, scalar(1, place)).tolist() == [16, 20, 448, 448, 448, -448]
    assert tw.fp8_cast(x, scalar(1, place), E5M2).tolist() == [16, 20, 448, 57344, 57344, -57344]


def test_amax_leaves_out_nan_and_never_falls(place):
    x, amax = torch.tensor([1, torch.nan, -3], device=place), scalar(2, place)
    data = tw.fp8_cast(x, scalar(1, place), amax=amax)
    assert (data.view(torch.uint8)[1].item(), amax.item()) == (0x7F, 3)
    tw.fp8_cast(x / 2, scalar(100, place), amax=amax)
    assert amax.item() == 3
    assert tw.fp8_amax(x).item() == 3
    assert tw.fp8_amax(x / 0).item() == torch.inf
    assert tw.fp8_amax(x[:0]).item() == 0


@every_input
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(place, source, shape):
    assert_casts(random_values(shape, source, place))


@every_input
@pytest.mark.parametrize("shape", [(144, 272), (3, 45, 131)], ids=str)
def test_layouts(place, source, shape):
    x = random_values(shape, source, place)
    for view in [*layouts(x).values(), x[..., :1, :].expand(shape), x[..., :1].expand(shape), x[..., 1:, :]]:
        assert_casts(view)


def test_random_shapes_and_offsets(place):
    """Outputs are windows of wider buffers, whose other bytes must stay."""
    choose = random.Random(0)

    def window(rows, cols, buffer):
        pitch, start = cols + choose.choice([0, 0, 1, 4, 16]), choose.choice([0, 0, 1, 2, 4, 8, 19])
        return buffer[start : start + rows * pitch].view(rows, pitch)[:, :cols]

    for _ in range(40):
        rows, cols = (choose.randint(1, 40) * choose.choice([1, 4, 8]) for _ in range(2))
        size = (rows + 17) * (cols + 17)
        x, scale = window(rows, cols, random_values([size], torch.bfloat16, place)), scalar(3, place)
        buffers = torch.full([2, 2, size], 0x55, dtype=torch.uint8, device=place)
        state, windows = choose.getstate(), []
        for plain, turned in buffers:
            choose.setstate(state)
            windows.append([window(rows, cols, plain).view(E4M3), window(cols, rows, turned).view(E4M3)])
        tw.fp8_cast_transpose(x, scale, out=windows[0][0], out_t=windows[0][1])
        windows[1][0].copy_(reference.cast(x, scale, E4M3))
        windows[1][1].copy_(windows[1][0].T)
        assert torch.equal(*buffers), (x.shape, x.stride(), x.storage_offset())


def test_outputs_with_any_strides(place):
    x, scale = random_values([130, 140], torch.bfloat16, place), scalar(1, place)
    expected = reference.cast(x, scale, E4M3)
    for out, out_t in zip(layouts(expected).values(), layouts(transposed(expected)).values(), strict=True):
        out.view(torch.uint8).zero_(), out_t.view(torch.uint8).zero_()
        returned = tw.fp8_cast_transpose(x, scale, out=out, out_t=out_t)
        assert returned[0] is out and returned[1] is out_t
        assert_same_bits([out, out_t], [expected, expected.T])
        assert_same_bits([tw.fp8_cast(-x, -scale, out=out)], [expected])


@pytest.mark.parametrize("given", ["out", "out_t"])
def test_one_output_given(place, given):
    x, scale = random_values([2, 8, 16], torch.bfloat16, place), scalar(1, place)
    expected = tw.fp8_cast_transpose(x, scale)
    passed = torch.empty_like(expected[given == "out_t"])
    actual = tw.fp8_cast_transpose(x, scale, **{given: passed})
    assert actual[given == "out_t"] is passed
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("flag", [0.0, 1.0, 2.0])
def test_noop(place, flag):
    x, scale, noop = torch.full([16, 16], 2.0, device=place), scalar(1, place), scalar(flag, place)
    outs, amaxes = torch.zeros(5, 16, 16, device=place).to(E4M3), torch.zeros(3, device=place)
    moved = torch.zeros_like(x)
    tw.fp8_cast(x, scale, amax=amaxes[0], noop=noop, out=outs[0])
    tw.fp8_cast_transpose(x, scale, amax=amaxes[1], noop=noop, out=outs[1], out_t=outs[2])
    tw.fp8_multi_cast_transpose([x], [scale], amaxes=[amaxes[2]], noop=noop, outs=[outs[3]], outs_t=[outs[4]])
    tw.transpose(x, noop, moved)
    for written in (outs, amaxes, moved):
        assert written.float().unique().tolist() == [0 if flag == 1 else 2]


def test_a_captured_graph_obeys_noop(gpu):
    first, scale, amax, noop = random_values([200, 300], torch.bfloat16, gpu), *torch.zeros(3, 1, device=gpu)
    x, (out, out_t) = first.clone(), tw.fp8_cast_transpose(first, scale)
    scale.fill_(0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tw.fp8_cast_transpose(x, scale, amax=amax, noop=noop, out=out, out_t=out_t)
    graph.replay()
    x.mul_(2), noop.fill_(1)
    graph.replay()
    expected = reference.cast(first, scale, E4M3)
    assert_same_bits([out, out_t, amax], [expected, expected.T, reference.amax(first)])


@pytest.mark.parametrize("dtype", [E4M3, torch.bool, torch.float16, torch.int32], ids=reference.name_of)
def test_transpose_moves_bits(place, dtype):
    def random_bits(*shape):
        limit = 2 if dtype == torch.bool else 256
        return torch.randint(limit, [*shape, dtype.itemsize], dtype=torch.uint8, device=place).view(dtype)[..., 0]

    wide = random_bits(272, 288)
    views = [wide.T, wide[1:, 3:], wide[::2, ::3], wide[:, 4:-8], wide[:-4], wide[:, :1].expand(-1, 40)]
    for x in [random_bits(*shape) for shape in SHAPES] + views:
        result = tw.transpose(x)
        assert result.is_contiguous()
        assert_same_bits([result], [transposed(x)])
    assert_same_bits([tw.transpose(wide, out=random_bits(288, 544)[:, ::2])], [wide.T])


@every_input
def test_many_tensors(place, source):
    groups = [[(256, 128), (16, 1024), (0, 16), (2, 72, 144)], [(130, 67), (1, 1), (256, 128)], [(16, 32)] * 230]
    for shapes in groups:
        xs = [random_values(shape, source, place) for shape in shapes]
        xs[0] = xs[0].T
        scales, amaxes = torch.rand(len(xs), device=place), torch.zeros(len(xs), 1, device=place)
        with poisoned_allocations():
            outs, outs_t = tw.fp8_multi_cast_transpose(xs, list(scales), E5M2, list(amaxes))
        expected = [reference.cast(x, scale, E5M2) for x, scale in zip(xs, scales, strict=True)]
        assert_same_bits([*outs, *outs_t, *amaxes], [*expected, *map(transposed, expected), *map(reference.amax, xs)])
    assert tw.fp8_multi_cast_transpose([], []) == ([], [])


def test_many_tensors_into_columns_of_one_table(place):
    weights, scale = random_values([48, 32], torch.bfloat16, place), scalar(1, place)
    out, out_t = (torch.empty(shape, dtype=E4M3, device=place) for shape in [(48, 32), (32, 48)])
    amax = scalar(0, place)
    tw.fp8_multi_cast_transpose(
        list(weights.chunk(3)), [scale] * 3, amaxes=[amax] * 3, outs=list(out.chunk(3)), outs_t=list(out_t.chunk(3, 1))
    )
    expected = reference.cast(weights, scale, E4M3)
    assert_same_bits([out, out_t, amax], [expected, expected.T, reference.amax(weights)])


def test_more_than_2_to_the_31_elements(device):
    rows, cols = 65537, 32768
    last = random_values([cols], torch.bfloat16, device).clamp(-400, 400)
    if device.type == "cuda":
        x = torch.ones(rows, cols, dtype=torch.bfloat16, device=device)
        x[-1] = last
    else:  # each row starts one element later, so the input takes no memory
        x = torch.cat([last.new_ones(rows - 1), last]).as_strided([rows, cols], [1, 1])
    scale, amax = scalar(1, device), scalar(0, device)
    expected = reference.cast(last, scale, E4M3)
    assert_same_bits([tw.fp8_cast(x, scale, amax=amax)[-1], amax], [expected, reference.amax(last)])
    if device.type == "cuda":
        out, out_t = tw.fp8_cast_transpose(x, scale)
        assert_same_bits([out[-1], out_t[:, -1], tw.transpose(out_t)[-1]], [expected] * 3)
        assert_same_bits([tw.fp8_dequantize(out, scale)[-1]], [expected.bfloat16()])
        for block in [(1, 128), (1, -1)]:
            results = [result[-1:] for result in tw.fp8_quantize_blockwise(x, block=block)]
            assert_same_bits(results, reference.quantize_blockwise(last[None], E4M3, block))
