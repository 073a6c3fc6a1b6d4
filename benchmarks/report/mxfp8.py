"""The tables of the MXFP8 casts."""

from .pages import PERFORMANCE, filled
from .results import hardware, load, split_sweep, square_sweep
from .tables import cast_table, cpu_table, markdown, stated_table

PAGE = PERFORMANCE / "mxfp8.md"


def sweep_table() -> str:
    sweep = square_sweep("mxfp8")

    def cells(size: int) -> list[str]:
        rows = (by_size[size] for by_size in sweep.values())
        return [str(size), *(f"{row['us']:.1f} ({row['us'] / row['limit_us']:.2f})" for row in rows)]

    return markdown(["Size", *sweep], list(map(cells, sweep["rows"])))


def rendered_page() -> str:
    blocks = {
        "hardware": hardware("h100", "mxfp8"),
        "h100": cast_table(split_sweep(load("h100", "mxfp8"))[0]),
        "stated": stated_table("mxfp8"),
        "sweep": sweep_table(),
        "cpu_hardware": hardware("cpu", "mxfp8"),
        "cpu": cpu_table(load("cpu", "mxfp8")),
    }
    return filled(PAGE, blocks)
