"""Checks each family against PyTorch on the best device present, and prints the speed-up."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import (
    __version__,
    _plain,
    attention,
    attention_paged,
    causal_conv_silu,
    fp8_cast_transpose,
    fp8_quantize_blockwise,
    gated_delta_rule,
    grouped_matmul,
    linear,
    moe_experts,
    mxfp8_quantize_both,
    pq2_dequantize,
    pq2_linear,
    pq2_quantize,
    rms_norm_hadamard,
    segment_matmul,
)
from ._info import host_module, report
from ._timing import median_microseconds


@dataclass
class Trial:
    name: str
    ours: Callable[[], list[Tensor]]
    pytorch: Callable[[], list[Tensor]]


def segment_trials(device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
    groups, width = 200, 64
    sizes = (torch.randn(groups).exp() * (1000 if device.type == "cuda" else 100)).long().tolist()
    ptr = torch.tensor([0, *sizes], device=device).cumsum(0)
    inputs = torch.randn(sum(sizes), width, device=device, dtype=dtype, requires_grad=True)
    other = torch.randn(groups, width, width, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn_like(inputs)

    def ours() -> Tensor:
        return segment_matmul(inputs, ptr, other)

    def loop() -> Tensor:
        return torch.cat([rows @ weight for rows, weight in zip(inputs.split(sizes), other, strict=True)])

    @torch.no_grad()
    def forward(gemm: Callable[[], Tensor]) -> list[Tensor]:
        return [gemm()]

    def training(gemm: Callable[[], Tensor]) -> list[Tensor]:
        return list(torch.autograd.grad(gemm(), [inputs, other], grad))

    for step in (forward, training):
        name = f"segment_matmul {str(dtype).removeprefix('torch.')} {step.__name__}"
        yield Trial(name, partial(step, ours), partial(step, loop))


def gemm_trials(device: torch.device) -> Iterator[Trial]:
    for dtype in [torch.float32, torch.bfloat16] if device.type == "cuda" else [torch.float32]:
        yield from segment_trials(device, dtype)
    inputs = [torch.randn(100 + 20 * index, 16 * (1 + index % 4), device=device) for index in range(50)]
    others = [torch.randn(rows.shape[1], 48, device=device) for rows in inputs]
    yield Trial(
        "grouped_matmul float32 forward",
        lambda: grouped_matmul(inputs, others),
        lambda: list(map(torch.mm, inputs, others)),
    )
    width, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    x, weight = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (16, width))
    yield Trial("linear, 16 tokens", lambda: [linear(x, weight)], lambda: [x @ weight.T])


def moe_trials(device: torch.device) -> Iterator[Trial]:
    tokens, width, dtype = (8192, 1024, torch.bfloat16) if device.type == "cuda" else (512, 128, torch.float32)
    randn = partial(torch.randn, device=device, dtype=dtype)
    weights, index = randn(tokens, 32).softmax(1).topk(4)
    layer = (randn(tokens, width), index, weights, randn(32, width, width) / width**0.5, randn(32, width, width // 2))
    yield Trial("moe_experts forward", lambda: [moe_experts(*layer)], lambda: [_plain.moe_experts(*layer)])


def fp8_trials(device: torch.device) -> Iterator[Trial]:
    size = 8192 if device.type == "cuda" else 1024
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    scale = torch.tensor([100.0], device=device)
    yield Trial(
        "fp8_cast_transpose", lambda: list(fp8_cast_transpose(x, scale)), lambda: _plain.cast_transpose(x, scale)
    )
    yield Trial("fp8_quantize_blockwise", lambda: list(fp8_quantize_blockwise(x)), lambda: _plain.blockwise(x))
    yield Trial(
        "mxfp8_quantize_both",
        lambda: list(mxfp8_quantize_both(x)),
        lambda: _plain.mxfp8(x) + _plain.mxfp8(x.T.contiguous()),
    )


def decode_trials(device: torch.device) -> Iterator[Trial]:
    rows, tokens = (34816, 8192) if device.type == "cuda" else (4096, 128)
    x, weight = torch.randn(tokens, 5120, device=device), torch.randn(5120, device=device)
    signs, matrix = torch.ones_like(weight).copysign(weight.flip(0)), _plain.hadamard_matrix(1024, x.dtype, device)
    yield Trial(
        "rms_norm_hadamard float32",
        lambda: [rms_norm_hadamard(x, weight, signs=signs)],
        lambda: [_plain.rms_norm_hadamard(x, weight, signs, matrix)],
    )
    packed = pq2_quantize(torch.randn(rows, 5120, device=device, dtype=torch.bfloat16))
    token, dense = x[:1].bfloat16(), pq2_dequantize(packed, torch.bfloat16)
    yield Trial("pq2_linear bfloat16, one token", lambda: [pq2_linear(token, packed)], lambda: [token @ dense.T])


def attention_trials(device: torch.device) -> Iterator[Trial]:
    shape, dtype = ((2, 4096, 16, 128), torch.bfloat16) if device.type == "cuda" else ((1, 512, 4, 64), torch.float32)
    q, k, v, grad = (torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(4))

    def sdpa() -> Tensor:
        out = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
        return out.transpose(1, 2)

    yield Trial(
        "attention, causal, training",
        lambda: list(torch.autograd.grad(attention(q, k, v, causal=True), (q, k, v), grad)),
        lambda: list(torch.autograd.grad(sdpa(), (q, k, v), grad)),
    )


def paged_trials(device: torch.device) -> Iterator[Trial]:
    sequences, pages, dtype = (32, 64, torch.bfloat16) if device.type == "cuda" else (4, 8, torch.float32)
    q = torch.randn(sequences, 16, 128, device=device, dtype=dtype)
    caches = torch.randn(2, sequences * pages, 64, 4, 128, device=device, dtype=dtype).unbind()
    table = torch.randperm(sequences * pages, device=device).view(sequences, pages).int()
    starts, lengths = torch.arange(sequences + 1, device=device).int(), table.new_full([sequences], pages * 64)
    yield Trial(
        "attention_paged, decoding",
        lambda: [attention_paged(q, caches[0], caches[1], table, starts, lengths, 1)],
        lambda: [_plain.decode_over_pages(q, caches[0], caches[1], table)],
    )


def delta_trials(device: torch.device) -> Iterator[Trial]:
    sequences, heads = (64, 32) if device.type == "cuda" else (2, 4)
    q, k, v = (torch.randn(3, sequences, 1, heads, 128, device=device) / 128**0.5).unbind()
    g, beta = -torch.rand_like(q[..., 0]), torch.rand_like(q[..., 0])
    step = (q, k, v, g, beta, torch.randn(sequences, heads, 128, 128, device=device))
    yield Trial("gated_delta_rule, one token", lambda: list(gated_delta_rule(*step)), lambda: _plain.delta_step(*step))
    x, taps = torch.randn(1, 128 * sequences, 128 * heads, device=device), torch.randn(128 * heads, 4, device=device)
    yield Trial("causal_conv_silu float32", lambda: [causal_conv_silu(x, taps)], lambda: [_plain.conv_silu(x, taps)])


def close(ours: Tensor, theirs: Tensor) -> bool:
    if ours.itemsize == 1:
        return torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    return bool((ours - theirs).abs().max() <= max(1e-5, 2 * torch.finfo(ours.dtype).eps) * theirs.abs().max())


def agrees(trial: Trial) -> bool:
    return all(close(ours, theirs) for ours, theirs in zip(trial.ours(), trial.pytorch(), strict=True))


def check_and_time() -> bool:
    host = host_module()
    device = torch.device("cuda" if torch.cuda.is_available() and host.backend != "cpu" else "cpu")
    build = f"{host.backend} {host.architectures}".strip()
    print(f"tilewright {__version__}, built for {build}, on torch {torch.__version__}")
    print(torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    if device.type == "cpu" and torch.cuda.is_available():
        print("To use the GPU, put nvcc or hipcc on PATH and install again.")

    torch.manual_seed(0)
    print(f"\n{'':34}{'check':>6}{'ours us':>11}{'PyTorch us':>12}{'speed-up':>10}")
    passed = []
    families = (gemm_trials, moe_trials, fp8_trials, decode_trials, attention_trials, paged_trials, delta_trials)
    for trial in chain.from_iterable(trials(device) for trials in families):
        passed.append(agrees(trial))
        ours, theirs = median_microseconds({"ours": trial.ours, "pytorch": trial.pytorch}, device).values()
        verdict = "ok" if passed[-1] else "WRONG"
        print(f"{trial.name:34}{verdict:>6}{ours:11.1f}{theirs:12.1f}{theirs / ours:9.2f}x")
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tilewright", description=__doc__)
    parser.add_argument("--info", action="store_true", help="only print what a bug report needs")
    if parser.parse_args().info:
        print(report())
        return 0
    return 0 if check_and_time() else 1


if __name__ == "__main__":
    sys.exit(main())
