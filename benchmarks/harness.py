"""What every family's benchmark shares: a case, its measurement, and the device's limits."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewright._timing import median_microseconds

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
Run = Callable[[], list[Tensor]]
Row = dict[str, Any]  # one case in a results file


@dataclass
class Case:
    ours: Run
    peers: dict[str, Run]  # the first is the reference for checking
    precision: str
    bytes_moved: int
    flops: int
    shape: str
    variants: dict[str, Run] = field(default_factory=dict)  # other ways to run ours
    in_graph: bool = False  # whether each call is the replay of a CUDA graph
    checked: tuple[Run, Run] | None = None  # compared in place of ours and the reference, if those are random
    tolerance: float | None = None  # of the largest value, if not the precision's


def training_step(function: Callable[..., Tensor], grad: Tensor, *arguments: Tensor) -> list[Tensor]:
    """The result, and the gradient of each floating-point argument."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in arguments]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad)]


def log_normal_sizes(count: int, total: int, sigma: float) -> Tensor:
    shares = (torch.randn(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * sigma).exp()
    sizes = (shares / shares.sum() * total).long()
    sizes[sizes.argmax()] += total - sizes.sum()
    return sizes


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@cache
def copy_bytes_per_us(device: torch.device) -> float:
    source = torch.randn(2**28, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / median_microseconds({"copy": lambda: destination.copy_(source)}, device)["copy"]


@cache
def flops_per_us(device: torch.device, precision: str) -> float:
    if precision == "fp32":  # three TF32 products, which beat the fp32 units
        return flops_per_us(device, "tf32") / 3
    size = 4096 if precision == "fp64" else 8192
    if precision == "fp8":
        a, b = torch.randn(2, size, size, device=device).to(torch.float8_e4m3fn)
        one = torch.ones((), device=device)
        gemm = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return 2 * size**3 / median_microseconds({"mm": gemm}, device, rounds=3)["mm"]
    a, b = torch.randn(2, size, size, device=device, dtype=DTYPES[precision])
    with matmul_precision(precision):
        return 2 * size**3 / median_microseconds({"mm": lambda: a @ b.T}, device, rounds=3)["mm"]


def limit_us(device: torch.device, bytes_moved: float, flops: float, precision: str) -> float:
    return max(bytes_moved / copy_bytes_per_us(device), flops / flops_per_us(device, precision))


def check(name: str, case: Case) -> None:
    tolerance = case.tolerance or {"fp64": 1e-12, "fp32": 1e-4, "tf32": 5e-3}.get(case.precision, 2e-2)
    ours, reference = case.checked or (case.ours, next(iter(case.peers.values())))
    for actual, expected in zip(ours(), reference(), strict=True):
        error, scale = (actual - expected).abs().max().item(), expected.abs().max().item()
        if not error <= tolerance * scale:
            raise AssertionError(f"{name}: differs from PyTorch by {error:.3g}, in values up to {scale:.3g}")


def wait_for_compiled_kernels() -> None:
    """A run is too short for the casts to change over to them by themselves."""
    os.environ.setdefault("TILEWRIGHT_NVRTC", "wait")


def peak_extra_bytes(run: Run) -> int:
    """Beyond the inputs and what the call returns."""
    torch.cuda.reset_peak_memory_stats()
    results = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra


def as_replay(run: Run) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def measure(name: str, case: Case, device: torch.device, rounds: int, rest: bool) -> Row:
    with matmul_precision(case.precision):
        check(name, case)
        runs = {"ours": case.ours, **case.peers, **case.variants}
        calls = {who: as_replay(run) if case.in_graph else run for who, run in runs.items()}
        times = median_microseconds(calls, device, rounds, rest)
        row: Row = {"case": name, "shape": case.shape, "us": round(times.pop("ours"), 1)}
        if device.type == "cuda":
            row["limit_us"] = round(limit_us(device, case.bytes_moved, case.flops, case.precision), 1)
            row["peak_bytes"] = peak_extra_bytes(case.ours)
    row["peers"] = {peer: round(times[peer], 1) for peer in case.peers}
    return row | {"variants": {name: round(times[name], 1) for name in case.variants}} if case.variants else row


def fastest_peer(row: Row) -> tuple[str, float]:
    return min(row["peers"].items(), key=lambda peer: peer[1])
