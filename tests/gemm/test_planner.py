"""The planner and schedulers that the GPU runs, on the host."""

import itertools
import random

import pytest
import torch

from tilewright import H100, Gpu, explain, grouped_matmul, linear, segment_matmul
from tilewright._info import host_module

schedulers = host_module().gemm
A100 = Gpu(capability=80, multiprocessors=108, shared_bytes=164 * 1024)
B200 = Gpu(capability=100, multiprocessors=148, shared_bytes=228 * 1024)


def random_ptr(draw):
    longest = draw.choice([2, 50, 3000])
    sizes = [draw.randint(0, longest) * (draw.random() > 0.3) for _ in range(draw.randint(1, 40))]
    return list(itertools.accumulate(sizes, initial=draw.choice([0, 11])))


@pytest.mark.parametrize("by_group", [False, True])
def test_ranges_cover_each_row_once_and_list_the_parts_to_add(by_group):
    draw = random.Random(0)
    for _ in range(2000):
        ptr = random_ptr(draw)
        groups, cost, alignment = len(ptr) - 1, draw.choice([1, 7, 200]), draw.choice([1, 16, 64])
        waves = 1 if by_group else draw.choice([1, 1, 2, 5])
        count = groups if by_group else waves * draw.choice([1, 2, 5, 132])
        ranges = schedulers.row_ranges(ptr, count, cost, alignment, waves, by_group)
        pieces = {group: [] for group in range(groups)}
        for own, _ in ranges:
            for group, *piece in own:
                pieces[group].append(piece)
        added = {}
        for index, (_, (group, first, last)) in enumerate(ranges):
            if group >= 0:
                assert first < index <= last
                assert all(cut == (group, first, last) for _, cut in ranges[first + 1 : last + 1])
                added[group] = [2 * first + 1, *range(2 * first + 2, 2 * last + 1, 2)]
        for group, parts in pieces.items():
            begins, rows, slots = map(list, zip(*parts, strict=True))
            assert list(itertools.accumulate(rows, initial=ptr[group])) == [*begins, ptr[group + 1]]
            assert slots == added.get(group, [-1])
        if not by_group and waves == 1:
            fair = max(alignment, -(-(ptr[-1] - ptr[0] + cost * groups) // count))
            assert all(sum(piece[2] for piece in own) < fair + alignment for own, _ in ranges)


def test_ranges_of_one_tile_hold_no_longer_piece():
    draw = random.Random(1)
    for _ in range(300):
        ptr = random_ptr(draw)
        count = -(-(ptr[-1] + 32 * (len(ptr) - 1)) // 64)
        assert all(piece[2] <= 64 for own, _ in schedulers.row_ranges(ptr, count, 32, 64, 1, False) for piece in own)


def test_even_tiles_cover_the_output_once_with_little_padding():
    draw = random.Random(2)
    for _ in range(300):
        ptr, cols = [2 * entry for entry in random_ptr(draw)], draw.randint(1, 5)
        tiles = {}
        for group, begin, rows, col in schedulers.even_tiles(ptr, cols):
            tiles.setdefault((group, col), []).append((begin, rows))
        assert set(tiles) == {(g, col) for g in range(len(ptr) - 1) if ptr[g + 1] > ptr[g] for col in range(cols)}
        for (group, _), parts in tiles.items():
            begins, rows = map(list, zip(*sorted(parts), strict=True))
            assert list(itertools.accumulate(rows, initial=ptr[group])) == [*begins, ptr[group + 1]]
            assert len(rows) == -(-sum(rows) // 256)
            assert max(rows) <= 256 and max(rows) - min(rows) < 32


def plan(dtype, groups, rows, k, n, gpu=H100, offset=0, transposed=False):
    inputs = torch.empty(rows * k + offset, dtype=dtype, device="meta")[offset:].view(rows, k)
    other = inputs.new_empty(groups, n, k).mT if transposed else inputs.new_empty(groups, k, n)
    ptr = torch.empty(groups + 1, dtype=torch.int64, device="meta")
    return explain(segment_matmul, inputs, ptr, other, inputs.new_empty(groups, n), gpu=gpu)


@pytest.mark.parametrize(
    ("dtype", "k", "n", "options", "kernel"),
    [
        (torch.bfloat16, 64, 64, {}, "resident_sm90"),
        (torch.float32, 256, 256, {}, "resident_sm90"),
        (torch.float32, 128, 64, {"transposed": True}, "resident_sm90"),
        (torch.float16, 2048, 1536, {}, "warp_specialised_sm90"),
        (torch.bfloat16, 2048, 1536, {"transposed": True}, "warp_specialised_sm90"),
        (torch.float32, 2048, 1536, {}, "convert_sm90"),
        (torch.bfloat16, 63, 64, {}, "unaligned_sm90"),
        (torch.float32, 64, 47, {}, "unaligned_sm90"),
        (torch.bfloat16, 64, 64, {"offset": 1}, "unaligned_sm90"),
        (torch.bfloat16, 2048, 1536, {"gpu": A100}, "cutlass_sm80"),
        (torch.bfloat16, 2047, 1536, {"gpu": A100}, "mma_sm80"),
        (torch.float32, 2048, 1536, {"gpu": A100}, "mma_sm80"),
        (torch.float16, 64, 64, {"gpu": B200}, "cutlass_sm100"),
        (torch.float64, 63, 47, {"gpu": A100}, "cutlass_sm80"),
        (torch.bfloat16, 32, 32, {"gpu": A100}, "mma_sm80"),
        (torch.float64, 64, 64, {}, "cutlass_sm90"),
        (torch.float32, 64, 64, {"gpu": None}, "cpu"),
    ],
)
def test_forward_kernel(dtype, k, n, options, kernel):
    assert plan(dtype, 16, 100_000, k, n, **options)["forward"].name == kernel


@pytest.mark.parametrize("n", [2048, 4096, 5120, 12288, 24576])
@pytest.mark.parametrize("rows", [1, 16, 128, 256])
def test_few_rows_fill_the_gpu(n, rows):
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta")
    choice = explain(linear, x, x.new_empty(n, 4096), gpu=H100)["forward"]
    assert choice.blocks >= H100.multiprocessors // 2 and choice.workspace_bytes == 0


@pytest.mark.parametrize(("k", "kernel"), [(1024, "cutlass_sm90"), (1023, "mma_sm80"), (10**6, "mma_sm80")])
def test_a_list_goes_to_cutlass_unless_it_is_unaligned_or_needs_split_k(k, kernel):
    a = torch.empty(256, k, dtype=torch.bfloat16, device="meta")
    assert explain(grouped_matmul, [a] * 3, [a.new_empty(k, 512)] * 3, gpu=H100)["forward"].name == kernel


@pytest.mark.parametrize("gpu_model", [H100, A100, B200])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_workspace_stays_under_64_mb_and_twice_the_weights(gpu_model, dtype):
    for groups, rows, k, n in itertools.product([1, 2**20], [1, 10**9], *[[1, 32, 256, 1024, 30_000]] * 2):
        choices = plan(dtype, groups, rows, k, n, gpu_model).values()
        # This leaves room for a copy of ptr.
        assert max(choice.workspace_bytes for choice in choices) < 55e6 + 2 * groups * k * n * dtype.itemsize
        assert all(choice.blocks > 0 for choice in choices)


def test_a_long_grouped_sum_is_shared_out():
    a = torch.empty(10**6, 64, device="meta")
    choice = explain(grouped_matmul, [a.T], [a], gpu=H100)["forward"]
    assert choice.blocks >= H100.multiprocessors and 0 < choice.workspace_bytes < 64e6


def test_explain_follows_the_kernels_switch(gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNELS", "portable")
    inputs = torch.ones(8, 64, device=gpu)
    assert (
        explain("segment_matmul", inputs, torch.tensor([0, 8]), inputs.new_ones(1, 64, 64))["forward"].name
        == "mma_sm80"
    )


def test_explain_names_what_it_knows():
    with pytest.raises(ValueError, match=r"op must be one of .*attention, .*fp8_cast, .*segment_matmul, .*, got 'mm'"):
        explain(torch.mm)
