"""The tables and the chart of the grouped GEMM."""

from ..harness import Row, fastest_peer
from .pages import ROOT, load, markdown, split_sweep, with_tables

PAGE = ROOT / "docs/gemm-performance.md"


def table(rows: list[Row]) -> str:
    on_gpu = "limit_us" in rows[0]
    lines = []
    for row in rows:
        peer, peer_us = fastest_peer(row)
        cells = [row["case"].removeprefix("gemm/"), f"{row['us']:,.0f}"]
        if on_gpu:
            cells += [f"{row['limit_us'] / row['us']:.0%}", f"{row['peak_bytes'] / 1e6:.0f}"]
        lines.append([*cells, f"{peer_us:,.0f}", f"{peer_us / row['us']:.2f}x", f"`{peer}`"])
    limits = ["Of the limit", "Extra MB"] if on_gpu else []
    return markdown(["Case", "us", *limits, "Peer us", "Speed-up", "Fastest peer"], lines)


def sweep_table(rows: list[Row]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        width, column = row["case"].removeprefix("gemm/sweep-").split("/", 1)
        speed_up = fastest_peer(row)[1] / row["us"]
        cells.setdefault(width, {})[column] = f"{row['limit_us'] / row['us']:.0%}, {speed_up:.1f}x"
    columns = list(next(iter(cells.values())))
    return markdown(["K = N", *columns], [[width, *line.values()] for width, line in cells.items()])


def rendered_page() -> str:
    workloads, sweep = split_sweep(load("h100", "gemm"))
    shapes = {row["case"].split("/")[1]: row["shape"] for row in workloads}
    tables = {
        "shapes": markdown(["Workload", "Shape"], [list(item) for item in shapes.items()]),
        "h100": table(workloads),
        "sweep": sweep_table(sweep),
        "cpu": table(load("cpu", "gemm")),
    }
    return with_tables(PAGE, tables)


def draw_chart() -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    rows, _ = split_sweep(load("h100", "gemm"))
    names = [row["case"].removeprefix("gemm/") for row in rows]
    figure = Figure(figsize=(8, 0.19 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [100 * row["limit_us"] / row["us"] for row in rows], label="tilewright", color="#4c8fd1")
    peers = [100 * row["limit_us"] / fastest_peer(row)[1] for row in rows]
    axes.scatter(peers, names, label="fastest peer in the run", color="black", s=14, zorder=2)
    axes.set(xlabel="Speed, as % of the H100's limit", ylim=(len(rows), -1))
    axes.tick_params(axis="y", labelsize=8)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/gemm.png", dpi=100)
