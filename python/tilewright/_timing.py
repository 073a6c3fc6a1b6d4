"""Times eager calls, for `python -m tilewright` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]


def _seconds_per_call(call: Call, count: int, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(count):
        call()
    return (now() - start) / count


def median_microseconds(
    calls: Mapping[str, Call], device: torch.device, rounds: int = 7, batch_seconds: float = 0.01
) -> dict[str, float]:
    """Queues a batch of calls, waits once and divides. The contenders take turns, so that drift hits all alike."""
    counts = {}
    for name, call in calls.items():
        call()
        once = _seconds_per_call(call, 1, device)
        counts[name] = max(3 if device.type == "cuda" else 1, round(batch_seconds / once))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_seconds_per_call(call, counts[name], device))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in samples.items()}
