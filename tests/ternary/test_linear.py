"""pq2_linear on every kernel."""

import itertools
import random

import pytest
import torch

import tilewright as tw
from tests.hadamard.reference import every_dtype
from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tests.ternary.reference import FORMATS, assert_is_linear, dequantize, either_group, random_packed
from tilewright._explain import overridden

ROW_TILES = [16, 24, 32, 40, 48]


def operands(tokens, rows, cols, dtype, device, group=128):
    x, bias = torch.randn(tokens, cols, device=device).to(dtype), torch.randn(rows, device=device).to(dtype)
    return x, random_packed(rows, cols, device, group), bias, group


def check(*args):
    with poisoned_allocations():
        out = tw.pq2_linear(*args)
    assert_is_linear(out, *args)


# Rows of packed bytes that are multiples of 2, 4, 8 and 16, and on both sides of a whole step.
@every_dtype
@either_group
@pytest.mark.parametrize("groups", [1, 3, 6, 8, 9, 20, 40])
def test_every_alignment_and_token_count(device, dtype, group, groups):
    for tokens in [1, 2, 7, 8, 9, 16, 17, 32, 33, 65, 128, 129]:
        check(*operands(tokens, 77, groups * group, dtype, device, group))


@every_dtype
@pytest.mark.parametrize("rows", [1, 3, 5, 17407, 17409, 151669])
def test_row_counts_with_the_weights_at_the_end_of_their_allocation(device, dtype, rows):
    for cols, tokens in [(128, 5)] if device.type == "cpu" else itertools.product([128, 512, 1024], [1, 8, 40]):
        check(*operands(tokens, rows, cols, dtype, device))


@pytest.mark.parametrize("groups", [21, 22])
def test_unaligned_rows_too_many_to_be_padded(gpu, groups):
    for tokens in [1, 9, 129, 193]:
        args = operands(tokens, 70_003, groups * 128, torch.bfloat16, gpu)
        assert tw.explain(tw.pq2_linear, *args)["forward"].name in ("mma_sm80", "mma_sm90", "slabs")
        check(*args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("group", "bits"), FORMATS)
@pytest.mark.parametrize(("rows", "groups"), [(5, 3), (2000, 33), (19_001, 16), (40_000, 10)])
def test_passes_of_many_tokens_give_the_bits_of_few(gpu, dtype, group, bits, rows, groups):
    x, _, bias, _ = operands(61, rows, groups * group, dtype, gpu, group)
    packed = random_packed(rows, groups * group, gpu, group, bits)
    expected = torch.cat([tw.pq2_linear(few, packed, bias, group, bits) for few in x.split(8)])
    for tokens in [9, 16, 17, 25, 32, 61]:
        with poisoned_allocations(), overridden(shared_mainloop=1):
            assert_same_bits([tw.pq2_linear(x[:tokens], packed, bias, group, bits)], [expected[:tokens]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(300, 4096, 12288), (64, 5120, 17408), (257, 1001, 8704)])
def test_tiles_that_are_split_along_k(gpu, dtype, tokens, rows, cols):
    args = operands(tokens, rows, cols, dtype, gpu)
    choice = tw.explain(tw.pq2_linear, *args)["forward"]
    assert choice.name != "wgmma_sm90" or choice.workspace_bytes > 0
    check(*args)
    assert_same_bits([tw.pq2_linear(*args)], [tw.pq2_linear(*args)])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(gpu, seed):
    choose = random.Random(seed)
    for _ in range(6):
        tokens, rows = (int(2 ** choose.uniform(0, top)) for top in (11, 15))
        cols = choose.choice([128, 512, 1024]) * choose.randint(1, 9)
        check(*operands(tokens, rows, cols, choose.choice([torch.bfloat16, torch.float16]), gpu))


@pytest.mark.parametrize(("rows", "cols"), [(17408, 5120), (5120, 17408), (9728, 2560), (2560, 9728)])
def test_the_shapes_of_models(gpu, rows, cols):
    for tokens in [1, 8, 100, 1000]:
        check(*operands(tokens, rows, cols, torch.bfloat16, gpu))


@every_dtype
@either_group
def test_the_mat_vec_uses_every_weight_exactly(device, dtype, group):
    packed = random_packed(19, 9 * group, device, group)
    units = torch.eye(9 * group, device=device, dtype=dtype)
    out = torch.cat([tw.pq2_linear(tokens, packed, None, group) for tokens in units.split(8)])
    assert torch.equal(out.T, dequantize(packed, group).to(dtype))


@every_dtype
@either_group
@pytest.mark.parametrize("groups", [3, 20, 33, 40])
def test_bits_depend_on_neither_the_batch_nor_the_other_rows(device, dtype, group, groups):
    x, packed, bias, _ = operands(8, 67 if device.type == "cpu" else 20_011, groups * group, dtype, device, group)
    x[5, 3] = torch.nan
    whole = tw.pq2_linear(x, packed, bias, group)
    assert whole.isnan().any(1).tolist() == [token == 5 for token in range(8)]
    for tokens in [slice(1), slice(7, 8), slice(2, 5), slice(8)]:
        for rows in [slice(None), slice(1), slice(3, 60)]:
            for weights in [packed[rows], packed[rows].clone()]:  # the copy's rows lie at other addresses
                assert_same_bits([tw.pq2_linear(x[tokens], weights, bias[rows], group)], [whole[tokens, rows]])


@either_group
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", ROW_TILES)
def test_every_row_tile_gives_the_same_bits(gpu, dtype, group, tile):
    """With row counts on both sides of where a block's share fills one such tile, and two."""
    blocks = torch.cuda.get_device_properties(gpu).multi_processor_count
    for groups, tokens in [(12, 1), (24, 8)]:
        x, packed, bias, _ = operands(tokens, 2 * tile * blocks + 1, groups * group, dtype, gpu, group)
        expected = tw.pq2_linear(x, packed, bias, group)
        assert_is_linear(expected, x, packed, bias, group)
        for rows in [fill * tile * blocks + extra for fill in (1, 2) for extra in (-1, 0, 1)]:
            args = (x, packed[:rows], bias[:rows], group)
            for choice in [-1, *ROW_TILES]:
                with poisoned_allocations(), overridden(row_tile=choice):
                    assert_same_bits([tw.pq2_linear(*args)], [expected[:, :rows]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "rows_per_block"), [(60, 256), (100, 128), (129, 256), (1001, 32)])
def test_tiles_that_two_blocks_share_keep_their_bits(gpu, dtype, tokens, rows_per_block):
    rows = rows_per_block * torch.cuda.get_device_properties(gpu).multi_processor_count + 515
    x, packed, bias, _ = args = operands(tokens, rows, 5120, dtype, gpu)
    whole = tw.explain(tw.pq2_linear, *args)["forward"]
    if whole.name != "wgmma_sm90":
        pytest.skip("only Hopper's GEMM shares tiles")
    rounds = [slice(rows - 515), slice(515, None)]
    part = tw.explain(tw.pq2_linear, x, packed[rounds[0]])["forward"]
    assert (whole.workspace_bytes > 0, part.name, part.workspace_bytes) == (True, "wgmma_sm90", 0)
    with poisoned_allocations():
        out = tw.pq2_linear(*args)
    assert_is_linear(out, *args)
    assert_same_bits([out[:, own] for own in rounds], [tw.pq2_linear(x, packed[own], bias[own]) for own in rounds])


def packed_layouts(packed):
    rows, width = packed.shape
    for offset, padding in [(1, 0), (2, 0), (4, 4), (8, 8), (16, 16), (0, 1)]:
        yield packed.new_full([offset + rows * (width + padding)], 255)[offset:].view(rows, -1)[:, :width].copy_(packed)
    yield packed.T.contiguous().T


@every_dtype
@pytest.mark.parametrize("tokens", [6, 150])
def test_any_layout(device, dtype, tokens):
    x, packed, bias, _ = operands(tokens, 70, 1024, dtype, device)
    x = x.view(2, -1, 1024)
    calls = [(view, packed, bias) for view in [*layouts(x).values(), x[:1, :1].expand_as(x)]]
    calls += [(x, view, bias) for view in [*packed_layouts(packed), packed[:1].expand_as(packed)]]
    calls += [(x, packed, view) for view in [*layouts(bias).values(), bias[:1].expand_as(bias)]]
    for args in calls:
        check(*args)
        if tokens <= 8:
            assert_same_bits([tw.pq2_linear(*args)], [tw.pq2_linear(*(arg.contiguous().clone() for arg in args))])
    for view in packed_layouts(packed):
        assert_same_bits([tw.pq2_dequantize(view)], [tw.pq2_dequantize(packed)])


@every_dtype
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(0, 5, 128), (3, 0, 128), (3, 5, 0), (40, 5, 0)])
def test_empty(device, dtype, tokens, rows, cols):
    x, packed, bias, _ = operands(tokens, rows, cols, dtype, device)
    with poisoned_allocations():
        out = tw.pq2_linear(x.requires_grad_(), packed, bias)
        assert torch.equal(out, bias.expand(tokens, rows))
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], torch.zeros_like(x))


@every_dtype
@either_group
@pytest.mark.parametrize("shape", [(), (2, 3), (70,)], ids=str)
def test_gradients(device, dtype, group, shape):
    _, packed, bias, _ = operands(1, 75, 512, dtype, device, group)
    weight = dequantize(packed, group)
    x, grad = (torch.randn(*shape, width, device=device).to(dtype) for width in (512, 75))
    assert_matches_formula(
        lambda x, bias: [tw.pq2_linear(x, packed, bias, group)],
        lambda x, bias: [torch.nn.functional.linear(x, weight.to(x.dtype), bias)],
        [x, bias],
        [grad],
    )


def test_second_gradients(device):
    x, packed, _, _ = operands(3, 20, 256, torch.float32, device)
    weight = dequantize(packed).float()
    (first,) = torch.autograd.grad(tw.pq2_linear(x.requires_grad_(), packed).square().sum() / 2, x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (weight.T @ weight.sum(1)).expand_as(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_several_slabs(device, dtype):
    rows, cols = (20_003, 640) if device.type == "cpu" else (100_003, 2176)
    x, packed, bias, _ = operands(33 if device.type == "cpu" else 300, rows, cols, dtype, device)
    with poisoned_allocations():
        out = tw.pq2_linear(x.requires_grad_(), packed, bias)
        grad = torch.randn_like(out)
        (grad_x,) = torch.autograd.grad(out, x, grad)
    assert_is_linear(out.detach(), x.detach(), packed, bias)
    exact = grad.double() @ dequantize(packed)
    assert (grad_x - exact).abs().max() <= max(torch.finfo(dtype).eps, 1e-5) * exact.abs().max()


def test_autocast(device):
    x, packed, bias, _ = operands(3, 20, 256, torch.float32, device)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device.type, dtype):
            out = tw.pq2_linear(x, packed, bias)
        assert_same_bits([out], [tw.pq2_linear(x.to(dtype), packed, bias.to(dtype))])


@pytest.mark.parametrize("tokens", [1, 40])
def test_more_than_2_to_the_31_bytes(gpu, tokens):
    x, packed, _, _ = operands(tokens, 1000, 5120, torch.bfloat16, gpu)
    repeated = packed.repeat(1600, 1)
    assert repeated.numel() > 2**31
    assert_is_linear(tw.pq2_linear(x, repeated)[:, -1000:], x, packed)
    last = torch.tensor([len(repeated) - 1], device=gpu)
    assert_same_bits([tw.pq2_embedding(last, repeated)], [tw.pq2_dequantize(packed[-1:])])
