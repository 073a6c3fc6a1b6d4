"""The tables of PyTorch Geometric's layers."""

from ..harness import Row
from .pages import PERFORMANCE, filled
from .results import hardware, load
from .tables import factor, markdown

PAGE = PERFORMANCE / "pyg.md"
HEADER = ["Case", "Shape", "`enable()`, ms", "PyG, ms", "Speed-up"]


def times(row: Row) -> list[str]:
    ours, peer = row["us"], row["peers"]["PyG"]
    name = row["case"].removeprefix("pyg/")
    return [name, row["shape"], f"{ours / 1000:,.1f}", f"{peer / 1000:,.1f}", factor(peer / ours)]


def times_and_memory(row: Row) -> list[str]:
    return [*times(row), *(f"{row[key] / 1e6:,.0f}" for key in ("peak_bytes", "peer_peak_bytes"))]


def rendered_page() -> str:
    blocks = {
        "hardware": hardware("h100", "pyg"),
        "h100": markdown([*HEADER, "Peak MB", "Peak MB, PyG"], list(map(times_and_memory, load("h100", "pyg")))),
        "cpu_hardware": hardware("cpu", "pyg"),
        "cpu": markdown(HEADER, list(map(times, load("cpu", "pyg")))),
    }
    return filled(PAGE, blocks)
