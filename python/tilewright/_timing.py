"""Times eager calls, for `python -m tilewright` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]
BATCH_SECONDS = 0.01
REST_SECONDS = 0.04


def _seconds_per_call(call: Call, count: int, device: torch.device) -> float:
    if device.type == "cpu":
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # fills the queue, so that the batch does not begin on an idle GPU
    start.record()
    for _ in range(count):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1000 / count


def median_microseconds(
    calls: Mapping[str, Call], device: torch.device, rounds: int = 7, rest: bool = True
) -> dict[str, float]:
    """Queues a batch of calls, waits once and divides. The contenders take turns, so that drift hits all alike.

    With `rest` a GPU idles before each batch, so that none pays for the power that the one before it drew.
    """
    estimates = {}
    for name, call in calls.items():
        call()
        estimates[name] = _seconds_per_call(call, 2 if device.type == "cuda" else 1, device)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if rest and device.type == "cuda":
                time.sleep(REST_SECONDS)
            count = max(1, round(BATCH_SECONDS / estimates[name]))
            samples[name].append(_seconds_per_call(call, count, device))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in samples.items()}
