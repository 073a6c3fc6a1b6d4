"""Which kernel and tile a call gets, asked without a GPU."""

import random

import pytest
import torch

import tilewright as tw

A100, ADA = tw.Gpu(80, 108, 164 * 1024), tw.Gpu(89, 128, 100 * 1024)
MI300 = tw.Gpu(0, 304, 64 * 1024, amd=True)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plan(rows, cols, tokens=1, gpu=tw.H100, dtype=torch.bfloat16, group=128):
    packed = meta(rows, cols // group * (2 + group // 4), dtype=torch.uint8)
    return tw.explain(tw.pq2_linear, meta(tokens, cols, dtype=dtype), packed, group=group, gpu=gpu)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "mma_sm90"),
        ({"tokens": 16}, "mma_sm90"),
        ({"tokens": 2048}, "wgmma_sm90"),
        ({"cols": 2560}, "mma_sm90"),
        ({"cols": 2560, "tokens": 2048}, "wgmma_sm90"),
        ({"cols": 2688}, "mma_sm90"),
        ({"cols": 2816, "tokens": 9}, "mma_sm90"),
        ({"cols": 2688, "tokens": 2048}, "wgmma_sm90"),
        ({"cols": 2688, "rows": 70_003}, "mma_sm90"),
        ({"cols": 2688, "rows": 70_003, "tokens": 2048}, "slabs"),
        ({"group": 64, "tokens": 192}, "mma_sm90"),
        ({"group": 64, "tokens": 193}, "slabs"),
        ({"dtype": torch.float32}, "fma"),
        ({"dtype": torch.float32, "tokens": 33}, "slabs"),
        ({"gpu": A100}, "mma_sm80"),
        ({"gpu": ADA, "tokens": 2048}, "slabs"),
        ({"gpu": MI300, "tokens": 8}, "fma"),
    ],
    ids=str,
)
def test_kernels(options, kernel):
    assert plan(**{"rows": 17408, "cols": 5120} | options)["forward"].name == kernel


def test_the_row_tile_is_the_smallest_that_holds_a_blocks_share():
    tiles = {rows: plan(rows, 5120)["forward"].tile[0] for rows in [1, 2112, 2113, 3168, 3169, 4225, 5280, 5281, 6336]}
    assert list(tiles.values()) == [16, 16, 24, 24, 32, 40, 40, 48, 48]
    assert [plan(rows, 5120)["forward"].tile[0] for rows in (6337, 10240, 17408, 248320)] == [32, 40, 48, 48]


def test_the_gemm_shares_tiles_only_where_the_last_round_would_be_nearly_empty():
    workspaces = [plan(128 * tiles, 5120, 256)["forward"].workspace_bytes for tiles in (132, 136, 260, 264)]
    assert workspaces == [0, 132 * 128 * 256 * 4, 0, 0]


def test_up_to_eight_tokens_share_a_kernel_and_no_workspace_passes_64_mb():
    choose = random.Random(0)
    for _ in range(500):
        rows, cols = int(2 ** choose.uniform(0, 20)), 128 * int(2 ** choose.uniform(0, 10))
        options = {"gpu": choose.choice([tw.H100, A100, MI300]), "dtype": choose.choice([torch.float16, torch.float32])}
        alone, eight, many = (plan(rows, cols, tokens, **options) for tokens in (1, 8, choose.randint(9, 5000)))
        assert alone["forward"] == eight["forward"]
        assert alone["forward"].workspace_bytes == 0
        assert all(choice.workspace_bytes <= 64e6 for choice in [*alone.values(), *many.values()])


def test_a_pass_takes_16_tokens_where_it_has_more_than_8():
    calls = [(8, A100), (9, A100), (16, ADA), (16, tw.H100)]
    assert [plan(17408, 5120, tokens, gpu)["forward"].tile[1] for tokens, gpu in calls] == [8, 16, 16, 16]


def test_few_tiles_are_split_along_k():
    few, many = (plan(rows, 12288, 300)["forward"] for rows in (4096, 8448))
    assert (few.tile, few.blocks, few.workspace_bytes) == ((128, 160), 128, 64 * 128 * 160 * 4)
    assert (many.blocks, many.workspace_bytes) == (132, 0)


def test_transform_kernels():
    def choice(x, gpu=tw.H100, block=128):
        return tw.explain(tw.rms_norm_hadamard, x, meta(x.shape[-1]), block=block, gpu=gpu)["forward"]

    assert (
        str(choice(meta(1, 5120), block=1024))
        == "short, bfloat16, tile 1x2048, 3 blocks of 256 threads, 0.0 MiB workspace"
    )
    shapes = [(8192, 5120), (1, 16384), (600, 128), (100_000, 128), (100_000, 640)]
    assert [choice(meta(*shape)).name for shape in shapes] == ["long", "long", "short", "narrow", "long"]
    assert choice(meta(5120, 4).T).name == "any layout"
    assert choice(meta(8192, 5120), MI300).threads == 192
    assert tw.explain("swiglu", torch.ones(3), torch.ones(3))["forward"].name == "cpu"


def test_explain_refuses_what_the_operator_would():
    with pytest.raises(RuntimeError, match="block must be a power of two from 32 to 8192, got 0"):
        tw.explain(tw.hadamard, meta(96), 0, gpu=tw.H100)
    with pytest.raises(RuntimeError, match=r"x must be as wide as packed has weights in a row, 128, got shape \[256\]"):
        tw.explain(tw.pq2_linear, meta(256), meta(4, 34, dtype=torch.uint8), gpu=tw.H100)
