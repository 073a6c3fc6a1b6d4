"""The tables of what batch invariance costs."""

from .pages import PERFORMANCE, filled
from .results import hardware, load
from .tables import Columns, case_table, factor, times

PAGE = PERFORMANCE / "invariance.md"


def rendered_page() -> str:
    rows = load("h100", "invariance")
    attention = [row for row in rows if "/attention/" in row["case"]]
    columns: Columns = {
        "Under the switch": times("tilewright")["tilewright"],
        **times("default"),
        "Speed-up": lambda row: factor(row["peers"]["default"] / row["us"]),
    }
    blocks = {
        "hardware": hardware("h100", "invariance"),
        "models": case_table([row for row in rows if row not in attention], columns | times("switch off")),
        "attention": case_table(attention, columns),
    }
    return filled(PAGE, blocks)
