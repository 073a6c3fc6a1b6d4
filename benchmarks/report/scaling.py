"""The tables of the host's time, the cliffs, and the growth at ten times a size."""

from ..harness import Row
from ..sweeps.verdicts import cliffs, growth
from .pages import PERFORMANCE, filled
from .results import hardware, read
from .tables import escaped, factor, markdown, microseconds

PAGE = PERFORMANCE / "scaling.md"


def cliff_table(axes: dict[str, list[Row]]) -> str:
    def described(point: Row) -> str:
        return f"{point['size']}: {microseconds(point['us'])}"

    found = {name: list(cliffs(points)) for name, points in axes.items()}
    lines = []
    for name, steps in found.items():
        if steps:
            slow, fast, ratio = max(steps, key=lambda step: step[2])
            lines.append([escaped(name), str(len(steps)), described(slow), described(fast), factor(ratio)])
    sizes = sum(len({point["size"] for point in points}) for points in axes.values())
    summary = f"Of {sizes} sizes on {len(axes)} axes, {sum(map(len, found.values()))} are cliffs.\n\n"
    return summary + markdown(["Axis", "Cliffs", "The worst, size: us", "Its neighbour", "Ratio"], lines)


def growth_table(axes: dict[str, list[Row]]) -> str:
    lines = []
    for name, (small, large) in axes.items():
        time, memory, good = growth(small, large)
        needed = factor(large["limit_us"] / small["limit_us"])
        lines.append([escaped(name), str(small["size"]), factor(time), needed, factor(memory), "yes" if good else "no"])
    return markdown(["Axis", "From", "Time", "Limit", "Memory", "Within bounds"], lines)


def rendered_page() -> str:
    sweeps, host = read("h100", "sweeps"), read("h100", "host-time")["us"]
    blocks = {
        "hardware": hardware("h100", "sweeps", "host-time"),
        "host": markdown(
            ["Call", "Microseconds", "Over torch.add"],
            [[escaped(name), microseconds(us), factor(us / host["torch.add"])] for name, us in host.items()],
        ),
        "cliffs": cliff_table(sweeps["fine"]),
        "growth": growth_table(sweeps["tenfold"]),
    }
    return filled(PAGE, blocks)
