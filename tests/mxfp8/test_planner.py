"""Which tile a call gets, on which GPU."""

import pytest
import torch

import tilewright as tw

MI300X = tw.Gpu(capability=0, multiprocessors=304, shared_bytes=64 * 1024, amd=True)


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def plan(op, *args, gpu=tw.H100, **options):
    return tw.explain(op, *args, gpu=gpu, **options)["forward"]


@pytest.mark.parametrize(
    ("x", "model", "name"),
    [
        (meta(1024, 1024), tw.H100, "small"),
        (meta(3072, 3072), tw.H100, "large"),
        (meta(3072, 3072), MI300X, "small"),
        (meta(4096, 4096), MI300X, "large"),
        (meta(128, 256, 256), tw.H100, "large"),
        (meta(2**20, 64), tw.H100, "small"),
        (meta(4099, 4096), tw.H100, "large"),
        (meta(4099, 4096).T, tw.H100, "large"),
        (meta(4096, 4099), tw.H100, "any layout"),
        (meta(4096, 4104)[:, 1:-7], tw.H100, "any layout"),
    ],
)
def test_the_tile_follows_the_shape_and_the_device(x, model, name):
    assert plan(tw.mxfp8_quantize_both, x, gpu=model).name == name


@pytest.mark.parametrize("shape", [(2**24,), (1, 2**24), (2**19, 32), (2**12, 2, 2**11)], ids=str)
def test_dense_rows_fill_their_tiles_whatever_the_shape(shape):
    x = meta(*shape)
    assert plan(tw.mxfp8_quantize, x).blocks == 2**24 // (128 * 128)
    assert plan(tw.mxfp8_dequantize, *tw.mxfp8_quantize(x)).blocks == 2**24 // (16 * 256)


@pytest.mark.parametrize(
    ("width", "swizzle", "name"),
    [(4096, True, "large"), (4128, False, "large"), (4128, True, "any layout"), (4104, False, "any layout")],
)
def test_the_backward_kernel_needs_halves_of_whole_blocks(width, swizzle, name):
    args = meta(4096, width), meta(4096, 2 * width), "silu"
    assert plan(tw.mxfp8_quantize_both_gated_backward, *args, swizzle=swizzle).name == name


def test_only_the_sums_need_memory():
    assert plan(tw.mxfp8_quantize_both_gated, meta(1000, 512), "silu").workspace_bytes == 0
    assert plan(tw.mxfp8_quantize_dbias, meta(10, 100, 512)).workspace_bytes == 4 * 8 * 512
    assert plan(tw.mxfp8_quantize_both_dbias, meta(10, 100, 512)).workspace_bytes == 4 * 10 * 512


def test_the_cpu_nothing_and_a_bad_dim():
    assert plan(tw.mxfp8_quantize, torch.ones(4, 4), gpu=None).name == "cpu"
    assert plan(tw.mxfp8_quantize, meta(0, 4)).name == "none"
    with pytest.raises(RuntimeError, match="dim must be -1 or -2, got 0"):
        plan(tw.mxfp8_quantize, meta(4, 4), dim=0)


def test_amd_gets_only_portable_kernels(monkeypatch):
    inputs, other, scale = meta(100_000, 128).float(), meta(50, 128, 128).float(), meta(1).float()
    passes = tw.explain(tw.segment_matmul, inputs, torch.arange(51), other, allow_tf32=True, gpu=MI300X)
    assert [(choice.name, choice.math) for choice in passes.values()] == [("tiled", "fp32")] * 3
    monkeypatch.delenv("TILEWRIGHT_NVRTC", raising=False)
    assert plan(tw.fp8_cast_transpose, meta(4099, 4096), scale, gpu=MI300X).name == "built-in"
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "always")
    with pytest.raises(RuntimeError, match="TILEWRIGHT_NVRTC must be auto, wait or never on an AMD GPU"):
        plan(tw.fp8_cast_transpose, meta(4099, 4096), scale, gpu=MI300X)
