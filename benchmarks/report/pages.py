"""What the families' pages share."""

import json
import re
from pathlib import Path

from ..harness import Row

ROOT = Path(__file__).parents[2]


def load(machine: str, family: str) -> list[Row]:
    return json.loads((ROOT / "benchmarks/results" / machine / f"{family}.json").read_text())["results"]


def split_sweep(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    sweep = [row for row in rows if "/sweep-" in row["case"]]
    return [row for row in rows if row not in sweep], sweep


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *lines])


def graph_table(rows: list[Row], peers: list[str]) -> str:
    def cells(row: Row) -> list[str]:
        times = [row["us"], row["limit_us"], *(row["peers"][peer] for peer in peers)]
        return [row["case"].split("/", 1)[1], *(f"{us:,.1f}" for us in times), f"{row['peak_bytes'] / 1e6:.1f}"]

    names = [f"`{peer}`" if "." in peer else peer for peer in peers]
    return markdown(["Case", "tilewright", "Copy", *names, "Extra MB"], list(map(cells, rows)))


def cpu_table(rows: list[Row], peer: str = "PyTorch") -> str:
    """A case's name leaves out its size, which is the same for all, and keeps its pass."""

    def cells(row: Row) -> list[str]:
        _, name, *rest = row["case"].split("/")
        passes = [part for part in rest if part in ("fwd", "bwd")]
        return [" ".join([name, *passes]), f"{row['us'] / 1000:.1f}", f"{row['peers'][peer] / 1000:.1f}"]

    return markdown(["Operation", "tilewright, ms", f"{peer}, ms"], list(map(cells, rows)))


def with_tables(page: Path, tables: dict[str, str]) -> str:
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + tables[found[2]] + found[3],
        page.read_text(),
        flags=re.S,
    )
