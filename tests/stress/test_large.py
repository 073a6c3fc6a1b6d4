"""Dense tensors of more than 2^31 elements, for the operators that their families' tests do not take so far.

Each repeats a few rows, so every repeat must give what those rows give alone. Their number is no power of two, so that
an offset that wraps round lands on other values.
"""

import os
from functools import partial

import pytest
import torch

import tilewright as tw
from tests.delta.reference import operands as delta_operands
from tests.helpers.accuracy import outputs_and_gradients
from tests.helpers.promises import as_bytes
from tests.ternary.reference import random_packed

pytestmark = pytest.mark.large

ROWS, COLS = 384, 2048
REPEATS = 2**31 // (ROWS * COLS) + 2


@pytest.fixture
def needs(device, pytestconfig):
    """Skips unless the device has so many gigabytes."""
    if device.type == "cpu" and "large" not in pytestconfig.option.markexpr:
        pytest.skip("takes minutes on the CPU: ask for it with -m large")

    def check(gigabytes):
        if device.type == "cuda":
            torch.cuda.empty_cache()
            available = torch.cuda.mem_get_info()[0]
        else:
            available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if available < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB")

    return check


def assert_repeats(function, *tensors, repeats=REPEATS):
    """Each result's first dimension follows the tensors'. Floats may differ by a few roundings, as the kernels may."""
    repeated = [tensor.repeat(repeats, *[1] * (tensor.dim() - 1)) for tensor in tensors]
    results = function(*repeated)
    assert max(tensor.numel() for tensor in (*repeated, *results)) > 2**31
    del repeated
    for index, (result, expected) in enumerate(zip(results, function(*tensors), strict=True)):
        for part in result.unflatten(0, (repeats, -1)).split(128):
            if expected.itemsize == 1:
                assert (as_bytes(part) == as_bytes(expected)).all(), f"result {index}"
            else:
                assert (part - expected).abs().max() <= 2**-6 * expected.abs().max(), f"result {index}"


def randn(device, *shape):
    return torch.randn(shape or (ROWS, COLS), device=device).bfloat16()


def with_gradients(function):
    """The last tensor is the output's gradient."""
    return lambda *tensors: outputs_and_gradients(lambda *leaves: [function(*leaves)], tensors[:-1], tensors[-1:])


@pytest.mark.parametrize(("k", "n"), [(COLS, 16), (16, COLS)])
def test_products(device, needs, k, n):
    needs(14)
    other = randn(device, k, n)

    def segments(inputs):
        return tw.segment_matmul(inputs, torch.tensor([0, 100, len(inputs)]), other.expand(2, k, n))

    for function in (segments, lambda inputs: tw.grouped_matmul([inputs], [other])[0], lambda x: tw.linear(x, other.T)):
        assert_repeats(with_gradients(function), randn(device, ROWS, k), randn(device, ROWS, n))


@pytest.mark.parametrize(("k", "n"), [(COLS, 16), (16, COLS)])
def test_fp8_product(device, needs, k, n):
    needs(8)
    data, scale = tw.fp8_quantize_blockwise(randn(device, 1, n, k), block=(128, 128))

    def product(codes, scales):
        return [tw.segment_matmul_fp8(codes, scales, torch.tensor([0, len(codes)]), data.mT, scale.mT)]

    assert_repeats(product, *tw.fp8_quantize_blockwise(randn(device, ROWS, k)))


def test_gather_sum(device, needs):
    needs(12)

    def pairs(values):
        entries = torch.arange(2 * len(values), device=device)
        return [tw.gather_sum(values, entries // 2 ^ entries % 2, torch.arange(len(values) + 1, device=device) * 2)]

    assert_repeats(pairs, randn(device))


def test_dispatch_and_combine(device, needs):
    needs(16)

    def there_and_back(hidden, index):
        rows, _, positions = tw.moe_dispatch(hidden, index, 7)
        return [tw.moe_combine(rows, positions)]

    assert_repeats(there_and_back, randn(device), torch.randint(7, [ROWS, 1], device=device))


def as_rows(results):
    """Of a cast both ways."""
    *plain, data_t, scales_t = results
    return [*plain, data_t.T, scales_t.T]


CASTS = {
    "dbias": lambda x, one: tw.fp8_cast_transpose_dbias(x, one)[:1],
    "dact": lambda x, one: [tw.fp8_cast_transpose_dact_dbias(x, x, "silu", one)[1].T],
    "multi": lambda x, one: [tw.fp8_multi_cast_transpose([x[:5], x], [one, one])[1][1].T],
    "transpose": lambda x, one: [tw.transpose(x).T],
    "blockwise": lambda x, one: as_rows(tw.fp8_quantize_blockwise_both(x)),
    "squares": lambda x, one: [tw.fp8_dequantize(*tw.fp8_quantize_blockwise(x, block=(128, 128)))],
    "mxfp8 columns": lambda x, one: [tw.mxfp8_dequantize(*tw.mxfp8_quantize(x, dim=-2), dim=-2)],
    "mxfp8 swizzled": lambda x, one: tw.mxfp8_quantize_dbias(x, swizzle=True)[:2],
    "mxfp8 gated": lambda x, one: as_rows(tw.mxfp8_quantize_both_gated(x, "silu")),
    "mxfp8 gated backward": lambda x, one: as_rows(tw.mxfp8_quantize_both_gated_backward(x[:, :1024], x, "silu")),
    "pq2": lambda x, one: [tw.pq2_dequantize(tw.pq2_quantize(x), torch.bfloat16)],
}


@pytest.mark.parametrize("name", CASTS)
def test_casts(device, needs, name):
    needs(14)
    assert_repeats(partial(CASTS[name], one=torch.ones(1, device=device)), randn(device))


def test_column_sums(device, needs):
    needs(12)
    x = torch.zeros(ROWS * REPEATS, COLS, dtype=torch.bfloat16, device=device)
    x[0], x[-1] = torch.randint(-99, 99, [2, COLS])
    assert torch.equal(tw.fp8_cast_transpose_dbias(x, torch.ones(1, device=device))[2], x[0] + x[-1])
    assert torch.equal(tw.mxfp8_quantize_dbias(x)[2], x[0] + x[-1])


@pytest.mark.parametrize("name", ["rms_norm", "swiglu_hadamard"])
def test_transforms_and_their_gradients(device, needs, name):
    needs(18 if name == "rms_norm" else 32)
    if name == "rms_norm":
        function, count = partial(tw.rms_norm, weight=randn(device, COLS)), 2
    else:
        function, count = tw.swiglu_hadamard, 3
    assert_repeats(with_gradients(function), *(randn(device) for _ in range(count)))


@pytest.mark.parametrize(("cols", "rows"), [(COLS, 16), (128, COLS)])
def test_ternary_product(device, needs, cols, rows):
    needs(14)
    product = partial(tw.pq2_linear, packed=random_packed(rows, cols, device))
    assert_repeats(with_gradients(product), randn(device, ROWS, cols), randn(device, ROWS, rows))


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_attention_and_its_gradients(device, needs, packed):
    needs(52)
    length, heads, dim = ROWS // 3, 16, 128

    def attend(q, k, v):
        if not packed:
            return tw.attention(q, k, v, causal=True)
        starts = torch.arange(len(q) + 1, dtype=torch.int32, device=device) * length
        tokens = (tensor.flatten(0, 1) for tensor in (q, k, v))
        return tw.attention_varlen(*tokens, starts, starts, length, length, causal=True).view(q.shape)

    assert_repeats(with_gradients(attend), *(randn(device, 3, length, heads, dim) for _ in range(4)))


def test_decoding_over_a_large_cache(device, needs):
    needs(12)
    cache = [randn(device, 3, ROWS // 3, 16, 128) for _ in "kv"]
    assert_repeats(lambda *tensors: [tw.attention(*tensors)], randn(device, 3, 1, 16, 128), *cache)


@pytest.mark.parametrize("queries", [1, 40])
def test_paged_attention_over_a_large_cache(device, needs, queries):
    needs(24)

    def attend(q, *caches):
        """Each sequence has two pages, the later one first."""
        count = partial(torch.arange, dtype=torch.int32, device=device)
        table, lengths = count(2 * len(q)).view(-1, 2).flip(1), torch.full_like(count(len(q)), 100)
        pages = (cache.view(-1, 64, 16, 128) for cache in caches)
        return [tw.attention_paged(q.flatten(0, 1), *pages, table, queries * count(len(q) + 1), lengths, queries)]

    assert_repeats(attend, randn(device, 3, queries, 16, 128), *(randn(device, 3, ROWS // 3, 16, 128) for _ in "kv"))


@pytest.mark.parametrize("tokens", [1, 96])
def test_delta_rule(device, needs, tokens):
    """With one token the states are that large, and with more the values."""
    needs(40)
    *args, _ = delta_operands(device, torch.bfloat16, 3, tokens, 2, 8, 16 if tokens > 1 else 256, 128)
    repeats = 2**31 // (3 * 8 * 128 * (tokens if tokens > 1 else 256)) + 2
    assert_repeats(partial(tw.gated_delta_rule, normalize=True), *args, repeats=repeats)


def test_convolution(device, needs):
    needs(12)
    weight = randn(device, COLS, 4)
    assert_repeats(lambda x: [tw.causal_conv_silu(x, weight)], randn(device, 3, ROWS // 3, COLS))
