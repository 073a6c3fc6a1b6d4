"""The choice of a kernel, as `explain` shows it. It needs no GPU."""

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import name_of
from tests.fp8.test_candidates import CALLS, CASES
from tests.helpers.promises import layouts
from tilewright._explain import cast_candidates

ONE = torch.empty(1, device="meta")
every_call = pytest.mark.parametrize(("name", "source"), CASES, ids=name_of)


@pytest.fixture(autouse=True)
def default_switches(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)


def matrix(*shape, source=torch.bfloat16):
    return torch.empty(shape, dtype=source, device="meta")


def explained(x, name="fp8_cast_transpose", gpu=tw.H100):
    return tw.explain(name, *CALLS[name](x, ONE, ONE), gpu=gpu)


@every_call
@pytest.mark.parametrize("shape", [(2048, 2048), (4096, 14336), (8192, 7168), (32768, 1024)], ids=str)
def test_common_shapes_need_no_compile(name, source, shape):
    choice = explained(matrix(*shape, source=source), name)["forward"]
    assert choice.name == "built-in" and not choice.halo and min(choice.access_bytes) >= 8


@every_call
def test_any_layout_has_a_built_in_kernel_and_a_compiled_one(name, source, monkeypatch):
    for use, kind in [("never", "built-in"), ("always", "nvrtc")]:
        monkeypatch.setenv("TILEWRIGHT_NVRTC", use)
        for x in layouts(torch.zeros(259, 131).to(source)).values():
            assert explained(x, name)["forward"].name == kind


@pytest.mark.parametrize(
    ("x", "widths"),
    [
        (matrix(256, 256), (16, 8, 16)),
        (matrix(264, 256), (16, 8, 8)),
        (matrix(256, 260), (8, 1, 16)),
        (matrix(256, 264)[:, 2:258], (4, 8, 16)),
        (matrix(256, 264)[:, 1:257], (1, 8, 16)),
        (matrix(256, 512)[:, ::2], (1, 8, 16)),
    ],
)
def test_accesses_are_as_wide_as_the_rows_allow(x, widths, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "always")
    candidates = cast_candidates("fp8_cast_transpose", x, ONE, gpu=tw.H100)
    assert {choice.access_bytes for choice in candidates if not choice.halo} == {widths}


@pytest.mark.parametrize("shape", [(4099, 4096), (4096, 4099), (8200, 8200), (50257, 768)], ids=str)
def test_large_odd_shapes_write_whole_sectors(shape):
    assert all(choice.halo for choice in explained(matrix(*shape)).values())


def test_a_compiled_choice_comes_with_its_fall_back():
    explanation = explained(matrix(4099, 4096))
    assert [choice.name for choice in explanation.values()] == ["nvrtc", "built-in"]
    assert explanation["forward"].estimated_us < explanation["without NVRTC"].estimated_us


def test_the_estimate_follows_the_size_and_the_gpu():
    def estimate(rows, gpu=tw.H100):
        return explained(matrix(rows, 8192), gpu=gpu)["forward"].estimated_us

    half = tw.Gpu(90, tw.H100.multiprocessors // 2, tw.H100.shared_bytes)
    assert estimate(16384) == pytest.approx(2 * estimate(8192), rel=0.05)
    assert estimate(8192, half) == pytest.approx(estimate(16384), rel=0.01)


@pytest.mark.parametrize("source", [torch.uint8, torch.bfloat16, torch.float32], ids=name_of)
def test_a_tile_of_one_row_never_transposes(source):
    candidates = cast_candidates("transpose", matrix(16, 16, source=source), gpu=tw.H100)
    assert min(choice.tile[0] for choice in candidates) >= 32


def test_workspaces():
    x = matrix(1000, 512)
    assert explained(x)["forward"].workspace_bytes == 0
    assert explained(x, "fp8_cast_transpose_dbias")["forward"].workspace_bytes == 4 * 8 * 512
    assert tw.explain(tw.fp8_quantize_blockwise, x, block=(1, -1), gpu=tw.H100)["forward"].name == "built-in rows"
    both = tw.explain(tw.fp8_quantize_blockwise_both, x, block=(1, -1), gpu=tw.H100)
    assert both["forward"].workspace_bytes == 4 * (1000 + 512)


def test_calls_without_a_gpu_kernel():
    assert explained(torch.zeros(4, 4), gpu=None)["forward"].name == "cpu"
    assert explained(matrix(0, 64))["forward"].name == "none"


def test_a_bad_dtype_is_named():
    with pytest.raises(RuntimeError, match=r"fp8_cast_transpose: x must be bfloat16, float16 or float32, got float64"):
        explained(matrix(4, 4, source=torch.float64))
