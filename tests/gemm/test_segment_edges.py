"""Inputs that broke other libraries, and special values."""

import pytest
import torch

from tests.gemm.cases import Segments, every_precision, segment_formula
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tilewright import segment_matmul

# Odd, narrow and wide: one for each kernel.
every_width = pytest.mark.parametrize(("k", "n"), [(3, 5), (101, 47), (32, 64), (128, 128), (520, 264)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_fp32_weights(device, dtype):
    case = Segments.random(device, "fp32", [5, 9], 16, 8)
    inputs, other = case.inputs.bfloat16().requires_grad_(), case.other.requires_grad_()
    with torch.autocast(device.type, dtype):
        out = segment_matmul(inputs, case.ptr, other, case.bias)
        assert segment_matmul(inputs.double(), case.ptr, other.double()).dtype == torch.float64
    out.sum().backward()
    assert (out.dtype, inputs.grad.dtype, other.grad.dtype) == (dtype, torch.bfloat16, torch.float32)
    assert torch.equal(out, segment_matmul(inputs.to(dtype), case.ptr, other.to(dtype), case.bias.to(dtype)))


@every_precision
@every_width
def test_an_empty_group_gets_zero_gradients(device, precision, k, n):
    with poisoned_allocations():
        *_, grad_other, grad_bias = Segments.random(device, precision, [3, 0, 2], k, n).run()
    assert not grad_other[1].any() and not grad_bias[1].any()


@pytest.mark.parametrize("width", [64, 101, 520])
def test_operands_at_the_edge_of_mapped_memory(gpu, width):
    """An empty group's loads lie wholly outside the operand, and must not touch the memory before it."""
    for rows in (20_000, 50_000, 170_000):
        torch.cuda.empty_cache()
        Segments.random(gpu, "bf16", [0, rows, 0], width, width).check()


@every_precision
@every_width
def test_no_rows(device, precision, k, n):
    with poisoned_allocations():
        out, grad_inputs, grad_other, grad_bias = Segments.random(device, precision, [0, 0], k, n).run()
    assert (out.shape, grad_inputs.shape) == ((0, n), (0, k))
    assert not grad_other.any() and not grad_bias.any()


@every_precision
@every_width
@pytest.mark.parametrize("before", [0, 2])
def test_nan_outside_the_groups_reaches_nothing(device, precision, k, n, before):
    case = Segments.random(device, precision, [2, 3], k, n, before=before, after=3)
    clean = case.run()
    outside = [*range(before), *range(before + 5, before + 8)]
    case.inputs[outside] = case.grad[outside] = torch.nan
    with poisoned_allocations():
        results = case.run()
    assert_same_bits(results, clean)
    assert not results[0][outside].any() and not results[1][outside].any()


@every_precision
@every_width
def test_nan_stays_in_its_group(device, precision, k, n):
    case = Segments.random(device, precision, [70, 5, 70], k, n)
    case.inputs[70:75] = case.grad[70:75] = case.other[1] = torch.nan
    out, grad_inputs, grad_other, grad_bias = case.run()
    for tensor, middle in (
        (out, slice(70, 75)),
        (grad_inputs, slice(70, 75)),
        (grad_other, 1),
        (grad_bias, 1),
    ):
        expected = torch.zeros_like(tensor, dtype=torch.bool)
        expected[middle] = True
        assert torch.equal(tensor.isnan(), expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("k", "n"), [(33, 23), (48, 16), (168, 144), (797, 65)])
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_special_value_stays_in_its_row(device, precision, k, n, special):
    """With AMX, torch's own product spreads it to the row before."""
    case = Segments.random(device, precision, [256, 32, 97], k, n)
    case.inputs[5::7, 0] = case.grad[5::7, 0] = special
    out, grad_inputs, *_ = case.run()
    finite = torch.arange(385, device=device) % 7 != 5
    for result in (out, grad_inputs):
        assert torch.equal(result.isfinite(), finite[:, None].expand_as(result))


@pytest.mark.parametrize("precision", ["bf16", "tf32", "fp32"])
@pytest.mark.parametrize(("k", "n"), [(64, 128), (520, 264)])
def test_transposed_weights_are_not_copied(gpu, precision, k, n):
    case = Segments.random(gpu, precision, [200] * 8, k, n, bias=False)
    (expected,) = case.operator(case.inputs, case.other)
    transposed = case.other.mT.contiguous().mT
    torch.cuda.reset_peak_memory_stats()
    (out,) = case.operator(case.inputs, transposed)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 512
    assert_same_bits([out], [expected])


def test_the_weight_gradient_has_the_parameters_layout(device):
    case = Segments.random(device, "bf16", [9, 4], 16, 24)
    case.other = case.other.mT.contiguous().mT
    assert case.run()[2].mT.is_contiguous()


@every_precision
@every_width
def test_the_gradient_of_a_sum(device, precision, k, n):
    case = Segments.random(device, precision, [40, 0, 150], k, n)
    case.grad = case.grad.new_ones(()).expand_as(case.grad)
    case.check()


@every_precision
@pytest.mark.parametrize("shape", [(1, 1), (1, 60), (20_000, 1)])
def test_a_broadcast_gradient_too_large_to_copy(gpu, precision, shape):
    case = Segments.random(gpu, precision, [15_000, 5000], 64, 60)
    case.grad = case.grad[: shape[0], : shape[1]].expand_as(case.grad)
    case.check()


@every_width
@pytest.mark.parametrize("name", ["inputs", "other", "grad"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, torch.finfo(torch.float32).max])
def test_fp32_keeps_special_values(device, k, n, name, value):
    case = Segments.random(device, "fp32", [40, 150], k, n, bias=False)
    for tensor in (case.inputs, case.other, case.grad):
        tensor.uniform_(0.25, 0.5)
        tensor.view(-1)[::3] = 0.5  # exact in TF32, so its low term is zero
    getattr(case, name).view(-1)[7] = value
    inputs, other = (tensor.double().requires_grad_() for tensor in case.operands)
    out = segment_formula(inputs, case.ptr, other)
    expected = [out, *torch.autograd.grad(out, [inputs, other], case.grad.double())]
    for actual, exact in zip(case.run(), expected, strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=1e-5, atol=0, equal_nan=True)


@every_precision
def test_1070_groups(device, precision):
    Segments.random(device, precision, [group % 7 for group in range(1070)], 32, 32).check()


@every_precision
@every_width
@pytest.mark.parametrize("ptr", [[0, 400, 200, 600], [-1, 2, 4, 600], [0, 2, 4, 601], [0, 2**40, 2**41, 2**42]])
def test_a_bad_ptr_on_the_gpu_gives_nan(gpu, precision, k, n, ptr, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    case = Segments.random(gpu, precision, [200, 200, 200], k, n)
    case.ptr = torch.tensor(ptr, device=gpu)
    assert all(tensor.isnan().all() for tensor in case.run())


def test_the_output_may_be_changed_in_place(device):
    case = Segments.random(device, "fp64", [4, 3], 5, 6)
    inputs = case.inputs.requires_grad_()
    actual, expected = (
        torch.autograd.grad(op(inputs, case.ptr, case.other).relu_(), inputs, case.grad)
        for op in (segment_matmul, segment_formula)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_allow_tf32_follows_torch(gpu, setting, monkeypatch):
    case = Segments.random(gpu, "fp32", [100], 64, 64)
    args = (case.inputs, case.ptr, case.other, None)
    full, cut = segment_matmul(*args, False), segment_matmul(*args, True)
    assert not torch.equal(full, cut)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", setting)
    assert torch.equal(segment_matmul(*args), cut if setting == "tf32" else full)
    assert torch.equal(torch.jit.script(segment_matmul)(*args), full)
