"""The tables of what the examples printed."""

import csv

from .pages import PERFORMANCE, filled
from .results import RESULTS
from .tables import markdown

PAGE = PERFORMANCE / "examples.md"


def rendered_page() -> str:
    tables = {path.stem: list(csv.reader(path.read_text().splitlines())) for path in RESULTS.glob("examples/*.csv")}
    return filled(PAGE, {name: markdown(header, lines) for name, (header, *lines) in tables.items()})
