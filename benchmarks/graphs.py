"""Times memory-bound operators as calls in a CUDA graph, on more data than L2 holds."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tilewright._timing import median_microseconds, medians_in_turn

from . import harness
from .harness import Row, peak_extra_bytes

ROTATION_BYTES = 150 * 10**6
GRAPH_BYTES = 3 * 10**9  # about a millisecond, against which the gap between replays is small
Function = Callable[..., Sequence[Tensor]]
Setting = Callable[[], AbstractContextManager[Any]]


@dataclass
class GraphCase:
    inputs: Callable[[int], Sequence[Sequence[Any]]]  # makes the arguments of so many calls
    ours: Function
    peers: dict[str, Function]  # the first is the reference for checking
    bytes_moved: int
    shape: str
    differing_codes: float = 0  # the share of FP8 codes that may differ from the reference's
    variants: dict[str, Setting] = field(default_factory=dict)  # other settings to time ours under
    alternatives: dict[str, Function] = field(default_factory=dict)  # other ways to call ours
    roundings: int = 1  # of its largest value, by which a result may differ from the reference's
    precision: torch.dtype | None = None  # of those roundings, if not the result's own
    rotates: bool = True  # else every call has the same inputs
    most_calls: int = 256  # in one graph
    limit_us: Callable[[], float] | None = None  # in place of a timed copy


def environment(**variables: str) -> Setting:
    return partial(patch.dict, os.environ, variables)


def compiled(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


class GraphTimer:
    """Graphs in one memory pool, so that each contender writes to the same addresses."""

    def __init__(self, bytes_moved: int, rotates: bool = True, most_calls: int = 256) -> None:
        self.slots = max(2, -(-ROTATION_BYTES // bytes_moved)) if rotates else 1
        self.laps = max(1, min(GRAPH_BYTES // bytes_moved, most_calls) // self.slots)
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self.inputs: list[object] = []  # a graph does not keep its inputs alive

    def add(self, name: str, function: Function, inputs: Sequence[Sequence[Any]]) -> None:
        function(*inputs[0])
        self.inputs.append(inputs)
        self.graphs[name] = graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool)
            for _ in range(self.laps):
                kept = [function(*arguments) for arguments in inputs]  # or every call would reuse one output
                del kept
            graph.capture_end()

    def _seconds_per_call(self, graph: torch.cuda.CUDAGraph) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the host launches the next
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1000 / (self.slots * self.laps)

    def median_microseconds(self, rounds: int) -> dict[str, float]:
        timers = {name: partial(self._seconds_per_call, graph) for name, graph in self.graphs.items()}
        return medians_in_turn(timers, rounds)


def add_copies(timer: GraphTimer, bytes_moved: int, device: torch.device) -> list[str]:
    """Two ways to move the same bytes, of which each is the faster at some sizes. Returns their names."""
    sources = [(source,) for source in torch.randn(timer.slots, -(-bytes_moved // 512) * 64, device=device)]
    timer.add("clone", lambda source: [source.clone()], sources)
    timer.add("neg", lambda source: [-source], sources)
    return ["clone", "neg"]


def check(name: str, case: GraphCase, arguments: Sequence[Any]) -> None:
    reference = next(iter(case.peers.values()))
    for actual, expected in zip(case.ours(*arguments), reference(*arguments), strict=True):
        if actual.itemsize == 1:
            wrong = torch.count_nonzero(actual.view(torch.uint8) != expected.view(torch.uint8))
            good = wrong <= case.differing_codes * actual.numel()
        else:
            tolerance = case.roundings * torch.finfo(case.precision or actual.dtype).eps
            good = (actual - expected).abs().max() <= tolerance * expected.abs().max()
        if not good:
            raise AssertionError(f"{name}: a result of {actual.dtype} differs from PyTorch's")


def rounded(times: Mapping[str, float], names: Mapping[str, object]) -> dict[str, float]:
    return {name: round(times[name], 2) for name in names}


def measure(name: str, case: GraphCase, device: torch.device, rounds: int, rest: bool) -> Row:
    """A memory-bound kernel stays below the power limit, so the GPU never rests."""
    contenders = {"ours": case.ours, **case.peers}
    row: Row = {"case": name, "shape": case.shape}
    if device.type == "cpu":
        (arguments,) = case.inputs(1)
        check(name, case, arguments)
        calls = {who: partial(function, *arguments) for who, function in contenders.items()}
        times = median_microseconds(calls, device, rounds)
        return row | {"us": round(times["ours"], 2), "peers": rounded(times, case.peers)}

    torch.cuda.empty_cache()  # a capture cannot take memory back from the cache
    timer = GraphTimer(case.bytes_moved, case.rotates, case.most_calls)
    inputs = case.inputs(timer.slots)
    check(name, case, inputs[0])
    peak_bytes = peak_extra_bytes(lambda: list(case.ours(*inputs[0])))
    for who, function in (contenders | case.alternatives).items():
        timer.add(who, function, inputs)
    for variant, setting in case.variants.items():
        with setting():
            timer.add(variant, case.ours, inputs)
    copies = [] if case.limit_us else add_copies(timer, case.bytes_moved, device)
    times = timer.median_microseconds(rounds)
    limit_us = case.limit_us() if case.limit_us else min(times[copy] for copy in copies)
    row |= {"us": round(times["ours"], 2), "limit_us": round(limit_us, 2)}
    row |= {"peak_bytes": peak_bytes, "peers": rounded(times, case.peers)}
    variants = rounded(times, {**case.variants, **case.alternatives})
    return row | {"variants": variants} if variants else row


def measure_either(name: str, case: harness.Case | GraphCase, device: torch.device, rounds: int, rest: bool) -> Row:
    """For a family that has both kinds of case."""
    if isinstance(case, GraphCase):
        return measure(name, case, device, rounds, rest)
    return harness.measure(name, case, device, rounds, rest)
