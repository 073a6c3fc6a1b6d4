"""The tables of PyTorch Geometric's layers."""

from ..harness import Row
from .pages import ROOT, load, markdown, with_tables

PAGE = ROOT / "docs/pyg-performance.md"
HEADER = ["Case", "Shape", "`enable()`, ms", "PyG, ms", "Speed-up"]


def times(row: Row) -> list[str]:
    ours, peer = row["us"], row["peers"]["PyG"]
    name = row["case"].removeprefix("pyg/")
    return [name, row["shape"], f"{ours / 1000:,.1f}", f"{peer / 1000:,.1f}", f"{peer / ours:.1f}"]


def times_and_memory(row: Row) -> list[str]:
    return [*times(row), *(f"{row[key] / 1e6:,.0f}" for key in ("peak_bytes", "peer_peak_bytes"))]


def rendered_page() -> str:
    tables = {
        "h100": markdown([*HEADER, "Peak MB", "Peak MB, PyG"], list(map(times_and_memory, load("h100", "pyg")))),
        "cpu": markdown(HEADER, list(map(times, load("cpu", "pyg")))),
    }
    return with_tables(PAGE, tables)
