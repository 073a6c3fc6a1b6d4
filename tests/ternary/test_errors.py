"""Bad input names the argument, what was expected and what came."""

import re

import pytest
import torch

import tilewright as tw
from tests.hadamard.test_errors import ones

PACKED = ones(5, 68, dtype=torch.uint8)
CASES = [
    ("pq2_quantize", [ones(128)], "weight must be 2-D [N, K], got shape [128]"),
    ("pq2_quantize", [ones(2, 192)], "weight must have a width that 128 divides, got shape [2, 192]"),
    ("pq2_quantize", [ones(2, 128).double()], "weight must be bfloat16, float16 or float32, got float64"),
    ("pq2_quantize", [ones(2, 128), 32], "group must be 64 or 128, got 32"),
    ("pq2_dequantize", [PACKED.char()], "packed must be uint8, got int8"),
    ("pq2_dequantize", [PACKED[0]], "packed must be 2-D [N, bytes], got shape [68]"),
    ("pq2_dequantize", [PACKED[:, :36]], "packed must have rows of 34 bytes for each 128 weights, got shape [5, 36]"),
    ("pq2_dequantize", [PACKED, torch.int8], "dtype must be bfloat16, float16 or float32, got int8"),
    ("pq2_embedding", [ones(2), PACKED], "ids must be int32 or int64, got float32"),
    ("pq2_embedding", [torch.tensor([0, 5]), PACKED], "ids must be within 0..N - 1 = 0..4, got 5 at position 1"),
    ("pq2_embedding", [torch.tensor(-1), PACKED], "ids must be within 0..N - 1 = 0..4, got -1 at position 0"),
    ("pq2_linear", [ones(), PACKED], "x must have one dimension or more, got shape []"),
    ("pq2_linear", [ones(128), PACKED], "x must be as wide as packed has weights in a row, 256, got shape [128]"),
    ("pq2_linear", [ones(256).double(), PACKED], "x must be bfloat16, float16 or float32, got float64"),
    ("pq2_linear", [ones(256), PACKED, ones(4)], "bias must have shape [N] = [5], got [4]"),
    ("pq2_linear", [ones(256), PACKED, ones(5).half()], "bias must have the dtype of x, float32, got float16"),
    ("pq2_linear", [ones(256), PACKED, None, 64], "packed must have rows of 18 bytes for each 64 weights, got shape"),
]


@pytest.mark.parametrize(("name", "args", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_arguments(device, operator, name, args, message, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with pytest.raises(RuntimeError, match=re.escape(f"{name}: {message}")):
        operator(name)(*(arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args))


def test_sizes_past_the_limits_are_refused_before_any_copy(device):
    byte, one = ones(1, 1, dtype=torch.uint8, device=device), ones(1, 1, device=device)
    with pytest.raises(RuntimeError, match="packed must hold at most 1073741823 rows of 16777216 weights, got 1099"):
        tw.pq2_dequantize(byte.expand(2**40, 34))
    with pytest.raises(RuntimeError, match=r"weight must hold at most .* got 1 of 1099511627776"):
        tw.pq2_quantize(one.expand(1, 2**40))
    with pytest.raises(RuntimeError, match="x must have at most 1073741823 rows, got 1099511627776"):
        tw.pq2_linear(one.expand(2**40, 128), byte.expand(1, 34))


def test_arguments_on_another_device(gpu):
    with pytest.raises(RuntimeError, match=r"packed must be on the device of x, cuda:\d+, got cpu"):
        tw.pq2_linear(ones(256, device=gpu), PACKED)
    with pytest.raises(RuntimeError, match=r"ids must be on the device of packed, cuda:\d+, got cpu"):
        tw.pq2_embedding(torch.tensor([0]), PACKED.to(gpu))
