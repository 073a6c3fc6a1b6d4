"""FlopCounterMode, against what it counts for the same work in plain PyTorch."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import tilewright as tw
from tests.helpers.promises import run_python
from tests.moe.reference import experts_formula

from .cases import EXPERTS, WITH_TANGENTS, exact


def count(function, args=(), wanted=()):
    """In the forward pass, and in the backward one to the arguments at `wanted`."""
    args = [arg.detach().requires_grad_(place in wanted) for place, arg in enumerate(args)]
    with FlopCounterMode(display=False) as counter:
        results = function(*args)
        forward = counter.get_total_flops()
        if wanted:
            sum(result.sum() for result in results).backward()
    return forward, counter.get_total_flops() - forward


def each_and_all(args):
    places = [place for place, arg in enumerate(args) if arg.is_floating_point()]
    return [[], *([place] for place in places), places]


@pytest.mark.parametrize("name", ["segment_matmul", "grouped_matmul", "linear", "pq2_linear"])
def test_gemms(device, name):
    case = WITH_TANGENTS[name]
    args = case.arguments(device, torch.bfloat16)
    if name == "segment_matmul":
        args[1][0], args[1][-1] = 0, len(args[0])
    for wanted in each_and_all(args):
        expected = count(case.formula, exact(args), wanted)
        if name == "grouped_matmul" and wanted and wanted[-1] > 3 and device.type == "cuda":
            continue  # there the bias gradients are GEMMs too
        assert count(case.function, args, wanted) == expected != (0, 0), wanted


@pytest.mark.parametrize("recipe", [None, "blockwise"])
def test_experts(device, recipe):
    args = EXPERTS.arguments(device, torch.bfloat16)
    args[1].clamp_(0, 2)
    for wanted in [[], [0], [3], [0, 2, 3, 4, 5, 6]]:
        expected = count(lambda hidden, index, *rest: experts_formula(index, hidden, *rest), exact(args), wanted)
        assert count(lambda *given: [tw.moe_experts(*given, recipe=recipe)], args, wanted) == expected, wanted
    with FlopCounterMode(display=False) as counter:
        torch.func.grad(lambda *given: tw.moe_experts(*given, recipe=recipe).sum(), tuple(wanted))(*args)
    assert counter.get_total_flops() == sum(expected)


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise", "mxfp8"])
def test_float8_linear(device, recipe):
    layer, x = tw.nn.Float8Linear(64, 32, recipe=recipe, device=device), torch.randn(3, 5, 64, device=device)
    for wanted in ([], [0]):
        assert count(lambda x: [layer(x)], [x], wanted) == count(lambda x: [linear(x, layer.weight)], [x], wanted)


def test_the_grouped_gemm_in_fp8():
    rows, (data, scale) = (
        tw.fp8_quantize_blockwise(x, block=(n, 128)) for x, n in [(torch.ones(5, 32), 1), (torch.ones(2, 16, 32), 128)]
    )
    assert count(lambda: tw.segment_matmul_fp8(*rows, torch.tensor([0, 2, 5]), data.mT, scale.mT)) == (
        2 * 5 * 32 * 16,
        0,
    )


def as_torch_counts(batch, queries, keys):
    """For 4 heads of 16 features, and values of 8."""
    q, k, v, out = ((batch, 4, rows, dim) for rows, dim in [(queries, 16), (keys, 16), (keys, 8), (queries, 8)])
    return sdpa_flop_count(q, k, v), sdpa_backward_flop_count(out, q, k, v)


def test_attention(device, operator):
    q, k, v = (torch.randn(2, *shape, device=device).bfloat16() for shape in [(9, 4, 16), (12, 2, 16), (12, 2, 8)])
    assert count(lambda *args: [operator("attention")(*args)], [q, k, v], [0]) == as_torch_counts(2, 9, 12)
    with sdpa_kernel(SDPBackend.MATH):
        by_torch = count(
            lambda *args: scaled_dot_product_attention(*args, enable_gqa=True), [x.transpose(1, 2) for x in (q, k, v)]
        )
    assert count(lambda *args: operator("attention_with_lse")(*args, causal=True), [q, k, v]) == by_torch


def test_packed_and_paged_attention_count_each_sequence(device):
    q, k, v = (torch.randn(shape, device=device).bfloat16() for shape in [(9, 4, 16), (32, 2, 16), (32, 2, 8)])
    cu_q, cu_k, table = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 2, 8], [0, 5, 16], [[0], [1]]))
    expected = tuple(map(sum, zip(as_torch_counts(1, 2, 5), as_torch_counts(1, 6, 11), strict=True)))
    assert count(lambda *args: [tw.attention_varlen(*args, cu_q, cu_k, 9, 16)], [q, k, v], [0]) == expected
    pages = k.unflatten(0, (2, 16)), v.unflatten(0, (2, 16))
    assert count(lambda: tw.attention_paged(q, *pages, table, cu_q, cu_k.diff(), 9)) == (expected[0], 0)
    without_values = [each.to("meta") for each in (q, k, v, cu_q, cu_k)]
    assert count(lambda *args: [tw.attention_varlen(*args, 9, 16)], without_values, [0]) == as_torch_counts(2, 9, 16)


def test_the_delta_rule():
    q, v, gate = torch.ones(2, 5, 1, 16), torch.ones(2, 5, 3, 32), torch.zeros(2, 5, 3)
    assert count(lambda: tw.gated_delta_rule(q, q, v, gate, gate)) == (3 * 2 * (2 * 5 * 3) * 16 * 32, 0)


COUNT = """
x = torch.ones(4, 4)
with FlopCounterMode(display=False) as counter:
    tilewright.linear(x, x)
print(counter.get_total_flops())
"""


@pytest.mark.parametrize("step", [1, -1])
def test_either_order_of_imports(step):
    imports = ["import torch, tilewright", "from torch.utils.flop_counter import FlopCounterMode"][::step]
    assert run_python("-c", "\n".join([*imports, COUNT])).strip() == "128"
