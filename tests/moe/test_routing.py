"""moe_dispatch and moe_combine."""

import pytest
import torch

from tests.helpers.accuracy import assert_matches_formula
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations
from tests.moe.reference import stable_sort
from tilewright import moe_combine, moe_dispatch, moe_experts
from tilewright.nn import Experts


@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [(0, 2, 3), (4, 0, 3), (5, 2, 0), (1, 1, 1), (257, 1, 2), (683, 3, 300), (9000, 7, 64), (40_000, 2, 8192)],
)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_dispatch_is_a_stable_sort(device, tokens, k, experts, index_dtype):
    hidden = torch.randn(tokens, 12, device=device)
    index = torch.randint(-1, experts + 1, (k, tokens), device=device, dtype=index_dtype).T
    with poisoned_allocations():
        results = moe_dispatch(hidden, index, experts)
    expected = stable_sort(hidden, index, experts)
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 7, 64, 1100, 2056])
def test_values_and_gradients(device, dtype, width):
    index = torch.randint(-1, 6, (37, 5), device=device)
    positions = stable_sort(index, index, 5)[2]
    hidden, rows, weights = (
        torch.randn(shape, device=device, dtype=dtype) for shape in [(37, width), (185, width), (37, 5)]
    )

    def operators(hidden, rows, weights):
        return [moe_dispatch(hidden, index, 5)[0], moe_combine(rows, positions, weights), moe_combine(rows, positions)]

    def formulas(hidden, rows, weights):
        slots = rows[positions] * (positions >= 0)[..., None]
        return [stable_sort(hidden, index, 5)[0], (slots * weights[..., None]).sum(1), slots.sum(1)]

    grads = [torch.randn_like(tensor) for tensor in (rows, hidden, hidden)]
    with poisoned_allocations():
        assert_matches_formula(operators, formulas, [hidden, rows, weights], grads)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True), (True,)])
def test_first_and_second_derivatives(device, wanted):
    index = torch.tensor([[1, 0], [2, 1], [1, 1]], device=device)
    operands = [torch.randn(3, 2, device=device, dtype=torch.float64, requires_grad=flag) for flag in wanted]

    def there_and_back(hidden, *weights):
        rows, _, positions = moe_dispatch(hidden, index, 2)
        return moe_combine(rows.sin(), positions, *weights)

    assert torch.autograd.gradcheck(there_and_back, operands)
    assert torch.autograd.gradgradcheck(there_and_back, operands)


def test_combine_adds_in_float32_in_slot_order(device):
    rows = torch.tensor([[2.0**24], [-(2.0**24)], [1.0], [256.0], [-256.0]], device=device, dtype=torch.bfloat16)
    positions = torch.tensor([[0, 1, 2], [0, 2, 1], [3, 2, 4]], device=device)
    assert moe_combine(rows, positions).flatten().tolist() == [1, 0, 1]


def test_the_positions_of_no_row_add_nothing(device):
    rows = torch.tensor([[3.0], [torch.nan]], device=device, requires_grad=True)
    weights = torch.tensor([[2, torch.nan, torch.inf, torch.nan]], device=device, requires_grad=True)
    out = moe_combine(rows, torch.tensor([[0, 2, -1, 2]], device=device), weights)
    out.backward()
    assert (out.item(), rows.grad.tolist(), weights.grad.tolist()) == (6, [[2], [0]], [[3, 0, 0, 0]])


@pytest.mark.parametrize("bad", [5, 7, -2, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("way", ["layer", "moe_experts", "moe_dispatch", "moe_combine"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_other_index_is_a_mistake(device, monkeypatch, way, bad, dtype):
    layer, hidden = Experts(4, 64, 64, device=device, dtype=dtype), torch.randn(4, 64, device=device, dtype=dtype)
    index, weights = torch.tensor([[0, -1], [1, 4], [2, bad], [3, 4]], device=device), torch.ones_like(hidden[:, :2])
    run = {
        "layer": lambda: layer(hidden, index, weights),
        "moe_experts": lambda: moe_experts(hidden, index, weights, layer.gate_up_proj, layer.down_proj),
        "moe_dispatch": lambda: moe_combine(*moe_dispatch(hidden, index, 4)[::2]),
        "moe_combine": lambda: moe_combine(hidden, index),
    }[way]
    if device.type == "cuda":
        monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
        assert run().isnan().sum(1).tolist() == [0, 0, 64, 0]
        monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with pytest.raises(RuntimeError, match=rf"\[2, 1\] must name one of the 4 \w+, or be -1 or 4 for none, got {bad}$"):
        run()


def test_a_row_named_twice_has_no_gradient(device, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CHECK", raising=False)
    rows = torch.ones(2, 1, device=device, requires_grad=True)
    out = moe_combine(rows, torch.tensor([[1, 1, 0]], device=device))
    assert out.item() == 3
    if device.type == "cuda":
        assert torch.autograd.grad(out, rows, retain_graph=True)[0].isnan().tolist() == [[False], [True]]
        monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with pytest.raises(RuntimeError, match="positions must name each row at most once, got 1 more than once"):
        out.backward()


def test_any_layout(device):
    hidden, weights = torch.randn(9, 16, device=device).bfloat16(), torch.randn(9, 2, device=device)
    index = torch.randint(3, (9, 2), device=device)
    rows, _, positions = expected = moe_dispatch(hidden, index, 3)
    for view in layouts(hidden).values():
        assert_same_bits(moe_dispatch(view, index, 3), expected)
    for views in zip(layouts(rows).values(), layouts(weights).values(), strict=True):
        assert_same_bits([moe_combine(views[0], positions, views[1])], [moe_combine(rows, positions, weights)])
