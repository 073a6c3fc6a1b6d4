"""The shared checks must be able to fail."""

import itertools

import pytest
import torch

from tests.helpers.accuracy import assert_error_rule, cut_to_tf32
from tests.helpers.promises import assert_reproducible, assert_same_bits, layouts, poisoned_allocations


def judge(actual, a, b):
    assert_error_rule(actual, a.double() @ b.double(), a @ b, a.double().abs() @ b.double().abs())


def operands(dtype):
    return torch.randn(32, 4096).to(dtype), torch.randn(4096, 32).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_error_rule_accepts_another_order_and_rejects_a_dropped_term(dtype):
    a, b = operands(dtype)
    judge(a.flip(1) @ b.flip(0), a, b)
    with pytest.raises(AssertionError, match="over the bound"):
        judge(a[:, 1:] @ b[1:], a, b)


def test_error_rule_rejects_a_bf16_accumulator():
    a, b = operands(torch.bfloat16)
    total = sum(a[:, k : k + 16] @ b[k : k + 16] for k in range(0, 4096, 16))
    with pytest.raises(AssertionError, match="over the bound"):
        judge(total, a, b)


def test_error_rule_rejects_tf32_as_fp32():
    a, b = operands(torch.float32)
    with pytest.raises(AssertionError, match="over the bound"):
        judge(cut_to_tf32(a) @ cut_to_tf32(b), a, b)


def test_error_rule_rejects_nan():
    a, b = operands(torch.float32)
    actual = a @ b
    actual[3, 4] = torch.nan
    with pytest.raises(AssertionError, match="over the bound"):
        judge(actual, a, b)


def test_same_bits_tells_zeros_apart():
    with pytest.raises(AssertionError):
        assert_same_bits([torch.tensor([0.0])], [torch.tensor([-0.0])])


def test_reproducible_rejects_a_changing_result(device):
    counter = itertools.count()
    with pytest.raises(AssertionError):
        assert_reproducible(lambda: [torch.tensor([next(counter)], device=device)], device)


def test_poison_reaches_the_allocator_that_the_operators_use(device):
    with poisoned_allocations():
        assert torch.empty_strided((4, 4), (4, 1), device=device).isnan().all()


def test_layouts_keep_the_values():
    tensor = torch.randn(3, 4, 5)
    for view in layouts(tensor).values():
        assert torch.equal(view, tensor)
        assert view.stride() != tensor.stride() or view.storage_offset() > 0
