"""The tables and the chart of the grouped GEMM."""

from typing import Any

from ..harness import Row, fastest_peer
from .charts import Chart
from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep
from .tables import escaped, factor, markdown, microseconds, stated_table

PAGE = PERFORMANCE / "gemm.md"


def table(rows: list[Row]) -> str:
    on_gpu = "limit_us" in rows[0]
    lines = []
    for row in rows:
        peer, peer_us = fastest_peer(row)
        cells = [row["case"].removeprefix("gemm/"), microseconds(row["us"])]
        if on_gpu:
            cells += [f"{row['limit_us'] / row['us']:.0%}", f"{row['peak_bytes'] / 1e6:.0f}"]
        lines.append([*cells, microseconds(peer_us), factor(peer_us / row["us"]), escaped(peer)])
    limits = ["Of the limit", "Extra MB"] if on_gpu else []
    return markdown(["Case", "tilewright", *limits, "Peer", "Speed-up", "Fastest peer"], lines)


def sweep_table(rows: list[Row]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        width, column = row["case"].removeprefix("gemm/sweep-").split("/", 1)
        speed_up = fastest_peer(row)[1] / row["us"]
        cells.setdefault(width, {})[column] = f"{row['limit_us'] / row['us']:.0%}, {speed_up:.1f}x"
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    lines = [[width, *(line.get(column, "") for column in columns)] for width, line in cells.items()]
    return markdown(["K = N", *columns], lines)


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "gemm"))
    shapes = {row["case"].split("/")[1]: row["shape"] for row in workloads}
    blocks = {
        "shapes": markdown(["Workload", "Shape"], [list(item) for item in shapes.items()]),
        "hardware": hardware("h100", "gemm"),
        "h100": table(workloads),
        "stated": stated_table("gemm"),
        "sweep": sweep_table(sweep),
        "cpu_hardware": hardware("cpu", "gemm"),
        "cpu": table(load("cpu", "gemm")),
    }
    return filled(PAGE, blocks)


def draw(figure: Any, shares: dict[str, list[float]]) -> None:
    names, (ours, peers) = list(shares), zip(*shares.values(), strict=True)
    figure.set_size_inches(8, 0.19 * len(names) + 1)
    axes = figure.subplots()
    axes.barh(names, ours, label="tilewright", color="#4c8fd1")
    axes.scatter(peers, names, label="fastest peer in the run", color="black", s=14, zorder=2)
    axes.set(xlabel="Speed, as % of the H100's limit", ylim=(len(names), -1))
    axes.tick_params(axis="y", labelsize=8)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)


def chart() -> Chart:
    shares = {
        row["case"].removeprefix("gemm/"): [100 * row["limit_us"] / us for us in (row["us"], fastest_peer(row)[1])]
        for row in split_sweep(load("h100", "gemm"))[0]
    }
    return Chart(PERFORMANCE / "gemm.png", shares, draw)
