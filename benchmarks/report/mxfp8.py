"""The tables of the MXFP8 casts."""

from ..mxfp8 import SWEEP, UNFUSED
from .pages import ROOT, cpu_table, graph_table, load, markdown, split_sweep, with_tables

PAGE = ROOT / "docs/mxfp8-performance.md"


def sweep_table() -> str:
    by_name = {row["case"]: row for row in load("h100", "mxfp8")}

    def cells(size: int) -> list[str]:
        rows = (by_name[f"mxfp8/sweep-{name}/{size}x{size}"] for name in UNFUSED)
        return [str(size), *(f"{row['us']:.1f} ({row['us'] / row['limit_us']:.2f})" for row in rows)]

    return markdown(["Size", *UNFUSED], list(map(cells, SWEEP)))


def rendered_page() -> str:
    tables = {
        "h100": graph_table(split_sweep(load("h100", "mxfp8"))[0], ["torchao compiled", "torch.compile", "PyTorch"]),
        "sweep": sweep_table(),
        "cpu": cpu_table(load("cpu", "mxfp8")),
    }
    return with_tables(PAGE, tables)
