"""Keys and values in pages."""

import random

import pytest
import torch

import tilewright as tw
from tests.helpers.promises import assert_same_bits, poisoned_allocations

from .reference import Problem, assert_accurate, cumulative, int32
from .test_errors import refuses
from .test_values import HALVES, each_mask

MIXED = [0, 1, 1, 201, 204], [0, 700, 710, 1010, 1010]  # one token, no token, a prompt after a prefix, and no key
DECODING = [0, 1, 2, 3], [0, 1500, 1516, 1517]


def check(problem, size):
    with poisoned_allocations():
        return assert_accurate(problem, tw.attention_paged_with_lse(*problem.in_pages(size), **problem.options))


@pytest.mark.parametrize("dim", [64, 128, 192, (192, 128), 256], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("bounds", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_each_kernel(device, bounds, dtype, dim):
    check(Problem.packed(device, *bounds, spare=2, heads=(2, 1), dim=dim, dtype=dtype, causal=True), 16)


@each_mask
@pytest.mark.parametrize("size", [48, 256])
def test_masks_and_page_sizes(device, size, mask):
    check(Problem.packed(device, *MIXED, softcap=3.0, **mask), size)


@pytest.mark.parametrize("seed", range(20))
def test_random_tables(device, seed):
    rng = random.Random(seed)
    count, most_queries = rng.randint(1, 6), rng.choice([1, 4, 150])
    cu_q, cu_k = (cumulative(rng.randint(0, most) for _ in range(count)) for most in (most_queries, 400))
    sizes = {"heads": rng.choice([(1, 1), (6, 2)]), "dim": rng.choice([8, 64, (72, 24)])}
    options = {"causal": rng.random() < 0.7, "window_size": (rng.choice([-1, 50]), -1)}
    check(Problem.packed(device, cu_q, cu_k, spare=1, **sizes, **options), 16 * rng.randint(1, 5))


def test_the_places_of_the_pages_change_no_bit(device):
    problem = Problem.packed(device, *MIXED, causal=True)
    assert_same_bits(*(tw.attention_paged_with_lse(*problem.in_pages(32), causal=True) for _ in range(2)))


def test_shared_pages_and_a_cache_with_heads_first(device):
    problem = Problem.packed(device, [0, 2, 4], [0, 40, 80])
    for tensor in (problem.k, problem.v):
        tensor[40:72] = tensor[:32]
    q, k_cache, v_cache, table, *rest = problem.in_pages(16)
    table[1, :2] = table[0, :2]
    caches = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k_cache, v_cache))
    assert_accurate(problem, tw.attention_paged_with_lse(q, *caches, table, *rest))


@pytest.mark.parametrize("queries", [1, 100])
def test_one_page_for_each_sequence_may_have_any_size(device, queries):
    problem = Problem.packed(device, [0, queries, 2 * queries], [0, 150, 183])
    assert_accurate(problem, tw.attention_paged_with_lse(*problem.in_pages(150, spare=0)))


def test_dropout(device):
    problem = Problem.packed(device, [0, 70], [0, 200], dropout_p=0.4)
    assert_accurate(problem, torch.ops.tilewright.attention_paged_with_lse(*problem.in_pages(16), **problem.options))


def test_no_sequence(device):
    check(Problem.packed(device, [0], spare=3), 16)


def small_call(device, **changes):
    cache = torch.zeros(4, 16, 1, 8, dtype=torch.bfloat16, device=device)
    arguments = {"q": cache[0, :3], "k_cache": cache, "v_cache": cache, "max_seqlen_q": 2}
    arguments |= {"block_table": [[3, 0], [1, -1]], "cu_seqlens_q": [0, 2, 3], "cache_seqlens": [17, 16]} | changes
    return {name: int32(value, device) if isinstance(value, list) else value for name, value in arguments.items()}


BAD_BOUNDS = [
    ({"block_table": [[3, 4], [1, 1]]}, "block_table[0, 1] must be within 0..3, got 4"),
    ({"cache_seqlens": [17, 17]}, "block_table[1, 1] must be within 0..3, got -1"),
    ({"cache_seqlens": [33, 1]}, "cache_seqlens[0] must be within 0..32, got 33"),
    ({"cache_seqlens": [1, -1]}, "cache_seqlens[1] must be within 0..32, got -1"),
    ({"cu_seqlens_q": [0, 3, 3]}, "max_seqlen_q must be at least the length of sequence 0, 3, got 2"),
    ({"cu_seqlens_q": [1, 2, 3]}, "cu_seqlens_q[0] must be 0, got 1"),
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *BAD_BOUNDS,
        ({"block_table": [3, 0]}, "block_table must be 2-D [B, most pages], got shape [2]"),
        ({"block_table": [[3, 0]]}, "block_table must have shape [B, most pages] = [2, 2], got [1, 2]"),
        ({"block_table": torch.zeros(2, 2).long()}, "block_table must be int32, got int64"),
        ({"cache_seqlens": [1]}, "cache_seqlens must have shape [B] = [2], got [1]"),
        ({"block_table": int32(0, "cpu").expand(2, 2**26)}, "block_table must give a sequence at most 2^29 keys, got"),
    ],
)
def test_bad_arguments(device, monkeypatch, changes, message):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    with refuses(f"attention_paged: {message}"):
        tw.attention_paged(**small_call(device, **changes))


@pytest.mark.parametrize("changes", [changes for changes, _ in BAD_BOUNDS], ids=str)
def test_bad_bounds_on_a_gpu_give_nan(gpu, changes):
    assert all(result.isnan().all() for result in tw.attention_paged_with_lse(**small_call(gpu, **changes)))


@pytest.mark.parametrize("width", [2, 3000], ids=["checked by every block", "shared out"])
@pytest.mark.parametrize("page", [3, 4, -(2**31)])
def test_a_tables_last_page_is_checked(gpu, width, page):
    table = torch.zeros(2, width, dtype=torch.int32, device=gpu)
    table[1, -1] = page
    out = tw.attention_paged(**small_call(gpu, block_table=table, cache_seqlens=[17, 16 * width]))
    assert (out == 0).all() if page == 3 else out.isnan().all()


@pytest.mark.parametrize("width", [100, 1000])
def test_it_sees_what_the_kernel_in_front_wrote(gpu, width):
    """Its main kernel starts beside its checks, and these beside any kernel of ours."""
    q, k_cache, _, table, *rest = Problem.packed(gpu, *DECODING, dim=128).in_pages(16)
    table = torch.nn.functional.pad(table, (0, width - table.shape[1]))
    sources = torch.randn(2, 20_000, *k_cache.shape[1:], dtype=k_cache.dtype, device=gpu)
    table += len(sources[0]) - len(k_cache)  # the pages that are written last

    def attend(source, wait):
        cache = tw.hadamard(source, 128)
        wait()
        return tw.attention_paged(q, cache, cache, table, *rest)

    expected = [attend(source, torch.cuda.synchronize) for source in sources]
    for index in range(20):
        assert_same_bits([attend(sources[index % 2], lambda: None)], [expected[index % 2]])


def test_the_form_of_the_caches():
    with refuses("k_cache's page size must be a positive multiple of 16, got 24"):
        tw.attention_paged(
            **small_call("cpu", **dict.fromkeys(["k_cache", "v_cache"], torch.zeros(4, 24, 1, 8).bfloat16()))
        )
    with refuses("v_cache must have shape [pages, page size, H, D] = [4, 16, 1, 8], got [3, 16, 1, 8]"):
        tw.attention_paged(**small_call("cpu", v_cache=torch.zeros(3, 16, 1, 8).bfloat16()))


def test_a_gradient_is_refused():
    with refuses("has no gradient"):
        tw.attention_paged(**small_call("cpu", q=torch.zeros(3, 1, 8).bfloat16().requires_grad_()))


@pytest.mark.parametrize(("bounds", "kernel"), [(MIXED, "forward_sm90"), (DECODING, "forward_decoding")])
def test_the_kernel(bounds, kernel):
    choices = tw.explain(tw.attention_paged, *Problem.packed("cpu", *bounds).in_pages(16), gpu=tw.H100)
    assert [choice.name for choice in choices.values()] == [kernel]
