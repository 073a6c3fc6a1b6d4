"""Bad arguments get the same message from Python, torch.ops and TorchScript."""

import re

import pytest
import torch

import tilewright


def segment_args(device):
    return {
        "inputs": torch.ones(6, 4, device=device),
        "ptr": torch.tensor([0, 2, 4, 6]),
        "other": torch.ones(3, 4, 5, device=device),
        "bias": torch.ones(3, 5, device=device),
    }


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("inputs", lambda t: t[0], "inputs must be 2-D [M, K], got shape [4]"),
        ("inputs", lambda t: t.long(), "inputs must be bfloat16, float16, float32 or float64, got int64"),
        ("inputs", lambda t: t.to(torch.float8_e4m3fn), "or float64, got float8_e4m3fn"),
        ("inputs", lambda t: t.to_sparse(), "inputs must be dense, got a sparse"),
        ("other", lambda t: t.to_sparse(), "other must be dense, got a sparse"),
        ("ptr", lambda t: t.to_sparse(), "ptr must be dense, got a sparse"),
        ("other", lambda t: t[0], "other must be 3-D [G, K, N], got shape [4, 5]"),
        ("other", lambda t: t[:, :3], "other must have shape [G, K, N] = [3, 4, 5], got [3, 3, 5]"),
        ("other", lambda t: t[:2], "ptr must have one entry more than other has matrices, 3, got 4"),
        ("other", lambda t: t.bfloat16(), "other must have the dtype of inputs, float32, got bfloat16"),
        ("bias", lambda t: t[0], "bias must have shape [G, N] = [3, 5], got [5]"),
        ("bias", lambda t: t.half(), "bias must have the dtype of inputs, float32, got float16"),
        ("ptr", lambda t: t[None], "ptr must be 1-D [G + 1], got shape [1, 4]"),
        ("ptr", lambda t: t.float(), "ptr must be int32 or int64, got float32"),
        ("ptr", lambda t: t[:0], "ptr must have G + 1 entries, with G within 0..1048576, got 0"),
        ("ptr", lambda t: t[:1].expand(2**20 + 2), "with G within 0..1048576, got 1048578"),
        ("ptr", lambda t: t[[0, 2, 1, 3]], "ptr[2] must be at least the entry before it, 4, got 2"),
        ("ptr", lambda t: t - 1, "ptr[0] must be within 0..M = 0..6, got -1"),
        ("ptr", lambda t: t * 2, "ptr[2] must be within 0..M = 0..6, got 8"),
    ],
)
def test_segment_matmul(device, operator, name, change, message):
    args = segment_args(device)
    args[name] = change(args[name])
    with pytest.raises(RuntimeError, match="segment_matmul: .*" + re.escape(message)):
        operator("segment_matmul")(**args)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("others", lambda ts: ts[:1], "others must hold as many tensors as inputs, 2, got 1"),
        ("biases", lambda ts: ts * 2, "biases must hold as many tensors as inputs, 2, got 4"),
        ("inputs", lambda ts: [ts[0], ts[1][None]], "inputs[1] must be 2-D [M, K], got shape [1, 2, 3]"),
        (
            "inputs",
            lambda ts: [ts[0].int(), ts[1]],
            "inputs[0] must be bfloat16, float16, float32 or float64",
        ),
        ("inputs", lambda ts: [ts[0], ts[1].double()], "inputs[1] must have the dtype of inputs[0], float32"),
        ("others", lambda ts: [ts[0], ts[1].T], "others[1] must have shape [K, N] = [3, 3], got [4, 3]"),
        ("biases", lambda ts: [ts[0][:3], ts[1]], "biases[0] must have shape [N] = [4], got [3]"),
    ],
)
def test_grouped_matmul(device, operator, name, change, message):
    shapes = {"inputs": (2, 3), "others": (3, 4), "biases": (4,)}
    args = {key: [torch.ones(shape, device=device)] * 2 for key, shape in shapes.items()}
    args[name] = change(args[name])
    with pytest.raises(RuntimeError, match="grouped_matmul: " + re.escape(message)):
        operator("grouped_matmul")(**args)


def test_wrong_devices(gpu, operator):
    for name in ("other", "bias"):
        args = segment_args(gpu)
        args[name] = args[name].cpu()
        with pytest.raises(RuntimeError, match=f"{name} must be on the device of inputs, {gpu}, got cpu"):
            operator("segment_matmul")(**args)
    args = segment_args("cpu")
    args["ptr"] = args["ptr"].to(gpu)
    with pytest.raises(RuntimeError, match=f"ptr must be on the CPU or the device of inputs, cpu, got {gpu}"):
        operator("segment_matmul")(**args)
    with pytest.raises(RuntimeError, match=r"others\[0\] must be on the device of inputs\[0\], cpu, got cuda"):
        operator("grouped_matmul")([torch.ones(1, 1)], [torch.ones(1, 1, device=gpu)])


def test_checking_a_ptr_on_the_gpu(gpu, operator, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    args = segment_args(gpu) | {"ptr": torch.tensor([0, 4, 2, 6], device=gpu)}
    with pytest.raises(RuntimeError, match=re.escape("ptr[2] must be at least the entry before it, 4, got 2")):
        operator("segment_matmul")(**args)


def test_a_misspelt_switch(gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNELS", "portabel")
    with pytest.raises(RuntimeError, match="TILEWRIGHT_KERNELS must be auto or portable, got 'portabel'"):
        tilewright.segment_matmul(**segment_args(gpu))


def test_an_output_too_large_to_allocate(device):
    one = torch.ones(1, 1, device=device)
    with pytest.raises(RuntimeError, match=f"{device.type.upper()} out of memory"):
        tilewright.segment_matmul(one.expand(2**25, 1), torch.tensor([0, 1]), one.expand(1, 1, 2**25))
    assert tilewright.segment_matmul(one, torch.tensor([0, 1]), one[None]).item() == 1
