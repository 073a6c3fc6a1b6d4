"""Inputs that broke other libraries, and other corners."""

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_same_bits, layouts, poisoned_allocations

from .reference import Problem, assert_accurate, cumulative, int32

each_dim = pytest.mark.parametrize("dim", [64, 128, 192, 256])


def poisoned_run(problem):
    with poisoned_allocations():
        return problem.run()


@each_dim
def test_keys_that_no_query_sees(device, dim):
    problem = Problem.padded(device, 1, 256, 1024, dim=dim, window_size=(128, 0))
    *_, grad_k, grad_v = assert_accurate(problem, poisoned_run(problem))
    assert not grad_k[:, :640].any() and not grad_v[:, :640].any()
    assert grad_k[:, 640].any() and grad_v[:, 640].any()


@pytest.mark.parametrize("deterministic", [True, False])
def test_after_the_allocator_has_handed_out_ones(device, deterministic):
    problem = Problem.padded(device, 2, 512, 512, (8, 2), causal=True, deterministic=deterministic)
    expected = problem.run()
    for _ in range(3):
        blocks = [torch.full((2**size,), 0xFF, dtype=torch.uint8, device=device) for size in range(2, 25)]
        del blocks
        for results in (problem.run(), poisoned_run(problem)):
            if not deterministic:
                torch.testing.assert_close(results[2], expected[2])
                results[2] = expected[2]
            assert_same_bits(results, expected)


@pytest.mark.parametrize("causal", [False, True])
def test_padded_keys_do_not_score_zero(device, causal):
    problem = Problem.padded(device, 1, 704, 704, (2, 2), 64, causal=causal)
    problem.q.mul_(0.1)[..., 0] = 1
    problem.k.mul_(0.1)[..., 0] = -960
    assert all(result.isfinite().all() for result in assert_accurate(problem))


def test_sequences_without_queries(device):
    problem = Problem.packed(device, [0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192], heads=(2, 1), dim=16)
    results = poisoned_run(problem)
    for grad in results[3:]:
        assert not grad[:2538].any() and not grad[5120:].any()
    middle = Problem.packed(device, [0, 1208, 2048], [0, 1742, 2582], heads=(2, 1), dim=16)
    middle.q, middle.grad_out, middle.k, middle.v = (
        problem.q,
        problem.grad_out,
        problem.k[2538:5120],
        problem.v[2538:5120],
    )
    assert_same_bits([*results[:3], *(grad[2538:5120] for grad in results[3:])], middle.run())


@each_dim
def test_tokens_past_the_last_sequence(device, dim):
    problem = Problem.packed(device, [0, 144, 432, 944], spare=2, heads=(2, 1), dim=dim, causal=True)
    for tensor in (problem.q, problem.k, problem.v, problem.grad_out):
        tensor[944:] = torch.nan
    out, _, *grads = assert_accurate(problem, poisoned_run(problem))
    assert all(len(result) == 946 and not result[944:].any() for result in (out, *grads))


@each_dim
@pytest.mark.parametrize("spoilt", [0, 1])
@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_its_sequence(device, dim, causal, spoilt):
    problem = Problem.packed(device, [0, 100, 200], dim=dim, causal=causal).with_lse_gradient()

    def sequence(index):
        out, lse, *grads = problem.run()
        return [result.chunk(2)[index].contiguous() for result in (out, lse.T, *grads)]

    expected = sequence(1 - spoilt)
    for tensor in (problem.q, problem.k, problem.v, problem.grad_out, problem.grad_lse.T):
        tensor.chunk(2)[spoilt].fill_(torch.nan)
    assert_same_bits(sequence(1 - spoilt), expected)
    assert all(result.isnan().all() for result in sequence(spoilt))


@each_dim
def test_keys_outside_their_range_may_hold_nan(device, dim):
    starts, ends = [0, 130, 7, 300], [300, 201, 7, 300]
    problem = Problem.padded(device, 4, 90, 300, dim=dim, causal=True, key_start=starts, key_end=ends)
    outside = ~(
        (torch.arange(300) >= torch.tensor(starts)[:, None]) & (torch.arange(300) < torch.tensor(ends)[:, None])
    )
    problem.k[outside] = problem.v[outside] = torch.nan
    *_, grad_k, grad_v = assert_accurate(problem, poisoned_run(problem))
    assert not grad_k[outside].any() and not grad_v[outside].any()


def test_rows_without_keys_have_no_gradient(device):
    problem = Problem.padded(device, 1, 400, 100, causal=True).with_lse_gradient()
    expected = assert_accurate(problem, poisoned_run(problem))
    assert not expected[0][:, :300].any() and not expected[2][:, :300].any()
    problem.grad_lse[..., :300] = torch.nan  # as logaddexp gives for two such rows
    assert_same_bits(problem.run(), expected)


def test_the_gradient_of_a_sum(device):
    problem = Problem.padded(device, 2, 150, 150, causal=True)
    problem.grad_out.fill_(1)
    leaves = [tensor.requires_grad_() for tensor in (problem.q, problem.k, problem.v)]
    problem.forward(*leaves)[0].sum().backward()
    assert_same_bits([leaf.grad for leaf in leaves], problem.run()[2:])


@pytest.mark.parametrize("name", ["q", "k", "v", "grad_out", "grad_lse"])
def test_any_layout(device, name):
    problem = Problem.padded(device, 2, 70, 150, causal=True).with_lse_gradient()
    expected, tensor = problem.run(), getattr(problem, name)
    swapped = [tensor.transpose(*dims).contiguous().transpose(*dims) for dims in ((1, 2), (0, 1))]
    for view in [*layouts(tensor).values(), *swapped]:
        setattr(problem, name, view)
        assert_same_bits(problem.run(), expected)
    for dim in range(3):
        setattr(problem, name, tensor.narrow(dim, 0, 1).expand_as(tensor))
        broadcast = problem.run()
        setattr(problem, name, getattr(problem, name).contiguous())
        assert_same_bits(broadcast, problem.run())


def test_bounds_may_be_strided_or_on_the_cpu(device):
    problem = Problem.packed(device, [0, 30, 100], [0, 60, 70])
    expected, (cu_q, cu_k, *longest) = problem.run(), problem.cu_seqlens
    problem.cu_seqlens = (cu_q.cpu(), torch.stack([cu_k, cu_q], 1)[:, 0], *(1000 * length for length in longest))
    assert_same_bits(problem.run(), expected)


def test_a_batch_of_single_tokens(device):
    problem = Problem.padded(device, 8300, 1, 1, (16, 16), 128)
    out, *_, grad_v = problem.run()
    assert torch.equal(out, problem.v)
    assert torch.equal(grad_v, problem.grad_out)


def test_many_short_sequences_beside_a_long_one(device):
    assert_accurate(Problem.packed(device, cumulative([*300 * [0, 1, 2], 600]), heads=(2, 1), dim=8, causal=True))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)]
)
def test_empty_tensors(device, batch, queries, keys, heads):
    problem = Problem.padded(device, batch, queries, keys, (heads, heads))
    out, lse, *grads = poisoned_run(problem)
    assert [result.shape for result in (out, *grads)] == [t.shape for t in (problem.q, problem.q, problem.k, problem.v)]
    assert lse.shape == (batch, heads, queries) and (lse == -torch.inf).all()
    assert not any(result.any() for result in (out, *grads))


@pytest.mark.parametrize("cu_seqlens", [[0], [0, 0, 0]])
def test_no_token_in_any_sequence(device, cu_seqlens):
    out, lse, *grads = poisoned_run(Problem.packed(device, cu_seqlens, spare=4))
    assert (lse == -torch.inf).all() and not any(result.any() for result in (out, *grads))


def test_a_window_wider_than_any_sequence(device):
    problem = Problem.padded(device, 1, 70, 200)
    expected = problem.run()
    problem.options["window_size"] = (2**62, 2**31)
    assert_same_bits(problem.run(), expected)


def test_offsets_past_32_bits(gpu):
    """Rows 2^26 bytes apart, and batch entries 2^34 and more."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB")
    problem = Problem.padded(gpu, 2, 40, 40, (1, 1), causal=True)
    expected, memory = problem.run(), problem.q.new_empty(2**33 + 40 * 2**25)
    for index, name in enumerate(["q", "k", "v", "grad_out"]):
        view = memory.as_strided(problem.q.shape, (2**33 + 256, 2**25, 64, 1), 64 * index)
        setattr(problem, name, view.copy_(getattr(problem, name)))
    assert_same_bits(problem.run(), expected)


def test_a_long_sequence_trains(gpu):
    length, tail = 131_072, 128
    problem = Problem.padded(gpu, 1, length, length, (2, 1), 128, causal=True)
    problem.grad_out[:, :-tail] = 0  # so that the last rows alone give every gradient
    out, lse, grad_q, grad_k, grad_v = problem.run()
    assert not grad_q[:, :-tail].any()
    last = Problem(problem.q[:, -tail:], problem.k, problem.v, problem.grad_out[:, -tail:], options=problem.options)
    assert_accurate(last, [out[:, -tail:], lse[..., -tail:], grad_q[:, -tail:], grad_k, grad_v])


def test_a_long_window_on_the_cpu_needs_no_square():
    q = torch.zeros(1, 131_072, 1, 8, requires_grad=True)
    v = torch.ones_like(q, requires_grad=True)
    tw.attention(q, q, v, window_size=(3, 0)).sum().backward()
    torch.testing.assert_close(v.grad[:, 3:-3], torch.ones_like(q)[:, 3:-3])


def test_key_end_moves_the_diagonal(device):
    problem = Problem.padded(device, 1, 50, 300, causal=True)
    cached = tw.attention(problem.q, problem.k, problem.v, causal=True, key_end=int32([170], device))
    assert_same_bits([cached], [tw.attention(problem.q, problem.k[:, :170], problem.v[:, :170], causal=True)])
