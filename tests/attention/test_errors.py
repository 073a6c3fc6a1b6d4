"""Bad arguments."""

import re
from functools import partial

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_refuses_capture, poisoned_allocations

from .reference import Problem, int32


def refuses(message):
    return pytest.raises(RuntimeError, match=re.escape(message))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def all_three(tensor):
    return dict.fromkeys("qkv", tensor)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(5, 4, 16)}, "q must be 4-D [B, S, H, D], got shape [5, 4, 16]"),
        ({"q": zeros(2, 5, 3, 16)}, "q's heads must be a positive multiple of k's, 2, got 3"),
        ({"q": zeros(2, 5, 0, 16)}, "q's heads must be a positive multiple of k's, 2, got 0"),
        ({"k": zeros(2, 7, 0, 16), "v": zeros(2, 7, 0, 16)}, "multiple of k's, 0, got 4"),
        ({"k": zeros(1, 7, 2, 16)}, "k must have shape [B, S, H, D] = [2, 7, 2, 16], got [1, 7, 2, 16]"),
        ({"v": zeros(2, 6, 2, 8)}, "v must have shape [B, S, H, D] = [2, 7, 2, 8], got [2, 6, 2, 8]"),
        ({"v": zeros(2, 7, 2, 12)}, "v's head dimension must be a multiple of 8 from 8 to 256, got 12"),
        ({"dropout_p": 1.5}, "dropout_p must be within 0..1, got 1.5"),
        ({"dropout_p": float("nan")}, "dropout_p must be within 0..1, got nan"),
        ({"key_end": int32([[7] * 7] * 2, "cpu")}, "key_end must have shape [B, Sq] = [2, 5], got [2, 7]"),
        (
            {"key_start": int32([[0] * 5] * 2, "cpu"), "key_end": int32([7, 7], "cpu")},
            "key_end must have shape [B, Sq] = [2, 5], got [2]",
        ),
        ({"v": zeros(2, 7, 2, 16).half()}, "v must have the dtype of q, bfloat16, got float16"),
        (all_three(zeros(2, 5, 2, 16).int()), "q must be bfloat16, float16, float32 or float64, got int32"),
        (all_three(zeros(2, 5, 2, 20)), "q's head dimension must be a multiple of 8 from 8 to 256, got 20"),
        (all_three(zeros(2, 5, 2, 264)), "from 8 to 256, got 264"),
        (all_three(zeros(2, 5, 2, 0)), "from 8 to 256, got 0"),
        ({"softmax_scale": float("inf")}, "softmax_scale must be finite, got inf"),
        ({"softcap": -1.0}, "softcap must be finite and not negative, got -1"),
        ({"softcap": float("nan")}, "softcap must be finite and not negative, got nan"),
        ({"key_start": torch.tensor([0, 0])}, "key_start must be int32, got int64"),
        ({"key_end": int32([7], "cpu")}, "key_end must have shape [B] = [2], got [1]"),
    ],
)
def test_arguments(device, operator, changes, message):
    arguments = {"q": zeros(2, 5, 4, 16), "k": zeros(2, 7, 2, 16), "v": zeros(2, 7, 2, 16)} | changes
    with refuses(message):
        operator("attention")(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()})


def test_a_window_has_two_sides():
    with refuses("window_size must be (left, right), got [3]"):
        tw.attention(**all_three(zeros(1, 1, 1, 8)), window_size=(3,))


def test_the_operator_itself_needs_a_seed_for_dropout():
    with refuses("dropout_seed must be a random int64 tensor of shape [1] for a dropout_p of 0.1, got None"):
        torch.ops.tilewright.attention(**all_three(zeros(1, 1, 1, 8)), dropout_p=0.1)


def test_sizes_have_a_limit():
    with refuses("q must have no size above 2^29, got shape [1, 536870913, 1, 8]"):
        tw.attention(**all_three(zeros(8).expand(1, 2**29 + 1, 1, 8)))


@pytest.mark.parametrize(
    ("cu_seqlens", "message"),
    [
        ((torch.tensor([0, 9]), int32([0, 9], "cpu"), 9, 9), "cu_seqlens_q must be int32, got int64"),
        ((int32([[0, 9]], "cpu"), int32([0, 9], "cpu"), 9, 9), "cu_seqlens_q must be 1-D [B + 1], got shape [1, 2]"),
        ((int32([], "cpu"), int32([], "cpu"), 9, 9), "cu_seqlens_q must have from 1 to 2^29 entries, got 0"),
        ((int32([0, 9], "cpu"), int32([0, 4, 9], "cpu"), 9, 9), "cu_seqlens_k must have shape [B + 1] = [2], got [3]"),
        ((int32([0, 9], "cpu"), int32([0, 9], "cpu"), 9, -1), "max_seqlen_k must not be negative, got -1"),
    ],
)
def test_the_form_of_cu_seqlens(device, cu_seqlens, message):
    with refuses(f"attention_varlen: {message}"):
        tw.attention_varlen(*3 * [zeros(9, 2, 8).to(device)], *cu_seqlens)


GOOD = [0, 100, 200, 300]
BAD_BOUNDS = [
    (([0, 200, 100, 300], GOOD, 300, 300), "cu_seqlens_q[2] must be at least the entry before it, 200, got 100"),
    ((GOOD, [0, 100, 200, 301], 300, 300), "cu_seqlens_k[3] must be within 0..300, got 301"),
    (([-(2**31), 2**31 - 1, 200, 300], GOOD, 300, 300), "cu_seqlens_q[0] must be within 0..300, got -2147483648"),
    ((GOOD[1:], GOOD[1:], 300, 300), "cu_seqlens_q[0] must be 0, got 100"),
    ((GOOD, [1, 100, 200, 300], 300, 300), "cu_seqlens_k[0] must be 0, got 1"),
    (([300], [300], 300, 300), "cu_seqlens_q[0] must be 0, got 300"),
    ((GOOD, GOOD, 99, 100), "max_seqlen_q must be at least the length of sequence 0, 100, got 99"),
    ((GOOD, [0, 10, 20, 300], 100, 0), "max_seqlen_k must be at least the length of sequence 0, 10, got 0"),
    ({"key_start": [0, -1]}, "key_start[1] must be within 0..300, got -1"),
    ({"key_end": [301, 5]}, "key_end[0] must be within 0..300, got 301"),
    ({"key_start": [0, 9], "key_end": [5, 8]}, "key_end[1] must be at least key_start's, 9, got 8"),
    ({"key_start": [[0] * 200, [5] * 199 + [4]]}, "key_start[1, 199] must be at least the entry before it, 5, got 4"),
    ({"key_end": [[300] + [299] * 199, [5] * 200]}, "key_end[0, 1] must be at least the entry before it, 300, got 299"),
    ({"key_start": [[-(2**31)] * 200, [0] * 200]}, "key_start[0, 0] must be within 0..300, got -2147483648"),
    ({"key_end": [[9] * 200, [9] * 199 + [301]]}, "key_end[1, 199] must be within 0..300, got 301"),
    (
        {"key_start": [[0] + [9] * 199] * 2, "key_end": [[8] * 2 + [300] * 198] * 2},
        "key_end[0, 1] must be at least key_start's, 9, got 8",
    ),
]


def with_bounds(device, bounds):
    if isinstance(bounds, dict):
        return Problem.padded(device, 2, 200, 300, **bounds)
    problem = Problem.packed(device, GOOD)
    problem.cu_seqlens = (int32(bounds[0], device), int32(bounds[1], device), *bounds[2:])
    return problem


@pytest.mark.parametrize(("bounds", "message"), BAD_BOUNDS, ids=[message for _, message in BAD_BOUNDS])
def test_bad_bounds_raise_where_they_are_read(device, monkeypatch, bounds, message):
    if device.type == "cuda":
        monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with refuses(message):
        with_bounds(device, bounds).run()


@pytest.mark.parametrize("bounds", [bounds for bounds, _ in BAD_BOUNDS], ids=[message for _, message in BAD_BOUNDS])
def test_bad_bounds_on_a_gpu_give_nan(gpu, bounds):
    problem = with_bounds(gpu, bounds)
    spare = [torch.zeros_like(problem.k) for _ in range(8)]
    del spare  # leaves zeros for the results, so that their NaN is the kernels'
    assert all(result.isnan().all() for result in problem.run())
    with poisoned_allocations():
        assert all(result.isnan().all() for result in problem.run())


@pytest.mark.parametrize("name", ["key_start", "key_end", "cu_seqlens_q"])
def test_bounds_on_the_cpu_cannot_be_captured(gpu, name):
    q, bounds = zeros(1, 5, 2, 8).to(gpu), int32([0, 5], "cpu")
    if name == "cu_seqlens_q":
        run = partial(tw.attention_varlen, q[0], q[0], q[0], bounds, bounds.to(gpu), 5, 5)
    else:
        run = partial(tw.attention, q, q, q, **{name: bounds[1:]})
    assert_refuses_capture(run, name)


@pytest.mark.parametrize("name", ["attention", "attention_with_lse", "attention_varlen", "attention_varlen_with_lse"])
def test_dropout_p_in_the_place_of_softmax_scale(name):
    q, bounds = torch.randn(1, 5, 2, 8), int32([0, 5], "cpu")
    first = (q[0], q[0], q[0], bounds, bounds, 5, 5) if "varlen" in name else (q, q, q)
    run = partial(getattr(tw, name), *first)
    for args, keywords in [
        ((0.0,), {"causal": True}),
        ((0,), {}),
        ((0.1,), {"causal": True}),
        ((0.0, None, True), {}),
        ((0.2, 0.125), {}),
        ((0.2,), {"softmax_scale": 0.125}),
    ]:
        with pytest.raises(ValueError, match=f"{name}: argument {len(first) + 1} is softmax_scale, .*dropout_p"):
            run(*args, **keywords)
    torch.testing.assert_close(run(0.125, causal=True), run(softmax_scale=0.125, causal=True))
    torch.testing.assert_close(run(0.1, True), run(softmax_scale=0.1, causal=True))
    assert run(softmax_scale=0.0)[0].isfinite().all()


def test_float32_on_a_gpu(gpu):
    with refuses("q must be bfloat16 or float16 on a GPU, got float32"):
        Problem.padded(gpu, 1, 5, 5, dtype=torch.float32).run()


def test_float32_in_a_plan():
    problem = Problem.padded("meta", 1, 5, 5, dtype=torch.float32)
    with refuses("q must be bfloat16 or float16 on a GPU, got float32"):
        tw.explain(tw.attention, problem.q, problem.k, problem.v, gpu=tw.H100)


def test_tensors_on_two_devices(gpu):
    q = zeros(1, 5, 2, 8)
    with refuses("k must be on the device of q, cuda:0, got cpu"):
        tw.attention(q.to(gpu), q, q)
    with refuses("key_end must be on the device of q, cpu, got cuda:0"):
        tw.attention(q, q, q, key_end=int32([5], gpu))


def test_a_second_derivative_is_refused():
    q = torch.randn(1, 5, 2, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(tw.attention(q, q, q).sum(), q, create_graph=True)
    with refuses("attention has no second derivative"):
        (grad.square().sum() + q.sum()).backward()
