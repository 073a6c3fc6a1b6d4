"""The FP8 casts on the shapes of training, and a sweep over square sizes that times every candidate kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright import _plain
from tilewright._explain import cast_candidates, overridden

from .graphs import Function, GraphCase, Setting, compiled, environment

E4M3 = torch.float8_e4m3fn


def with_amax(results: Sequence[Tensor], x: Tensor, amax: Tensor) -> list[Tensor]:
    return [*results, torch.maximum(amax, x.abs().amax().float())]


def plain_dbias(grad: Tensor, scale: Tensor) -> list[Tensor]:
    return [*_plain.cast_transpose(grad, scale), grad.sum(0)]


def plain_dgelu_dbias(grad: Tensor, x: Tensor, scale: Tensor) -> list[Tensor]:
    data, data_t, sums = plain_dbias(torch.ops.aten.gelu_backward(grad.float(), x.float(), approximate="tanh"), scale)
    return [data, data_t, sums.to(grad.dtype)]


@dataclass(frozen=True)
class Operation:
    arguments: str  # of both functions, among x, data, scale and amax
    bytes_per_element: float
    ours: Function
    plain: Function
    differing_codes: float = 0


OPERATIONS = {
    "cast_transpose": Operation(
        "x scale amax",
        4,
        lambda x, scale, amax: [*tw.fp8_cast_transpose(x, scale, amax=amax), amax],
        lambda x, scale, amax: with_amax(_plain.cast_transpose(x, scale), x, amax),
    ),
    "cast": Operation("x scale", 3, lambda x, scale: [tw.fp8_cast(x, scale)], _plain.cast),
    "transpose": Operation("data", 2, lambda data: [tw.transpose(data)], _plain.transpose),
    "blockwise": Operation("x", 3 + 4 / 128, tw.fp8_quantize_blockwise, _plain.blockwise),
    "blockwise_both": Operation(
        "x",
        4 + 8 / 128,
        tw.fp8_quantize_blockwise_both,
        lambda x: _plain.blockwise(x) + _plain.blockwise(x.T.contiguous()),
    ),
    "cast_transpose_dbias": Operation("x scale", 4, tw.fp8_cast_transpose_dbias, plain_dbias),
    "cast_transpose_dgelu_dbias": Operation(
        "x x scale",
        6,
        lambda grad, x, scale: tw.fp8_cast_transpose_dact_dbias(grad, x, "gelu_tanh", scale),
        plain_dgelu_dbias,
        differing_codes=1e-3,  # the derivatives differ in their last bits
    ),
}
LARGE = [(4096, 4096), (8192, 8192)]
SHAPES = {
    "cast_transpose": [(1024, 1024), (2048, 2048), *LARGE, (16384, 7168), (8200, 8200), (4099, 4096), (1481, 677)],
    **dict.fromkeys(["cast", "transpose", "blockwise", "cast_transpose_dbias"], LARGE),
    **dict.fromkeys(["cast_transpose_dgelu_dbias", "blockwise_both"], LARGE[1:]),
}
SWEEP = sorted([2**power for power in range(7, 16)] + [3 * 2**power for power in range(6, 14)])
ODD_SWEEP = [2**power + 1 for power in range(10, 15)]


def make_inputs(names: str, shape: tuple[int, int], device: torch.device, count: int) -> list[tuple[Any, ...]]:
    def column(name: str) -> Sequence[Tensor]:
        if name in ("scale", "amax"):
            return list(torch.full([count, 1], 100.0 if name == "scale" else 0.0, device=device))
        values = (torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(count))
        return [x.to(E4M3) if name == "data" else x for x in values]

    return list(zip(*map(column, names.split()), strict=True))


def plain_case(name: str, shape: tuple[int, int], device: torch.device) -> GraphCase:
    operation = OPERATIONS[name]
    return GraphCase(
        inputs=partial(make_inputs, operation.arguments, shape, device),
        ours=operation.ours,
        peers={"PyTorch": operation.plain},
        bytes_moved=round(operation.bytes_per_element * shape[0] * shape[1]),
        shape="E4M3" if name == "transpose" else "bf16 to E4M3" + " with amax" * ("amax" in operation.arguments),
        differing_codes=operation.differing_codes,
    )


def training_case(name: str, shape: tuple[int, int], device: torch.device) -> GraphCase:
    torch.compiler.reset()
    case = plain_case(name, shape, device)
    return replace(case, peers=case.peers | {"torch.compile": compiled(case.peers["PyTorch"])})


def multi_case(device: torch.device) -> GraphCase:
    tensors, shape = 64, (1024, 1024)

    def inputs(count: int) -> list[tuple[Any, ...]]:
        return [
            tuple(map(list, zip(*make_inputs("x scale", shape, device, tensors), strict=True))) for _ in range(count)
        ]

    def ours(xs: list[Tensor], scales: list[Tensor]) -> list[Tensor]:
        return [data for pair in zip(*tw.fp8_multi_cast_transpose(xs, scales), strict=True) for data in pair]

    def loop(function: Function) -> Function:
        return lambda xs, scales: [data for pair in map(function, xs, scales) for data in pair]

    torch.compiler.reset()
    peers = {"PyTorch": loop(_plain.cast_transpose), "torch.compile": loop(compiled(_plain.cast_transpose))}
    return GraphCase(inputs, ours, peers, 4 * tensors * shape[0] * shape[1], "bf16 to E4M3, 64 tensors of 1024x1024")


def sweep_case(name: str, size: int, device: torch.device) -> GraphCase:
    x = torch.empty(size, size, device=device, dtype=E4M3 if name == "transpose" else torch.bfloat16)
    candidates = (
        cast_candidates(name, x)
        if name == "transpose"
        else cast_candidates(f"fp8_{name}", x, x.new_empty(1, dtype=torch.float32))
    )
    variants: dict[str, Setting] = {"built-in": environment(TILEWRIGHT_NVRTC="never")}
    if torch.version.hip is None:
        variants["nvrtc"] = environment(TILEWRIGHT_NVRTC="always")
    for index, choice in enumerate(candidates):
        variants[f"candidate {index}, {choice.name} {choice.tile}{' halo' * choice.halo}"] = partial(
            overridden, fp8_candidate=index
        )
    return replace(plain_case(name, (size, size), device), variants=variants)


def cases(device: torch.device) -> Iterator[tuple[str, Callable[[], GraphCase]]]:
    """Names, each with a function that makes the case. The CPU runs each operation once, at a modest size."""
    if device.type == "cpu":
        for name in OPERATIONS:
            yield f"fp8/{name}/2048x2048", partial(plain_case, name, (2048, 2048), device)
        return
    for name, shapes in SHAPES.items():
        for rows, cols in shapes:
            yield f"fp8/{name}/{rows}x{cols}", partial(training_case, name, (rows, cols), device)
    yield "fp8/multi_cast_transpose/8192x8192", partial(multi_case, device)
    for name in ("transpose", "cast_transpose"):
        for size in SWEEP + ODD_SWEEP:
            yield f"fp8/sweep-{name}/{size}x{size}", partial(sweep_case, name, size, device)
