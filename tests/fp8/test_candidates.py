"""Whichever kernel the planner picks, the bits are those that the other tests check."""

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import name_of, random_values, scalar
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tilewright._explain import cast_candidates, overridden

# Rows of each output that are aligned to sectors, to 16, 8 or 4 bytes, or not at all; sizes just past a tile or a halo.
SHAPES = [(288, 416), (272, 264), (260, 400), (259, 289), (161, 256), (256, 131), (3, 7)]
CALLS = {
    "fp8_cast": lambda x, scale, amax: (x, scale, torch.float8_e5m2fnuz, amax),
    "fp8_cast_transpose": lambda x, scale, amax: (x, scale, torch.float8_e4m3fn, amax),
    "fp8_cast_transpose_dbias": lambda x, scale, amax: (x, scale, torch.float8_e5m2, amax),
    "fp8_cast_transpose_dact_dbias": lambda x, scale, amax: (x, x, "silu", scale, torch.float8_e5m2, amax),
    "fp8_multi_cast_transpose": lambda x, scale, amax: ([x, x[:128]], [scale] * 2, torch.float8_e4m3fn, [amax] * 2),
    "fp8_quantize_blockwise": lambda x, scale, amax: (x,),
    "fp8_quantize_blockwise_both": lambda x, scale, amax: (x,),
    "transpose": lambda x, scale, amax: (x,),
}
CASES = [(name, torch.bfloat16) for name in CALLS]
CASES += [("fp8_cast_transpose", torch.float32), ("transpose", torch.float32), ("transpose", torch.float8_e4m3fn)]


@pytest.mark.parametrize(("name", "source"), CASES, ids=name_of)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_all_candidates_agree(cuda, monkeypatch, name, source, shape):
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "wait")
    amax = scalar(0, cuda)
    args = CALLS[name](random_values(shape, source, cuda), scalar(1.7, cuda), amax)

    def run():
        amax.zero_()
        with poisoned_allocations():
            return [*torch.utils._pytree.tree_leaves(getattr(tw, name)(*args)), amax.clone()]

    expected, candidates = run(), cast_candidates(name, *args)
    assert {choice.name for choice in candidates} == {"built-in", "nvrtc"}
    for index in range(len(candidates)):
        with overridden(fp8_candidate=index):
            assert_same_bits(run(), expected)
    with (
        overridden(fp8_candidate=len(candidates)),
        pytest.raises(RuntimeError, match=f"must be below {len(candidates)}"),
    ):
        run()
