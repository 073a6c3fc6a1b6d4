"""Times eager calls, for `python -m tilewright` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

Call = Callable[[], object]
BATCH_SECONDS = 0.01
REST_SECONDS = 0.04


def _cpu_batch(call: Call) -> float:
    start, count, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < BATCH_SECONDS:
        call()
        count += 1
        elapsed = time.perf_counter() - start
    return elapsed / count


def _gpu_batch(call: Call, count: int, rest_seconds: float = 0) -> float:
    # Only the GPU rests. The host stays busy, as it is in training.
    rested = time.perf_counter() + rest_seconds
    while time.perf_counter() < rested:
        pass
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(max(1, count // 2)):  # warms the host and fills the queue
        call()
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / count


def _batch_timer(call: Call, device: torch.device, rest: bool) -> Callable[[], float]:
    if device.type == "cpu":
        return partial(_cpu_batch, call)
    count = 2
    for _ in range(3):  # each estimate is taken over a better batch than the last
        count = max(1, round(BATCH_SECONDS / _gpu_batch(call, count)))
    return partial(_gpu_batch, call, count, REST_SECONDS if rest else 0)


def medians_in_turn(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """In microseconds, from timers that return seconds. They take turns, so that drift hits all alike."""
    samples = zip(*([timer() for timer in timers.values()] for _ in range(rounds)), strict=True)
    return {name: 1e6 * statistics.median(seconds) for name, seconds in zip(timers, samples, strict=True)}


def median_microseconds(
    calls: Mapping[str, Call], device: torch.device, rounds: int = 7, rest: bool = True
) -> dict[str, float]:
    """Queues a batch of calls, waits once and divides. The contenders take turns.

    With `rest` a GPU idles before each batch, so that none pays for the power that the one before it drew.
    """
    return medians_in_turn({name: _batch_timer(call, device, rest) for name, call in calls.items()}, rounds)
