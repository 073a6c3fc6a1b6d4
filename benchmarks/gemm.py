"""segment_matmul on graph and MoE workloads, a sweep between them, grouped_matmul and linear."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tilewright import grouped_matmul, linear, segment_matmul

from . import harness
from .graphs import GraphCase
from .harness import DTYPES, Case, Run, log_normal_sizes


@dataclass(frozen=True)
class Workload:
    groups: int
    rows: int
    sigma: float
    k: int
    n: int

    def sizes(self) -> Tensor:
        return log_normal_sizes(self.groups, self.rows, self.sigma)


# Group and row counts of public data sets. The segments' sizes are log-normal, not the data sets' own.
GRAPHS = {
    "aifb": Workload(90, 58_086, 1.5, 64, 64),
    "fb15k": Workload(474, 544_230, 1.5, 128, 128),
    "bgs64": Workload(206, 1_832_398, 2.5, 64, 64),
    "bgs128": Workload(206, 1_832_398, 2.5, 128, 128),
    "wikikg2": Workload(1070, 4_000_000, 2.5, 32, 32),
    "mag": Workload(4, 1_939_743, 1.5, 256, 256),
}
EXPERTS = {
    "qwen3-up": Workload(128, 65_536, 0.3, 2048, 1536),
    "qwen3-down": Workload(128, 65_536, 0.3, 768, 2048),
    "mixtral-up": Workload(8, 16_384, 0.3, 4096, 28_672),
    "dsv3-up": Workload(32, 32_768, 0.3, 7168, 4096),
}
# Widths that are no multiple of 16 bytes, as data sets have them.
REAL_WIDTHS = {
    "classifier/bf16": Workload(4, 1_939_743, 1, 128, 349),
    "products/fp32": Workload(8, 2_449_029, 1, 100, 47),
    "glove/bf16": Workload(32, 400_000, 1, 300, 300),
    "rgcn-500/bf16": Workload(22, 200_000, 1, 500, 500),
    "words/bf16": Workload(4, 100_000, 1, 1433, 64),
}
FLOAT64 = Workload(16, 65_536, 1, 256, 256)
# M, K and N of each GEMM.
LISTS = {
    "large": [(4096, 4096, 4096)] * 8,
    "medium": [(512 + 64 * index, 1024, 1024) for index in range(32)],
    "tall": [(200_000, 256, 256), (50_000, 768, 256), (8000, 128, 256), (700_000, 128, 256)],
}
# N, K and the rows.
DENSE = [(4096, 4096, 1), (4096, 4096, 128), (4096, 4096, 1024), (4096, 12288, 16), (24576, 4096, 16)]
DECODE = Workload(128, 512, 0.3, 2048, 1536)
SWEEP = {
    f"sweep-{width}": Workload(64, 2**26 // width, 1.0, width, width)
    for width in (16, 48, 96, 100, 160, 192, 320, 512, 1024)
}


def segment_case(workload: Workload, precision: str, train: bool, device: torch.device) -> Case:
    groups, rows, k, n = workload.groups, workload.rows, workload.k, workload.n
    randn = partial(torch.randn, device=device, dtype=DTYPES[precision])
    inputs, other = randn(rows, k, requires_grad=train), randn(groups, k, n, requires_grad=train)
    grad = randn(rows if train else 0, n)
    sizes = workload.sizes().tolist()
    ptr = torch.tensor([0, *sizes], device=device).cumsum(0)

    def step(gemm: Callable[[], Tensor]) -> Run:
        def run() -> list[Tensor]:
            out = gemm()
            return [out, *torch.autograd.grad(out, (inputs, other), grad)] if train else [out]

        return run

    @torch.no_grad()
    def loop() -> list[Tensor]:
        """The fastest form of the loop: no autograd, and every GEMM written in place."""
        out, segments = inputs.new_empty(rows, n), inputs.split(sizes)
        for x, weight, y in zip(segments, other, out.split(sizes), strict=True):
            torch.mm(x, weight, out=y)
        if not train:
            return [out]
        grad_inputs, grad_other = torch.empty_like(inputs), torch.empty_like(other)
        parts = zip(segments, other, grad.split(sizes), grad_inputs.split(sizes), grad_other, strict=True)
        for x, weight, dy, dx, dw in parts:
            torch.mm(dy, weight.T, out=dx)
            torch.mm(x.T, dy, out=dw)
        return [out, grad_inputs, grad_other]

    peers: dict[str, Run] = {"torch.mm loop": loop}
    if device.type == "cuda" and precision == "bf16" and groups < 1024 and k % 8 == 0 and n % 8 == 0:
        ends = ptr[1:].int()
        peers["torch._grouped_mm"] = step(lambda: torch._grouped_mm(inputs, other, ends))
    if precision in ("fp32", "tf32") and importlib.util.find_spec("pyg_lib"):
        pyg_ops = importlib.import_module("pyg_lib").ops
        peers["pyg-lib"] = step(lambda: pyg_ops.segment_matmul(inputs, ptr, other))

    # A training step at best moves each activation's bytes 2.5 times: it reads the output gradient once.
    forward_bytes = (rows * (k + n) + other.numel()) * inputs.element_size()
    return Case(
        ours=step(lambda: segment_matmul(inputs, ptr, other)),
        peers=peers,
        precision=precision,
        bytes_moved=forward_bytes * 5 // 2 if train else forward_bytes,
        flops=(6 if train else 2) * rows * k * n,
        shape=f"G={groups} M={rows} sigma={workload.sigma} K={k} N={n}",
        in_graph=precision == "fp64",
    )


def list_case(
    sizes: list[tuple[int, int, int]], precision: str, shape: str, in_graph: bool, device: torch.device
) -> Case:
    randn = partial(torch.randn, device=device, dtype=DTYPES[precision])
    inputs, others = [randn(m, k) for m, k, _ in sizes], [randn(k, n) for _, k, n in sizes]
    return Case(
        ours=lambda: grouped_matmul(inputs, others),
        peers={"torch.mm loop": lambda: list(map(torch.mm, inputs, others))},
        precision=precision,
        bytes_moved=sum(m * k + k * n + m * n for m, k, n in sizes) * DTYPES[precision].itemsize,
        flops=sum(2 * m * k * n for m, k, n in sizes),
        shape=shape,
        in_graph=in_graph,
    )


def dense_case(n: int, k: int, rows: int, device: torch.device) -> GraphCase:
    randn = partial(torch.randn, device=device, dtype=torch.bfloat16)
    bytes_moved, flops = 2 * (n * k + rows * (n + k)), 2 * rows * n * k
    return GraphCase(
        inputs=lambda count: [(randn(rows, k), randn(n, k)) for _ in range(count)],
        ours=lambda x, weight: [linear(x, weight)],
        peers={"torch linear": lambda x, weight: [torch.nn.functional.linear(x, weight)]},
        bytes_moved=bytes_moved,
        shape="linear, N x K / rows, bf16",
        roundings=2,
        most_calls=10**12 // flops,
        limit_us=partial(harness.limit_us, device, bytes_moved, flops, "bf16"),
    )


def gpu_cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | GraphCase]]]:
    yield "gemm/qwen3-decode/bf16/fwd", partial(segment_case, DECODE, "bf16", False, device)
    for name, workload in (REAL_WIDTHS | {"float64/fp64": FLOAT64}).items():
        for mode in ("fwd", "train"):
            yield (
                f"gemm/{name}/{mode}",
                partial(segment_case, workload, name.partition("/")[2], mode == "train", device),
            )
    for name, sizes in LISTS.items():
        ends = ("x".join(map(str, sizes[index])) for index in (0, -1))
        shape = f"{len(sizes)} matrices, MxKxN from {' to '.join(ends)}"
        yield f"gemm/list-{name}/bf16/fwd", partial(list_case, sizes, "bf16", shape, True, device)
    for n, k, rows in DENSE:
        yield f"gemm/dense/{n}x{k}/{rows}", partial(dense_case, n, k, rows, device)


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | GraphCase]]]:
    """Names, each with a function that makes its tensors. The CPU has no TF32, and runs the graphs alone."""
    tables = [(GRAPHS, ["fp32", "bf16"])]
    if device.type == "cuda":
        tables = [(GRAPHS, ["fp32", "tf32", "bf16"]), (EXPERTS, ["bf16"]), (SWEEP, ["fp32", "tf32", "bf16"])]
    for table, precisions in tables:
        for name, workload in table.items():
            for precision in precisions:
                for mode in ("fwd", "train"):
                    make = partial(segment_case, workload, precision, mode == "train", device)
                    yield f"gemm/{name}/{precision}/{mode}", make
    if device.type == "cuda":
        yield from gpu_cases(device)
    small = [(200 + 37 * index, 32 + 8 * (index % 9), 64) for index in range(64)]
    yield (
        "gemm/grouped-64/fp32/fwd",
        partial(list_case, small, "fp32", "64 matrices, M=200+37i K=32+8(i mod 9) N=64", False, device),
    )
