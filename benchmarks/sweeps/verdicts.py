"""What counts as a cliff, and as growing too fast."""

from collections.abc import Iterator
from itertools import pairwise

from ..harness import Row

CLIFF = 1.5
GROWTH_ALLOWANCE = 1.1
# Added to each limit. Without it the smallest sizes, which all take a launch's time, would look like a cliff each.
LAUNCH_US = 3


def slowness(point: Row) -> float:
    return point["us"] / (point["limit_us"] + LAUNCH_US)


def cliffs(points: list[Row]) -> Iterator[tuple[Row, Row, float]]:
    """Each point that is over CLIFF times as far from its limit as a neighbour, with that neighbour and the ratio."""
    found = set()
    for pair in pairwise(points):
        fast, slow = sorted(pair, key=slowness)
        if (ratio := slowness(slow) / slowness(fast)) > CLIFF and slow["size"] not in found:
            found.add(slow["size"])
            yield slow, fast, ratio


def growth(small: Row, large: Row) -> tuple[float, float, bool]:
    """The factors of time and of peak memory, and whether ten times the size, or its arithmetic, needs as much."""
    time, memory, needed = (large[key] / small[key] for key in ("us", "peak_bytes", "limit_us"))
    return time, memory, time <= GROWTH_ALLOWANCE * max(needed, 10) and memory <= GROWTH_ALLOWANCE * 10
