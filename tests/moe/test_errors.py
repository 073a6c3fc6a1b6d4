"""Bad arguments get the same message from Python, torch.ops and TorchScript."""

import re

import pytest
import torch

from tests.moe.reference import Fp8Segments


def assert_refused(operator, op, args, name, change, message):
    args[name] = change(args.get(name))
    with pytest.raises(RuntimeError, match=f"{op}: .*{re.escape(message)}"):
        operator(op)(**args)


def ones(device, **shapes):
    return {name: torch.ones(shape, device=device) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hidden", lambda t: t[None], "hidden must be 2-D [T, H], got shape [1, 5, 4]"),
        ("hidden", lambda t: t.int(), "hidden must be bfloat16, float16, float32 or float64, got int32"),
        ("top_k_index", lambda t: t[:4], "top_k_index must have shape [T, k] = [5, 2], got [4, 2]"),
        ("top_k_index", lambda t: t[:, 0], "top_k_index must be 2-D [T, k], got shape [5]"),
        ("top_k_index", lambda t: t.float(), "top_k_index must be int32 or int64, got float32"),
        ("top_k_index", lambda t: t[:, :1].expand(5, 2**30), "at most 2146435072 elements, got shape [5, 1073741824]"),
        ("top_k_weights", lambda t: t.T, "top_k_weights must have shape [T, k] = [5, 2], got [2, 5]"),
        ("top_k_weights", lambda t: t.long(), "top_k_weights must be bfloat16, float16, float32 or float64, got int64"),
        ("gate_up", lambda t: t[0], "gate_up must be 3-D [E, 2I, H], got shape [6, 4]"),
        ("gate_up", lambda t: t[:, :5], "gate_up must have an even number of rows, 2I, got shape [2, 5, 4]"),
        ("gate_up", lambda t: t[:1].expand(8193, 6, 4), "gate_up must hold at most 8192 experts, got 8193"),
        ("gate_up", lambda t: t[..., :3], "gate_up must have shape [E, 2I, H] = [2, 6, 4], got [2, 6, 3]"),
        ("gate_up", lambda t: t.half(), "gate_up must have the dtype of hidden, float32, got float16"),
        ("down", lambda t: t.mT, "down must have shape [E, H, I] = [2, 4, 3], got [2, 3, 4]"),
        ("gate_up_bias", lambda t: t[0], "gate_up_bias must have shape [E, 2I] = [2, 6], got [6]"),
        ("down_bias", lambda t: t.double(), "down_bias must have the dtype of hidden, float32, got float64"),
        ("activation", lambda _: "relu", "activation must be silu, gelu, gelu_tanh or gpt_oss, got 'relu'"),
        ("limit", lambda _: 0.0, "limit must be positive or None, got 0"),
        ("limit", lambda _: torch.nan, "limit must be positive or None, got nan"),
    ],
)
def test_moe_experts(device, operator, name, change, message):
    args = ones(device, hidden=(5, 4), top_k_weights=(5, 2), gate_up=(2, 6, 4), down=(2, 4, 3))
    args |= ones(device, gate_up_bias=(2, 6), down_bias=(2, 4)) | {"top_k_index": args["top_k_weights"].long()}
    assert_refused(operator, "moe_experts", args, name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("num_experts", lambda _: -1, "num_experts must be within 0..8192, got -1"),
        ("num_experts", lambda _: 8193, "num_experts must be within 0..8192, got 8193"),
        ("top_k_index", lambda t: t.T, "top_k_index must have shape [T, k] = [5, 5], got [2, 5]"),
    ],
)
def test_moe_dispatch(device, operator, name, change, message):
    args = ones(device, hidden=(5, 4)) | {"top_k_index": torch.ones(5, 2, device=device).int(), "num_experts": 2}
    assert_refused(operator, "moe_dispatch", args, name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rows", lambda t: t[0], "rows must be 2-D [R, H], got shape [4]"),
        ("rows", lambda t: t[:1].expand(2**31, 4), "rows must have at most 2146435072 rows, got 2147483648"),
        ("positions", lambda t: t.short(), "positions must be int32 or int64, got int16"),
        ("weights", lambda t: t[:, :1], "weights must have shape [T, k] = [5, 2], got [5, 1]"),
    ],
)
def test_moe_combine(device, operator, name, change, message):
    args = ones(device, rows=(10, 4), weights=(5, 2)) | {"positions": torch.ones(5, 2, device=device).int()}
    assert_refused(operator, "moe_combine", args, name, change, message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("inputs", lambda t: t.bfloat16(), "inputs must be float8_e4m3fn or float8_e4m3fnuz, got bfloat16"),
        ("other", lambda t: t.view(torch.float8_e5m2), "the dtype of inputs, float8_e4m3fn, got float8_e5m2"),
        ("other", lambda t: t.mT, "other must have shape [G, K, N] = [2, 130, 130], got [2, 8, 130]"),
        ("inputs_scale", lambda t: t[:, :1], "inputs_scale must have shape [M, ceil(K / 128)] = [5, 2], got [5, 1]"),
        ("inputs_scale", lambda t: t.half(), "inputs_scale must be float32, got float16"),
        ("other_scale", lambda t: t.mT, "[G, ceil(K / 128), ceil(N / 128)] = [2, 2, 1], got [2, 1, 2]"),
        ("ptr", lambda t: t[:2], "ptr must have one entry more than other has matrices, 3, got 2"),
        ("ptr", lambda t: t.cpu() * 2, "ptr[2] must be within 0..M = 0..5, got 10"),
        ("out_dtype", lambda _: torch.float64, "out_dtype must be bfloat16, float16 or float32, got float64"),
    ],
)
def test_segment_matmul_fp8(device, operator, name, change, message):
    args = vars(Fp8Segments.random(device, [2, 3], 130, 8))
    assert_refused(operator, "segment_matmul_fp8", args, name, change, message)


def test_slots_on_another_device(gpu, operator):
    args = ones(gpu, hidden=(5, 4)) | {"top_k_index": torch.ones(5, 2, device=gpu).int(), "num_experts": 2}
    assert_refused(operator, "moe_dispatch", args, "top_k_index", torch.Tensor.cpu, "the device of hidden, cuda:")
