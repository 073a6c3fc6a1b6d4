"""The tables and the chart of the FP8 casts."""

from ..fp8 import ODD_SWEEP, SWEEP
from ..harness import Row
from .pages import ROOT, cpu_table, graph_table, load, markdown, split_sweep, with_tables

PAGE = ROOT / "docs/fp8-performance.md"
SWEPT = ["transpose", "cast_transpose"]


def swept(operation: str, sizes: list[int]) -> list[Row]:
    by_name = {row["case"]: row for row in load("h100", "fp8")}
    return [by_name[f"fp8/sweep-{operation}/{size}x{size}"] for size in sizes]


def sweep_table(sizes: list[int]) -> str:
    def cells(row: Row) -> list[str]:
        best = min(us for name, us in row["variants"].items() if name.startswith("candidate"))
        return [f"{row['us']:,.2f}", f"{row['us'] / row['limit_us']:.2f}", f"{row['us'] / best:.2f}"]

    header = ["Size", *(name for operation in SWEPT for name in (f"`{operation}`, us", "Over copy", "Over best"))]
    columns = zip(sizes, *(swept(operation, sizes) for operation in SWEPT), strict=True)
    return markdown(header, [[str(size), *(cell for row in rows for cell in cells(row))] for size, *rows in columns])


def rendered_page() -> str:
    tables = {
        "h100": graph_table(split_sweep(load("h100", "fp8"))[0], ["torch.compile", "PyTorch"]),
        "sweep": sweep_table(sorted(SWEEP + ODD_SWEEP)),
        "cpu": cpu_table(load("cpu", "fp8")),
    }
    return with_tables(PAGE, tables)


def draw_chart() -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[2, 1])
    for operation, above, below in zip(SWEPT, *grid, strict=True):
        rows = swept(operation, SWEEP)
        copies = [row["limit_us"] for row in rows]
        for label, times, style in [
            ("built-in", [row["variants"]["built-in"] for row in rows], "C0o-"),
            ("NVRTC", [row["variants"]["nvrtc"] for row in rows], "C1x:"),
            ("copy", copies, "k--"),
            ("PyTorch", [row["peers"]["PyTorch"] for row in rows], "C7s-"),
        ]:
            above.loglog(SWEEP, times, style, label=label, markersize=4)
            below.plot(SWEEP, [us / copy for us, copy in zip(times, copies, strict=True)], style, markersize=4)
        above.set(title=f"{operation}, {rows[0]['shape']}")
        below.set(xlabel="Rows and columns", ylim=(0.6, 1.3))
        below.set_xticks(SWEEP[::2], map(str, SWEEP[::2]))
        below.set_xticks([], minor=True)
    grid[0][0].set(ylabel="Microseconds")
    grid[1][0].set(ylabel="Time over the copy's")
    grid[0][0].legend(frameon=False)
    figure.savefig(ROOT / "docs/fp8.png", dpi=90)
