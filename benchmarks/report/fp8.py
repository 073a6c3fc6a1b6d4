"""The tables and the chart of the FP8 casts."""

from typing import Any

from ..harness import Row
from .charts import Chart
from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep, square_sweep
from .tables import cast_table, cpu_table, markdown, stated_table

PAGE = PERFORMANCE / "fp8.md"
SWEPT = ["transpose", "cast_transpose"]


def sweep_table() -> str:
    def cells(row: Row) -> list[str]:
        best = min(us for name, us in row["variants"].items() if name.startswith("candidate"))
        return [f"{row['us']:,.2f}", f"{row['us'] / row['limit_us']:.2f}", f"{row['us'] / best:.2f}"]

    sweep = square_sweep("fp8")
    header = ["Size", *(name for operation in SWEPT for name in (f"`{operation}`, us", "Over copy", "Over best"))]
    lines = [
        [str(size), *(cell for operation in SWEPT for cell in cells(sweep[operation][size]))]
        for size in sweep[SWEPT[0]]
    ]
    return markdown(header, lines)


def rendered_page() -> str:
    blocks = {
        "hardware": hardware("h100", "fp8"),
        "h100": cast_table(split_sweep(load("h100", "fp8"))[0]),
        "stated": stated_table("fp8"),
        "sweep": sweep_table(),
        "cpu_hardware": hardware("cpu", "fp8"),
        "cpu": cpu_table(load("cpu", "fp8")),
    }
    return filled(PAGE, blocks)


def draw(figure: Any, sweep: dict[str, dict[int, Row]]) -> None:
    figure.set_size_inches(9, 5.8)
    grid = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[2, 1])
    for (operation, by_size), above, below in zip(sweep.items(), *grid, strict=True):
        sizes, rows = list(by_size), list(by_size.values())
        copies = [row["limit_us"] for row in rows]
        for label, times, style in [
            ("built-in", [row["variants"]["built-in"] for row in rows], "C0o-"),
            ("NVRTC", [row["variants"]["nvrtc"] for row in rows], "C1x:"),
            ("copy", copies, "k--"),
        ]:
            above.loglog(sizes, times, style, label=label, markersize=4)
            below.plot(sizes, [us / copy for us, copy in zip(times, copies, strict=True)], style, markersize=4)
        above.loglog(sizes, [row["peers"]["PyTorch"] for row in rows], "C7s-", label="PyTorch", markersize=4)
        above.set(title=f"{operation}, {rows[0]['shape']}")
        below.set(xlabel="Rows and columns")
        below.set_xticks(sizes[::2], map(str, sizes[::2]), fontsize=8)
        below.set_xticks([], minor=True)
    grid[0][0].set(ylabel="Microseconds")
    grid[1][0].set(ylabel="Time over the copy's")
    grid[0][0].legend(frameon=False)


def chart() -> Chart:
    sweep = square_sweep("fp8")
    aligned = {name: {size: row for size, row in sweep[name].items() if size % 64 == 0} for name in SWEPT}
    return Chart(PERFORMANCE / "fp8.png", aligned, draw)
