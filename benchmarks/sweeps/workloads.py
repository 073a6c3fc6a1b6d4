"""A call of each operator at any size, with the least that it must move and compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw

from ..harness import DTYPES, log_normal_sizes, training_step


@dataclass
class Work:
    call: Callable[..., Any]
    arguments: Sequence[Tensor]
    flops: float = 0
    precision: str = "bf16"
    bytes_moved: int | None = None  # by default, those of the arguments and results


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def offsets(groups: int, rows: int) -> Tensor:
    with torch.device("cpu"):
        sizes = log_normal_sizes(groups, rows, sigma=1.0).tolist()
    return torch.tensor([0, *sizes]).cumsum(0)


def with_gradients(work: Work, passes: float = 3) -> Work:
    grad = torch.randn_like(work.call(*work.arguments))
    return Work(partial(training_step, work.call), [grad, *work.arguments], passes * work.flops, work.precision)


def segment_matmul(precision: str, train: bool, width: int, groups: int = 64, rows: int = 0, n: int = 0) -> Work:
    dtype, n = DTYPES[precision], n or width
    rows = rows or 2**26 // (width + n)
    arguments = [randn(rows, width, dtype=dtype), offsets(groups, rows), randn(groups, width, n, dtype=dtype)]
    work = Work(partial(tw.segment_matmul, allow_tf32=precision == "tf32"), arguments, 2 * rows * width * n, precision)
    return with_gradients(work) if train else work


def segment_matmul_fp8(rows: int = 16384, k: int = 2048, n: int = 2048, groups: int = 16) -> Work:
    inputs = tw.fp8_quantize_blockwise(randn(rows, k))
    weights = tw.fp8_quantize_blockwise(randn(groups, n, k), block=(128, 128))
    arguments = [*inputs, offsets(groups, rows), *(tensor.mT for tensor in weights)]
    return Work(tw.segment_matmul_fp8, arguments, 2 * rows * k * n, "fp8")


def moe_experts(train: bool, tokens: int = 4096, experts: int = 32, width: int = 2048, inner: int = 768) -> Work:
    weights, index = randn(tokens, experts).softmax(1).topk(4)
    arguments = [randn(tokens, width), index, weights, randn(experts, 2 * inner, width), randn(experts, width, inner)]
    expert_size = 3 * inner * width
    bytes_moved = 2 * (len(index.unique()) * expert_size + 2 * tokens * width)
    work = Work(tw.moe_experts, arguments, 2 * index.numel() * expert_size, bytes_moved=bytes_moved)
    return with_gradients(work) if train else work


def gather_sum(width: int = 128, degree: int = 8, entries: int = 0) -> Work:
    entries = entries or 2**25 // width
    arguments = [randn(entries, width), torch.randperm(entries), offsets(max(entries // degree, 1), entries)]
    return Work(tw.gather_sum, arguments)


def matrix(cols: int, rows: int, times: int = 1) -> Tensor:
    """Of 2^24 elements unless `rows` is given, `times` as wide."""
    return randn(rows or 2**24 // cols, times * cols)


def per_tensor_cast(cast: Callable[..., Any], cols: int, rows: int = 0) -> Work:
    return Work(cast, [matrix(cols, rows), torch.ones(1)])


def block_cast(cast: Callable[..., Any], cols: int, rows: int = 0) -> Work:
    return Work(cast, [matrix(cols, rows)])


def gated_cast(cols: int, rows: int = 0) -> Work:
    return Work(partial(tw.mxfp8_quantize_both_gated, activation="silu"), [matrix(cols, rows, times=2)])


def gated_cast_backward(cols: int, rows: int = 0) -> Work:
    cast = partial(tw.mxfp8_quantize_both_gated_backward, activation="silu")
    return Work(cast, [matrix(cols, rows), matrix(cols, rows, times=2)])


def dequantize(quantize: Callable[..., Any], restore: Callable[..., Any], cols: int, rows: int = 0) -> Work:
    return Work(restore, quantize(matrix(cols, rows)))


def rms_norm(train: bool, cols: int = 4096, rows: int = 0, block: int = 0) -> Work:
    call = partial(tw.rms_norm_hadamard, block=block) if block else tw.rms_norm
    work = Work(call, [matrix(cols, rows), randn(cols)])
    return with_gradients(work) if train else work


def pq2_linear(tokens: int = 1, rows: int = 17408, cols: int = 5120) -> Work:
    return Work(tw.pq2_linear, [randn(tokens, cols), tw.pq2_quantize(randn(rows, cols))], 2 * tokens * rows * cols)


def attention(train: bool, length: int = 4096, dim: int = 128, group: int = 1, window: int = 0, batch: int = 0) -> Work:
    batch, heads = batch or max(8192 // length, 1), max(16 // group, 1)
    arguments = [randn(batch, length, heads * times, dim) for times in (group, 1, 1)]
    reach = min(window or length, length)
    pairs = batch * heads * group * (reach * length - reach * (reach - 1) / 2)
    work = Work(partial(tw.attention, causal=True, window_size=(window - 1, -1)), arguments, 4 * dim * pairs)
    return with_gradients(work, passes=3.5) if train else work


def decoding(queries: int = 1, batch: int = 4, keys: int = 8192, dim: int = 128, group: int = 4) -> Work:
    arguments = [randn(batch, queries, 8 * group, dim), randn(batch, keys, 8, dim), randn(batch, keys, 8, dim)]
    return Work(tw.attention, arguments, 4 * dim * batch * 8 * group * queries * keys)
