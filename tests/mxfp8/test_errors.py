"""Each error names the operator, the argument, and the expected and the actual value."""

import re

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import E4M3
from tests.mxfp8.reference import E8M0


def refused(message):
    return pytest.raises((RuntimeError, torch.jit.Error), match=re.escape(message))


# The arguments before `dtype`.
QUANTIZERS = {
    f"mxfp8_quantize{ways}{form}": arguments
    for ways in ("", "_both")
    for form, arguments in {
        "": lambda x: [x],
        "_dbias": lambda x: [x],
        "_gated": lambda x: [x, "silu"],
        "_gated_backward": lambda x: [x[..., : x.shape[-1] // 2], x, "silu"],
    }.items()
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_options_of_every_quantizer(device, operator, name):
    function, arguments, x = operator(name), QUANTIZERS[name], torch.ones(4, 64, device=device)
    first = "grad" if "dbias" in name else "x"
    with refused(f"{name}: rounding must be ceil or floor, got 'even'"):
        function(*arguments(x), rounding="even")
    with refused(f"{name}: dtype must be float8_e4m3fn or float8_e5m2, got float8_e4m3fnuz"):
        function(*arguments(x), dtype=torch.float8_e4m3fnuz)
    with refused(f"{name}: {first} must be bfloat16, float16 or float32, got float64"):
        function(*arguments(x.double()))
    with refused(f"{name}: {first} must have two dimensions or more, got shape [64]"):
        function(*arguments(x[0]), swizzle="both" not in name)


@pytest.mark.parametrize("dim", [0, 1, -3])
def test_dim(device, operator, dim):
    x = torch.ones(4, 4, 64, device=device)
    with refused(f"mxfp8_quantize: dim must be -1 or -2, got {dim}"):
        operator("mxfp8_quantize")(x, dim=dim)
    with refused(f"mxfp8_dequantize: dim must be -1 or -2, got {dim}"):
        operator("mxfp8_dequantize")(*tw.mxfp8_quantize(x), dim=dim)


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_ranks_and_dim_also_while_tracing(place):
    x = torch.ones(64, device=place)
    with refused("mxfp8_quantize: x must have two dimensions or more, got shape [64]"):
        tw.mxfp8_quantize(x, dim=-2)
    with refused("mxfp8_quantize: x must have one dimension or more, got shape []"):
        tw.mxfp8_quantize(x[0])
    with refused("mxfp8_quantize: dim must be -1 or -2, got 0"):
        tw.mxfp8_quantize(x, dim=0)
    with refused("x must have two dimensions or more, got shape [64]"):
        tw.mxfp8_quantize_both(x)


def test_scales_that_do_not_fit(device, operator):
    dequantize = operator("mxfp8_dequantize")
    data, scales = tw.mxfp8_quantize(torch.ones(130, 96, device=device))
    with refused("scales must have shape [130, 3] for data of shape [130, 96], dim=-1 and swizzle=False, got [130, 2]"):
        dequantize(data, scales[:, :2])
    with refused("scales must have shape [5, 96] for data of shape [130, 96], dim=-2 and swizzle=False, got [130, 3]"):
        dequantize(data, scales, dim=-2)
    with refused("scales must have shape [1024] for data of shape [130, 96], dim=-1 and swizzle=True, got [130, 3]"):
        dequantize(data, scales, swizzle=True)
    with refused("scales must be float8_e8m0fnu, got uint8"):
        dequantize(data, scales.view(torch.uint8))
    with refused("data must be float8_e4m3fn or float8_e5m2, got float32"):
        dequantize(data.float(), scales)
    with refused("dtype must be bfloat16, float16 or float32, got float64"):
        dequantize(data, scales, torch.float64)


@pytest.mark.parametrize("ways", ["", "_both"])
def test_gated_arguments(device, operator, ways):
    forward, backward = operator(f"mxfp8_quantize{ways}_gated"), operator(f"mxfp8_quantize{ways}_gated_backward")
    x = torch.ones(4, 64, device=device)
    with refused("activation must be silu, gelu or gelu_tanh, got 'relu'"):
        forward(x, "relu")
    with refused("x must have shape [..., 2 * H], got [4, 63]"):
        forward(x[:, 1:], "silu")
    with refused("grad must have shape [..., H] = [4, 32], got [4, 64]"):
        backward(x, x, "silu")
    with refused("grad must have the dtype of x, float32, got float16"):
        backward(x[:, :32].half(), x, "silu")


def test_sparse_tensors():
    x = torch.ones(4, 64)
    with refused("mxfp8_quantize: x must be dense"):
        tw.mxfp8_quantize(x.to_sparse())
    with refused("grad must be dense"):
        tw.mxfp8_quantize_gated_backward(x[:, :32].to_sparse(), x, "silu")


def test_tensors_on_different_devices(gpu):
    x = torch.ones(4, 64, device=gpu)
    with refused(f"scales must be on the device of data, {gpu}, got cpu"):
        tw.mxfp8_dequantize(x.to(E4M3), torch.ones(4, 2).to(E8M0))
    with refused(f"grad must be on the device of x, {gpu}, got cpu"):
        tw.mxfp8_quantize_gated_backward(torch.ones(4, 32), x, "silu")
