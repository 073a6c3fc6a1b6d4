"""Who sees the switch, and what it refuses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.helpers.promises import assert_replays_in_graph, assert_same_bits
from tilewright import batch_invariant, is_batch_invariant

PREFIX = "cannot run under batch_invariant, since"


def kernels_see_it():
    try:
        tw.grouped_matmul([torch.ones(1, 1)], [torch.ones(1, 1)])
    except RuntimeError:
        return True
    return False


def decoding(device):
    """A call whose bits the switch changes, and those under it."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    q, k, v = torch.randn(3, 1, 1500, 4, 128, device=device, dtype=dtype)
    expected = tw.attention(q, k, v, causal=True)[:, -1:]
    with batch_invariant(False):
        assert not torch.equal(tw.attention(q[:, -1:], k, v), expected)
    return (q[:, -1:].clone(), k, v), expected


def test_it_nests_and_is_restored_after_an_exception():
    with pytest.raises(ZeroDivisionError), batch_invariant(False):
        assert not is_batch_invariant() and not kernels_see_it()
        with batch_invariant():
            assert kernels_see_it()
        assert not kernels_see_it()
        _ = 1 / 0
    assert is_batch_invariant() and kernels_see_it()


def test_a_bare_call_lasts():
    batch_invariant(False)
    assert not kernels_see_it()
    with pytest.raises(TypeError, match="enabled must be a bool, got 'no'"):
        batch_invariant("no")
    assert not kernels_see_it()


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_threads_backward_pass_recomputes_the_same_bits(device, reentrant):
    (q, k, v), expected = decoding(device)
    seen = []

    def layer(q):
        seen.append(tw.attention(q, k, v))
        return seen[-1].square()

    loss = checkpoint(layer, q.requires_grad_(), use_reentrant=reentrant).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert_same_bits(seen, [expected, expected])


@pytest.mark.parametrize("options", [{"backend": "aot_eager"}, {"mode": "reduce-overhead"}], ids=str)
def test_code_that_was_compiled_without_it_sees_it(device, options):
    torch.compiler.reset()
    arguments, expected = decoding(device)
    compiled = torch.compile(lambda q, k, v: tw.attention(q, k, v), fullgraph=True, **options)
    for enabled in (False, True, False):
        with batch_invariant(enabled):
            assert [torch.equal(compiled(*arguments), expected) for _ in range(3)] == [enabled] * 3
    with batch_invariant(False):
        assert not torch._inductor.config.emulate_precision_casts


def test_a_cuda_graph(gpu):
    (q, k, v), _ = decoding(gpu)
    end = torch.tensor([1500], dtype=torch.int32, device=gpu)
    assert_replays_in_graph(lambda: [tw.attention(q, k, v, key_end=end)], lambda: end.sub_(333))


def test_the_refusals_name_the_operator_and_the_reason(device):
    x = torch.ones(1, 2, 1, 16, device=device, dtype=torch.bfloat16)
    gates = torch.zeros(1, 2, 1, device=device)
    calls = {
        f"attention: {PREFIX} dropout's mask": lambda: tw.attention(x, x, x, dropout_p=0.5),
        f"grouped_matmul: {PREFIX} it splits sums": lambda: tw.grouped_matmul([x[0, 0]], [x[0, 0].T]),
        f"gated_delta_rule: {PREFIX} it takes a prompt in chunks": lambda: tw.gated_delta_rule(x, x, x, gates, gates),
        f"Float8Linear: {PREFIX} .* one scale for all tokens": lambda: tw.nn.Float8Linear(16, 16, device=device)(
            x.float()
        ),
    }
    for message, call in calls.items():
        with pytest.raises(RuntimeError, match=message):
            call()


def test_the_refusals_of_a_gpu(gpu):
    x, ptr = torch.ones(2, 8, device=gpu), torch.tensor([0, 2], device=gpu)
    with pytest.raises(RuntimeError, match=f"segment_matmul: {PREFIX} inputs must then be bfloat16 .* got float32"):
        tw.segment_matmul(x, ptr, x.new_ones(1, 8, 8))
    with pytest.raises(RuntimeError, match=f"moe_experts: {PREFIX} hidden must then be bfloat16"):
        tw.moe_experts(x, ptr[:, None] * 0, x[:, :1], x.new_ones(1, 16, 8), x.new_ones(1, 8, 8))
    with pytest.raises(RuntimeError, match=f"gather_sum: {PREFIX} a GPU cuts its sums"):
        tw.gather_sum(x, ptr * 0, ptr)


def test_amd_is_refused():
    q, amd = torch.empty(1, 9, 1, 64, dtype=torch.bfloat16, device="meta"), tw.Gpu(0, 304, 65536, amd=True)
    with pytest.raises(RuntimeError, match=f"attention: {PREFIX} only NVIDIA's"):
        tw.explain(tw.attention, q, q, q, gpu=amd)
