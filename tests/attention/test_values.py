"""Outputs and gradients against float64."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tilewright as tw
from tests.helpers.promises import assert_same_bits, poisoned_allocations
from tilewright._explain import overridden

from .reference import Formula, Problem, assert_accurate, cumulative, int32

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"causal": True, "window_size": (200, -1)},
    "two-sided": {"window_size": (70, 150)},
    "left": {"window_size": (100, -1)},
}
each_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
HALVES = [torch.bfloat16, torch.float16]


@each_mask
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_kernel_under_each_mask(device, dtype, dim, mask):
    length = 700 if device.type == "cuda" else 300
    assert_accurate(Problem.padded(device, 1, length, length, (2, 1), dim, dtype, **mask))


@pytest.mark.parametrize("dim", [64, 80, 128, 192, 256])
@pytest.mark.parametrize(("softcap", "scale"), [(50.0, 0.5), (30.0, 0.01), (0.5, -0.2)])
def test_softcap(device, dim, softcap, scale):
    """With scores on the cap's bend, far below it, and far above."""
    problem = Problem.padded(device, 1, 200, 330, (2, 1), dim, causal=True, softcap=softcap, softmax_scale=scale)
    assert_accurate(problem.with_lse_gradient())


@pytest.mark.parametrize(("softcap", "like"), [(1e300, {}), (1e-300, {"softmax_scale": 0.0})])
def test_a_softcap_beyond_float32(device, softcap, like):
    problem = Problem.padded(device, 1, 70, 150, softcap=softcap)
    results = problem.run()
    problem.options = like
    assert_accurate(problem, results)


def random_problem(rng, device):
    on_gpu = device.type == "cuda"
    longest = 900 if on_gpu else 300

    def length():
        return rng.choice([rng.randint(1, 20), 64 * rng.randint(1, 4) + rng.randint(-1, 1), rng.randint(1, longest)])

    def side():
        return rng.choice(
            [-1, -1, 0, rng.randint(1, 20), 64 * rng.randint(1, 3) - rng.randint(0, 1), rng.randint(1, longest)]
        )

    key_heads = rng.randint(1, 3 if on_gpu else 2)
    options = {
        "heads": (key_heads * rng.choice([1, 1, 2, 3, 8] if on_gpu else [1, 2, 3]), key_heads),
        "dim": rng.choice(
            [64, 128, 8 * rng.randint(1, 16), 8 * rng.randint(17, 32)] if on_gpu else [8, 24, 8 * rng.randint(1, 32)]
        ),
        "dtype": rng.choice(HALVES if on_gpu else [torch.bfloat16, torch.float32, torch.float64]),
        "causal": rng.random() < 0.4,
        "window_size": (side(), side()),
        "deterministic": rng.random() < 0.8,
    }
    if rng.random() < 0.2:
        options["softmax_scale"] = rng.choice([0.0, -0.1, 0.02, 0.3])
    if rng.random() < 0.3:
        options["softcap"] = rng.choice([1.0, 30.0])

    count, kind = rng.randint(1, 3), rng.choice(["plain", "ranges", "packed"])
    if kind == "packed":
        cu_q, cu_k = (cumulative([length() * (rng.random() < 0.85) for _ in range(count)]) for _ in "qk")
        problem = Problem.packed(device, cu_q, rng.choice([cu_q, cu_k]), spare=rng.choice([1, 1, 70]), **options)
    else:
        queries = length()
        keys = rng.choice([queries, length()])
        if kind == "ranges":
            starts, ends = zip(*(sorted(rng.randint(0, keys) for _ in range(2)) for _ in range(count)), strict=True)
            options |= dict(rng.sample([("key_start", starts), ("key_end", ends)], rng.randint(1, 2)))
        problem = Problem.padded(device, count, queries, keys, **options)
    return problem.with_lse_gradient() if rng.random() < 0.4 else problem


@pytest.mark.parametrize("seed", range(10))
def test_seeded_sweep(device, seed):
    rng = random.Random(seed)
    for _ in range(30 if device.type == "cuda" else 8):
        problem = random_problem(rng, device)
        with poisoned_allocations():
            results = problem.run()
        assert_accurate(problem, results)


@each_mask
def test_several_cpu_tiles_each_way(mask):
    assert_accurate(Problem.padded("cpu", 1, 600, 1100, (2, 1), 16, torch.float32, **mask).with_lse_gradient())


@each_mask
@pytest.mark.parametrize("dim", [64, 72, 128, (192, 128), 160, 256], ids=str)
@pytest.mark.parametrize("heads", [(12, 12), (48, 12), (24, 6), (12, 1)], ids=str)
def test_many_items_for_each_block(gpu, heads, dim, mask):
    """With items that take a whole group, a part of it or one head."""
    assert_accurate(Problem.padded(gpu, 8, 200, 1100, heads, dim, **mask))


@pytest.mark.parametrize("dim", [64, 96, 128, (192, 128), 256], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_chains_of_items_that_share_heads(gpu, packed, dim):
    options = {"heads": (48, 24), "dim": dim, "causal": True}
    bounds = [0, 700, 710, 1500, 2300]
    problem = Problem.packed(gpu, bounds, bounds, **options) if packed else Problem.padded(gpu, 4, 600, 650, **options)
    results = problem.run()
    assert_accurate(problem, results)
    assert_same_bits(results, problem.run())


@each_mask
@pytest.mark.parametrize(("descending", "swizzle_heads"), [(False, 1), (True, 1), (False, 5), (True, 1000)])
def test_overriding_the_scheduler(gpu, descending, swizzle_heads, mask):
    problem = Problem.padded(gpu, 3, 1000, 1000, (8, 8), 128, **mask)
    out, lse = problem.forward(problem.q, problem.k, problem.v)
    tensors = (problem.grad_out, None, problem.q, problem.k, problem.v, out, lse, None, None)
    with overridden(descending=descending, swizzle_heads=swizzle_heads):
        grads = torch.ops.tilewright._attention_backward(*tensors, 0, 0, **mask)
    assert_accurate(problem, [out, lse, *grads])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("slope", [-0.3, 0.004, 0.03, 0.3])
def test_scores_that_drift_along_the_keys(device, dtype, slope):
    """The running maximum then stands still, creeps or leaps from tile to tile."""
    problem = Problem.padded(device, 1, 150, 1100, (1, 1), 64, dtype)
    problem.q[..., 0] = 8
    problem.k[..., 0] = slope * torch.arange(1100, device=device)[:, None]
    assert_accurate(problem)


def with_leaps(problem, leap, queries):
    """Raises these queries' scores by `leap` from one key on, and again from another."""
    problem.q[..., 0] = problem.k[..., 0] = 0
    problem.q[:, queries, :, 0] = 8
    for key in (300, 700):
        problem.k[:, key:, :, 0] += leap * problem.q.shape[-1] ** 0.5 / 8
    return problem


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("leap", [7, 11, 17, 100])
@pytest.mark.parametrize(("dim", "queries"), [(64, 128), (64, 192), (96, 128), (128, 128), (192, 128), (256, 128)])
def test_scores_that_leap_in_a_later_tile(gpu, dim, queries, leap, dtype):
    """Short of the running softmax's headroom, past it, and past float32. Other queries keep their bits."""
    problem = Problem.padded(gpu, 1, queries, 1100, (1, 1), dim, dtype)
    out, lse = with_leaps(problem, leap, []).forward(problem.q, problem.k, problem.v)
    results = with_leaps(problem, leap, slice(None, None, 40)).run()
    assert_accurate(problem, results)
    others = torch.arange(queries) % 40 > 0
    assert_same_bits([results[0][:, others], results[1][..., others]], [out[:, others], lse[..., others]])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (1200, 200)}, {"softcap": 20.0}], ids=str)
def test_the_taller_tile_of_short_heads(gpu, dtype, mask):
    problem = Problem.padded(gpu, 8, 380, 1500, (24, 8), 56, dtype, **mask)
    choice = tw.explain(tw.attention, problem.q, problem.k, problem.v, gpu=tw.H100, **mask)["forward"]
    assert choice.tile == (192, 128)
    assert_accurate(problem)


@pytest.mark.parametrize(("queries", "keys"), [(128, 70), (190, 70), (250, 250)])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_items_so_short_that_blocks_claim_ahead(gpu, dim, queries, keys):
    assert_accurate(Problem.padded(gpu, 50, queries, keys, (24, 24), dim, causal=True))


@each_mask
@pytest.mark.parametrize("dim", [104, 128, 200, 256])
def test_the_tiles_of_a_gpu_with_99_kb(gpu, dim, mask, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_KERNELS", "portable")
    problem = Problem.padded(gpu, 2, 500, 700, (4, 2), dim, **mask)
    with overridden(shared_bytes=100 << 10), torch.autograd.set_multithreading_enabled(False):
        results = problem.run()
        assert_same_bits(results, problem.run())
    assert_accurate(problem, results)


@pytest.mark.parametrize("scale", [0.0, -0.2])
@pytest.mark.parametrize("keys", [1, 300])
def test_a_scale_that_is_not_positive(device, keys, scale):
    assert_accurate(Problem.padded(device, 1, 200, keys, causal=True, softmax_scale=scale))


def test_the_reference_agrees_with_torch():
    problem = Problem.padded("cpu", 2, 50, 50, dtype=torch.float64, causal=True)
    q, k, v = (tensor.transpose(1, 2) for tensor in (problem.q, problem.k, problem.v))
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(Formula(problem).plain(torch.float64)[0], expected)


def test_the_rule_rejects_a_window_that_is_one_key_short():
    problem = Problem.padded("cpu", 1, 200, 200, window_size=(99, 0))
    wrong = problem.run()
    problem.options["window_size"] = (100, 0)
    right = problem.run()
    for index in range(5):
        with pytest.raises(AssertionError):
            assert_accurate(problem, [*right[:index], wrong[index], *right[index + 1 :]])


@pytest.mark.parametrize("options", [{}, {"window_size": (2, 1), "softcap": 0.7}, {"key_start": [1], "causal": True}])
def test_gradcheck(options):
    problem = Problem.padded("cpu", 1, 4, 6, (2, 1), 8, torch.float64, **options)
    assert torch.autograd.gradcheck(problem.forward, [t.requires_grad_() for t in (problem.q, problem.k, problem.v)])


def test_halves_of_the_keys_merge_through_lse(device):
    problem = Problem.padded(device, 2, 100, 300)

    def merged(q, k, v):
        halves = [tw.attention_with_lse(q, *pair) for pair in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
        lse = torch.logaddexp(halves[0][1], halves[1][1])
        return sum(out * (part - lse).exp().mT[..., None] for out, part in halves).to(q.dtype), lse

    expected = problem.run()
    problem.forward = merged
    for ours, whole in zip(problem.run(), expected, strict=True):
        torch.testing.assert_close(ours, whole, atol=0.02, rtol=0.02)


def test_lse_alone_has_a_gradient(device):
    problem = Problem.padded(device, 1, 40, 70).with_lse_gradient()
    problem.grad_out.zero_()
    leaves = [tensor.requires_grad_() for tensor in (problem.q, problem.k, problem.v)]
    grads = torch.autograd.grad(problem.forward(*leaves)[1], leaves, problem.grad_lse)
    assert_same_bits(grads, problem.run()[2:])


def test_every_way_to_call(device, operator):
    problem = Problem.padded(device, 1, 40, 40, softmax_scale=0.2, window_size=(5, 2))
    expected, cu_seqlens = problem.run(), int32([0, 40], device)
    leaves = [tensor.requires_grad_() for tensor in (problem.q, problem.k, problem.v)]

    def packed(name, q, k, v, *options):
        return operator(name)(q[0], k[0], v[0], cu_seqlens, cu_seqlens, 40, 40, *options)

    calls = [operator("attention"), operator("attention_with_lse")]
    for call in 2 * [*calls, partial(packed, "attention_varlen"), partial(packed, "attention_varlen_with_lse")]:
        results = call(*leaves, 0.2, False, (5, 2))
        results = [results] if isinstance(results, torch.Tensor) else results
        results = [result.view_as(model) for result, model in zip(results, expected, strict=False)]
        assert_same_bits(results, expected[: len(results)])
        assert_same_bits(torch.autograd.grad(results[0], leaves, problem.grad_out), expected[2:])
