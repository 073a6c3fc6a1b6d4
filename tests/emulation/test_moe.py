"""The mixture-of-experts kernels that every GPU has, on emulated AMD chips."""

import pytest
import torch

from tests.graph.test_gather_sum import random_call
from tests.helpers.promises import assert_same_bits
from tests.moe.fp8_reference import assert_matches_fp8_formula
from tests.moe.reference import Fp8Segments, Layer, gather_sum_formula

CPU = torch.ops.tilewright
ALL_GRADIENTS = 0b111111


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (300, 5), (1500, 700)])
def test_dispatch(emulated, tokens, experts):
    arguments = (torch.randn(tokens, 4), torch.randint(-1, experts, (tokens, 2)), experts)
    assert_same_bits(emulated.moe_dispatch(*arguments), CPU.moe_dispatch(*arguments))


def test_the_gradients_of_combine(emulated):
    grad, weights, rows = (torch.randn(shape, dtype=torch.float64) for shape in [(9, 70), (9, 3), (25, 70)])
    arguments = (grad, torch.randperm(27).view(9, 3) - 1, weights, rows, 25, True)
    torch.testing.assert_close(emulated._moe_combine_backward(*arguments), CPU._moe_combine_backward(*arguments))


@pytest.mark.parametrize(
    ("dtype", "width", "inner", "activation"),
    [
        (torch.bfloat16, 40, 72, "silu"),
        (torch.float16, 21, 19, "gelu"),
        (torch.float32, 16, 12, "gelu_tanh"),
        (torch.bfloat16, 24, 40, "gpt_oss"),
    ],
    ids=str,
)
def test_experts(emulated, dtype, width, inner, activation):
    gate = {"activation": activation, "interleaved": activation == "gpt_oss"}
    layer = Layer.random("cpu", dtype, 20, 2, 5, width, inner, bias=True, ids=(-1, 2), **gate)
    hidden, weights, gate_up, down, *biases = layer.operands
    out, first, _ = emulated._moe_experts_with_first(hidden, layer.index, weights, gate_up, down, *biases, **gate)
    saved = (
        layer.index,
        weights,
        gate_up,
        down,
        biases[1],
        activation,
        None,
        False,
        gate["interleaved"],
        ALL_GRADIENTS,
    )
    grad_first, *of_down = emulated._moe_down_backward(layer.grad, first, *saved)
    of_gate_up = emulated._moe_gate_up_backward(hidden, grad_first, *saved)
    layer.check([out, *(gradient for pair in zip(of_gate_up, of_down, strict=True) for gradient in pair)])


@pytest.mark.parametrize(
    ("k", "n", "dtype"), [(144, 144, torch.float8_e4m3fn), (70, 35, torch.float8_e4m3fnuz)], ids=str
)
@pytest.mark.parametrize("k_major", [True, False])
def test_fp8(emulated, k, n, dtype, k_major):
    case = Fp8Segments.random("cpu", [130, 0, 3], k, n, after=1, dtype=dtype)
    case.other = case.other if k_major else case.other.contiguous()
    case.check(result=emulated.segment_matmul_fp8(*vars(case).values()))


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 40), (torch.float32, 35)], ids=str)
def test_gather_sum(emulated, dtype, width):
    call = random_call("cpu", dtype, width=width, before=70, after=3)
    torch.testing.assert_close(
        emulated.gather_sum(*call), gather_sum_formula(*call), atol=1e-4, rtol=torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_experts_in_fp8(emulated, dtype):
    layer = Layer.random("cpu", dtype, 90, 3, 3, 272, 32, bias=True, ids=(-1, 2))
    layer.index[layer.index == 0] = 2
    layer.index[::2] = 2
    hidden, weights, gate_up, down, *biases = layer.operands
    operands = (hidden, layer.index, weights, gate_up, down)
    out, *first = emulated._moe_experts_with_first(*operands, *biases, recipe="blockwise")
    saved = (*operands[1:], biases[1], "silu", None, False, False, ALL_GRADIENTS)
    rows, positions, codes, scales, of_weights, *others = emulated._moe_fp8_backward(layer.grad, *first, *saved)
    of_gate_up = emulated._moe_fp8_gate_up_gradient(hidden, codes, scales, *saved)
    assert_matches_fp8_formula(layer, [out, emulated.moe_combine(rows, positions), of_weights, of_gate_up, *others])
