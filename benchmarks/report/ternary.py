"""The tables of the two decode families."""

from collections.abc import Callable

from ..harness import Row
from .pages import ROOT, load, markdown, split_sweep, with_tables

PAGE = ROOT / "docs/ternary-performance.md"


def table(rows: list[Row], columns: dict[str, Callable[[Row], str]]) -> str:
    lines = [
        [row["case"].split("/", 1)[1].removeprefix("sweep-"), *(cell(row) for cell in columns.values())] for row in rows
    ]
    return markdown(["Case", *columns], lines)


def times(*names: str) -> dict[str, Callable[[Row], str]]:
    """A column for each of ours, the limit, peers and variants, empty where a row has no such time."""

    def column(name: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            known = {"tilewright": row["us"], "limit": row.get("limit_us"), **row["peers"], **row.get("variants", {})}
            return f"{known[name]:,.1f}" if known.get(name) else ""

        return cell

    return {f"`{name}`" if "." in name else name: column(name) for name in names}


def rendered_page() -> str:
    transforms, transform_sweep = split_sweep(load("h100", "hadamard"))
    products, product_sweep = split_sweep(load("h100", "ternary"))
    mat_vecs = [row for row in products if "tile 16" in row["variants"]]
    tiles = [name for name in mat_vecs[0]["variants"] if name.startswith("tile")]
    common = ("tilewright", "limit", "no dependent launch")
    tables = {
        "linear": table(products, times(*common, "unfused", "portable", "torch int4", "torch bf16")),
        "tiles": table(mat_vecs, {"Chosen": lambda row: row["shape"].split(", ")[1], **times(*tiles)}),
        "hadamard": table(transforms, times(*common, "unfused", "torch.compile", "PyTorch")),
        "sweep": table(
            product_sweep + transform_sweep, times("tilewright", "limit", "torch int4", "torch bf16", "PyTorch")
        ),
        "cpu": table(load("cpu", "ternary") + load("cpu", "hadamard"), times("tilewright", "torch bf16", "PyTorch")),
    }
    return with_tables(PAGE, tables)
