"""FlashAttention 2's functions, against attention in float64 as that library's manual describes it."""

import inspect
import re

import pytest
import torch

from tests.attention.reference import Problem, assert_accurate, band, int32
from tests.helpers.promises import assert_replays_in_graph, assert_reproducible
from tilewright.integrations import flash_attn as flash

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


@pytest.mark.parametrize("name", flash.__all__)
def test_the_signatures_of_flash_attn_2(name):
    parameters = inspect.signature(getattr(flash, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_results_and_gradients(device, varlen, packing, dim):
    sizes = {"heads": (2, 2), "dim": dim, "causal": True, "window_size": (50, -1), "softcap": 4.0}
    problem = Problem.packed(device, [0, 70, 150], **sizes) if varlen else Problem.padded(device, 2, 90, 90, **sizes)
    q, k, v = leaves = [tensor.clone().requires_grad_() for tensor in (problem.q, problem.k, problem.v)]
    tensors = {"": leaves, "kvpacked_": [q, torch.stack([k, v], -3)], "qkvpacked_": [torch.stack(leaves, -3)]}[packing]
    bounds = (problem.cu_seqlens or ())[:: 2 if packing == "qkvpacked_" else 1]
    function = getattr(flash, f"flash_attn_{varlen}{packing}func")
    out, lse, probabilities = function(*tensors, *bounds, 0.0, None, True, (50, -1), 4.0, None, False, True)
    assert_accurate(problem, [out, lse, *torch.autograd.grad(out, leaves, problem.grad_out)])
    assert probabilities.numel() == 0


def test_dropout_and_the_default_of_deterministic(device):
    q = torch.randn(1, 1500 if device.type == "cuda" else 40, 2, 64, device=device).bfloat16().requires_grad_()

    def run(rate):
        torch.manual_seed(0)
        return torch.autograd.grad(flash.flash_attn_func(q, q, q, rate), q, q)

    for rate in (0.0, 0.1):
        assert_reproducible(lambda rate=rate: run(rate), device)
    assert not torch.equal(run(0.0)[0], run(0.1)[0])


def test_the_lse_of_a_query_without_keys():
    q = torch.zeros(1, 3, 1, 8)
    assert flash.flash_attn_func(q, q[:, :1], q[:, :1], causal=True, return_attn_probs=True)[1].tolist() == [
        [[torch.inf, torch.inf, 0]]
    ]


def test_varlen_with_a_block_table(device):
    problem = Problem.packed(device, [0, 5, 70], [0, 300, 400], causal=True)
    q, k_cache, v_cache, table, *_ = problem.in_pages(256)
    results = flash.flash_attn_varlen_func(
        q, k_cache, v_cache, *problem.cu_seqlens, causal=True, return_attn_probs=True, block_table=table
    )
    assert_accurate(problem, results[:2])


def rotated(heads, angles, interleaved):
    """`angles` is [S, pairs]. Each pair of features is a complex number."""
    heads, pairs = heads.double().clone(), angles.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(heads[..., real], heads[..., imaginary]) * torch.exp(1j * angles)[:, None]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads


@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["plain", "leftpad", "batch_idx", "batch_idx and leftpad", "block_table"])
def test_with_kvcache(device, form, causal, rotary):
    dtype, tolerance = (torch.float32, 1e-5) if device.type == "cpu" else (torch.float16, 4e-3)
    q, k, v = (torch.randn(2, 3, heads, 32).to(dtype) for heads in (4, 2, 2))
    capacity, lengths = 48 if form == "block_table" else 41, [15, 38]
    rows, pads = [2, 0] if "batch_idx" in form else [0, 1], [4, 0] if "leftpad" in form else [0, 0]
    caches, angles = torch.randn(2, 3, capacity, 2, 32).to(dtype), 6 * torch.rand(capacity, 8, dtype=torch.float64)

    expected_caches, outs, lses = caches.double(), [], []
    for entry, (row, pad, length) in enumerate(zip(rows, pads, lengths, strict=True)):
        new, query, key = slice(length, length + 3), q[entry].double(), k[entry]
        if rotary:
            query = rotated(query, angles[new] if causal else angles[[length] * 3], rotary == "interleaved")
            key = rotated(key, angles[new], rotary == "interleaved")
        expected_caches[0, row, new], expected_caches[1, row, new] = key, v[entry]
        keys, values = expected_caches[:, row, pad : new.stop].repeat_interleave(2, 2)
        scores = (
            torch.einsum("qhd,khd->hqk", query, keys).masked_fill(~band(3, len(keys), causal), -torch.inf) / 32**0.5
        )
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
        lses.append(scores.logsumexp(-1))

    options = {"cache_seqlens": int32(lengths, device), "causal": causal, "return_softmax_lse": True}
    options |= {"cache_batch_idx": int32(rows, device)} if "batch_idx" in form else {}
    options |= {"cache_leftpad": int32(pads, device)} if "leftpad" in form else {}
    if rotary:
        options |= {"rotary_cos": angles.cos().to(device, dtype), "rotary_sin": angles.sin().to(device, dtype)}
    if form == "block_table":
        order = torch.randperm(9)
        caches, expected_caches = (each.view(2, 9, 16, 2, 32)[:, order] for each in (caches, expected_caches))
        options["block_table"] = order.argsort().view(3, 3)[:2].to(device, torch.int32)
    q, k, v, caches = (tensor.to(device) for tensor in (q, k, v, caches))
    results = flash.flash_attn_with_kvcache(q, *caches, k, v, rotary_interleaved=rotary == "interleaved", **options)
    for actual, expected in zip(
        [*results, caches], [torch.stack(outs), torch.stack(lses), expected_caches], strict=True
    ):
        torch.testing.assert_close(actual.double().cpu(), expected, atol=tolerance, rtol=tolerance)
    assert options["cache_seqlens"].tolist() == lengths


@pytest.mark.parametrize("length", [None, 9])
def test_with_kvcache_and_no_new_keys(device, length):
    problem = Problem.padded(device, 2, 2, 20, causal=True, key_end=[length or 20] * 2)
    options = {"cache_seqlens": length, "causal": True, "return_softmax_lse": True}
    assert_accurate(problem, flash.flash_attn_with_kvcache(problem.q, problem.k, problem.v, **options))


def test_with_kvcache_in_a_cuda_graph(gpu):
    (q, k, v), caches = torch.randn(3, 2, 1, 2, 64, device=gpu).half(), torch.randn(2, 4, 16, 2, 64, device=gpu).half()
    lengths, table = int32([3, 15], gpu), int32([[2, 0], [1, 3]], gpu)
    assert_replays_in_graph(
        lambda: [flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, block_table=table)],
        lambda: lengths.add_(1),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": int32([0, 16], "cpu")}, "cache_seqlens must leave room for k"),
        ({"cache_seqlens": int32([-1, 3], "cpu")}, "cache_seqlens must leave room for k"),
        ({"cache_seqlens": 16, "block_table": int32([[0, 1], [1, -1]], "cpu")}, "cache_seqlens must leave room for k"),
        ({"cache_seqlens": None}, "cache_seqlens must be given with k, got None"),
        ({"v": None}, "v must be given with k, got None"),
        ({"v": torch.ones(2, 1, 1, 8).half()}, "v must have shape [2, 1, 1, 8] and dtype torch.float32, got"),
        ({"rotary_cos": torch.ones(16, 4)}, "rotary_sin must be given with rotary_cos, got None"),
        ({"alibi_slopes": torch.ones(1)}, "alibi_slopes must be None"),
    ],
)
def test_bad_arguments_leave_the_cache_as_it_is(changes, message):
    caches, new = torch.zeros(2, 2, 16, 1, 8), torch.ones(2, 1, 1, 8)
    with pytest.raises((RuntimeError, ValueError), match=re.escape(message)):
        flash.flash_attn_with_kvcache(new, *caches, **{"k": new, "v": new, "cache_seqlens": 3} | changes)
    assert not caches.any()


@pytest.mark.parametrize(
    "option", [{"alibi_slopes": torch.ones(1)}, {"return_attn_probs": True, "dropout_p": 0.1}], ids=str
)
def test_what_is_missing_raises_by_name(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        flash.flash_attn_qkvpacked_func(torch.ones(1, 2, 3, 1, 8), **option)
