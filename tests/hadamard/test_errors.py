"""Bad input names the argument, what was expected and what came."""

import re

import pytest
import torch

import tilewright as tw


def ones(*shape, **options):
    return torch.ones(shape, **options)


BLOCK = "block must be a power of two from 32 to 8192, got "
CASES = [
    ("hadamard", [ones(64), 16], BLOCK + "16"),
    ("hadamard", [ones(96), 96], BLOCK + "96"),
    ("hadamard", [ones(16384), 16384], BLOCK + "16384"),
    ("hadamard", [ones(64), -64], BLOCK + "-64"),
    ("hadamard", [ones(2560)], "block must divide the width of x, 2560, got 1024"),
    ("hadamard", [ones()], "x must have one dimension or more, got shape []"),
    ("hadamard", [ones(64).double(), 64], "x must be bfloat16, float16 or float32, got float64"),
    ("hadamard", [ones(64), 64, ones(32)], "signs must have shape [width] = [64], got [32]"),
    ("hadamard", [ones(64), 64, ones(64).cfloat()], "signs must have a real dtype that has a sign, got complex64"),
    ("rms_norm", [ones(2, 8), ones(1, 8)], "weight must have shape [width] = [8], got [1, 8]"),
    ("rms_norm", [ones(8), ones(8).long()], "weight must be bfloat16, float16 or float32, got int64"),
    ("rms_norm", [ones(8), ones(8), -1.0], "eps must be finite and not negative, got -1"),
    ("rms_norm", [ones(8), ones(8), torch.nan], "eps must be finite and not negative, got nan"),
    ("rms_norm", [ones(32769), ones(32769)], "x must be at most 32768 wide, got shape [32769]"),
    ("rms_norm_hadamard", [ones(96), ones(96), 0.0, 64], "block must divide the width of x, 96, got 64"),
    ("add_rms_norm_hadamard", [ones(2, 8), ones(8), ones(8)], "residual must have shape x.shape = [2, 8], got [8]"),
    ("swiglu", [ones(8), ones(8).half()], "up must have the dtype of gate, float32, got float16"),
    ("swiglu_hadamard", [ones(64), ones(32), 32], "up must have shape gate.shape = [64], got [32]"),
]


@pytest.mark.parametrize(("name", "args", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_arguments(device, operator, name, args, message):
    with pytest.raises(RuntimeError, match=re.escape(f"{name}: {message}")):
        operator(name)(*(arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args))


@pytest.mark.parametrize("value", [0, 0.5, -2, torch.nan])
def test_a_sign_that_is_not_one(device, value, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    signs = ones(64, device=device)
    signs[9] = value
    with pytest.raises(RuntimeError, match=re.escape(f"signs[9] must be +1 or -1, got {value}")):
        tw.hadamard(torch.ones_like(signs), 64, signs)


def test_arguments_on_another_device(gpu):
    x = ones(64, device=gpu)
    with pytest.raises(RuntimeError, match=r"signs must be on the device of x, cuda:\d+, got cpu"):
        tw.hadamard(x, 64, ones(64))
    with pytest.raises(RuntimeError, match=r"weight must be on the device of x, cuda:\d+, got cpu"):
        tw.rms_norm(x, ones(64))


def test_a_bad_dependent_launch_switch(gpu, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_PDL", "off")
    with pytest.raises(RuntimeError, match="TILEWRIGHT_PDL must be 1 or 0, got 'off'"):
        tw.hadamard(ones(1024, device=gpu))
