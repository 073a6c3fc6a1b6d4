"""The sizes to step through. An axis is a workload, the argument that changes, and its values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import tilewright as tw

from . import workloads
from .workloads import Work


@dataclass
class Axis:
    workload: str
    make: Callable[..., Work]
    argument: str
    sizes: Sequence[int]

    @property
    def name(self) -> str:
        return f"{self.workload}/{self.argument}"

    def work(self, size: int) -> Work:
        return self.make(**{self.argument: size})


def steps(first: int, last: int) -> list[int]:
    """Powers of two, and the points halfway between them."""
    sizes = {2**power * times // 2 for power in range(last.bit_length()) for times in (2, 3)}
    return sorted(size for size in sizes if first <= size <= last)


def misaligned(size: int, unit: int = 1) -> list[int]:
    """Rows of less and less alignment, each between two of the full one, which are its neighbours."""
    return [size, size + unit, size, size + 2 * unit, size, size + 4 * unit, size, size + 8 * unit]


def passes(name: str, make: Callable[..., Work]) -> dict[str, Callable[..., Work]]:
    return {f"{name}/fwd": partial(make, False), f"{name}/train": partial(make, True)}


CASTS: dict[str, Callable[..., Work]] = {
    "fp8/cast": partial(workloads.per_tensor_cast, tw.fp8_cast),
    "fp8/cast_transpose": partial(workloads.per_tensor_cast, tw.fp8_cast_transpose),
    "fp8/cast_transpose_dbias": partial(workloads.per_tensor_cast, tw.fp8_cast_transpose_dbias),
    "fp8/blockwise": partial(workloads.block_cast, tw.fp8_quantize_blockwise),
    "fp8/blockwise_both": partial(workloads.block_cast, tw.fp8_quantize_blockwise_both),
    "fp8/dequantize": partial(workloads.dequantize, tw.fp8_quantize_blockwise, tw.fp8_dequantize),
    "mxfp8/rows": partial(workloads.block_cast, tw.mxfp8_quantize),
    "mxfp8/both": partial(workloads.block_cast, tw.mxfp8_quantize_both),
    "mxfp8/both_swiglu": workloads.gated_cast,
    "mxfp8/both_swiglu_backward": workloads.gated_cast_backward,
    "mxfp8/dequantize": partial(workloads.dequantize, tw.mxfp8_quantize, tw.mxfp8_dequantize),
}


def gemm_axes() -> Iterator[Axis]:
    for precision in ("bf16", "tf32", "fp32"):
        for name, make in passes(f"gemm/{precision}", partial(workloads.segment_matmul, precision)).items():
            yield Axis(name, make, "width", sorted([*steps(16, 1024), 40, 72, 136, 264]))
            yield Axis(f"{name}/narrow-rows", make, "width", misaligned(96))
            if precision != "tf32":
                yield Axis(f"{name}/wide-rows", make, "width", misaligned(1000))
                yield Axis(name, partial(make, width=256), "n", steps(16, 1024))
                yield Axis(name, partial(make, width=128), "groups", [2**power for power in range(14)])
    for name, make in passes("gemm/experts", partial(workloads.segment_matmul, "bf16")).items():
        yield Axis(name, partial(make, width=2048, n=1536), "rows", steps(256, 49152))


def moe_axes() -> Iterator[Axis]:
    for name, make in passes("moe/experts", workloads.moe_experts).items():
        yield Axis(name, make, "tokens", steps(1 if name.endswith("fwd") else 64, 16384))
        yield Axis(name, make, "inner", steps(128, 3072))
        yield Axis(name, make, "width", steps(256, 4096))
        yield Axis(name, make, "experts", steps(4, 128))
    yield Axis("moe/fp8", workloads.segment_matmul_fp8, "rows", steps(128, 32768))
    yield Axis("moe/fp8", workloads.segment_matmul_fp8, "n", steps(128, 4096))
    yield Axis("moe/fp8", workloads.segment_matmul_fp8, "k", steps(128, 4096))
    yield Axis("moe/gather_sum", workloads.gather_sum, "width", steps(16, 2048))
    yield Axis("moe/gather_sum/odd-rows", workloads.gather_sum, "width", misaligned(128))


def row_axes() -> Iterator[Axis]:
    for name, make in (CASTS | passes("hadamard/rms_norm", workloads.rms_norm)).items():
        yield Axis(name, make, "cols", steps(64, 1024 if name in CASTS else 32768))
        yield Axis(f"{name}/odd-rows", partial(make, rows=4096), "cols", misaligned(4096))
    for name, make in passes("hadamard/rms_norm_hadamard", workloads.rms_norm).items():
        yield Axis(name, partial(make, cols=5120, block=1024), "rows", steps(1, 4096))
        yield Axis(name, partial(make, cols=8192), "block", [2**power for power in range(5, 14)])


def ternary_axes() -> Iterator[Axis]:
    token_counts = sorted([*steps(1, 2048), 9, 17, 33, 65, 129, 257])
    yield Axis("ternary/up", workloads.pq2_linear, "tokens", token_counts)
    yield Axis("ternary/down", partial(workloads.pq2_linear, rows=5120, cols=17408), "tokens", token_counts)
    yield Axis("ternary/1-token", workloads.pq2_linear, "rows", steps(1024, 65536))
    for tokens in (1, 64, 1024):
        yield Axis(f"ternary/{tokens}-token", partial(workloads.pq2_linear, tokens), "cols", misaligned(4096, 128))


def attention_axes() -> Iterator[Axis]:
    for name, make in passes("attention/causal", workloads.attention).items():
        yield Axis(name, make, "length", steps(16, 8192))
        yield Axis(name, make, "dim", [32, 48, 64, 72, 80, 96, 128, 136, 160, 192, 256])
        yield Axis(name, make, "group", [1, 2, 3, 4, 5, 7, 8, 16])
        yield Axis(name, make, "window", steps(32, 4096))
    yield Axis("attention/decoding", workloads.decoding, "queries", sorted([*steps(1, 512), 17, 33, 129]))
    yield Axis("attention/decoding", workloads.decoding, "batch", steps(1, 48))
    yield Axis("attention/decoding", workloads.decoding, "keys", steps(128, 32768))
    yield Axis("attention/decoding", workloads.decoding, "group", [1, 2, 3, 4, 7, 8, 16, 17, 32])
    yield Axis("attention/decoding", workloads.decoding, "dim", [32, 48, 64, 72, 80, 96, 128, 136, 160, 192, 256])


def fine_axes() -> list[Axis]:
    return [*gemm_axes(), *moe_axes(), *row_axes(), *ternary_axes(), *attention_axes()]


def tenfold_axes() -> list[Axis]:
    """The smaller size is too large for L2 and for the launch to matter."""
    gemm = partial(workloads.segment_matmul, "bf16", True, 128)
    axes: list[tuple[str, Callable[..., Work], str, int]] = [
        ("gemm/bf16/train", gemm, "rows", 2**19),
        ("gemm/bf16/train", partial(gemm, rows=2**20), "groups", 2048),
        ("gemm/fp32/train", partial(workloads.segment_matmul, "fp32", True, 128), "rows", 2**18),
        ("gemm/experts/train", partial(workloads.segment_matmul, "bf16", True, 2048), "rows", 2**14),
        ("moe/experts/train", partial(workloads.moe_experts, True), "tokens", 4096),
        ("moe/experts/train", partial(workloads.moe_experts, True), "experts", 32),
        ("moe/fp8", workloads.segment_matmul_fp8, "rows", 16384),
        ("moe/gather_sum", workloads.gather_sum, "entries", 2**19),
        *((name, partial(make, 8192), "rows", 8192) for name, make in CASTS.items()),
        ("hadamard/rms_norm_hadamard/train", partial(workloads.rms_norm, True, 5120, block=1024), "rows", 8192),
        ("ternary/1-token", workloads.pq2_linear, "rows", 24832),
        ("ternary/up", workloads.pq2_linear, "tokens", 512),
        ("attention/causal/train", partial(workloads.attention, True, batch=2), "length", 2048),
        ("attention/causal/train", partial(workloads.attention, True), "batch", 2),
        ("attention/decoding", workloads.decoding, "keys", 8192),
    ]
    return [Axis(name, make, argument, [size, 10 * size]) for name, make, argument, size in axes]
