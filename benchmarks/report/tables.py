"""The kinds of table that several pages have."""

from collections.abc import Callable

from ..harness import Row
from .results import Comparison, comparisons

Columns = dict[str, Callable[[Row], str]]
MEMORY: Columns = {"Extra MB": lambda row: f"{row['peak_bytes'] / 1e6:.1f}"}


def markdown(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *lines])


def microseconds(us: float) -> str:
    return f"{us:,.1f}" if us < 1000 else f"{us:,.0f}"


def factor(ratio: float) -> str:
    """Three digits, so that a narrow loss does not read as a draw."""
    return f"{ratio:.{sum(ratio < bound for bound in (1, 10, 100))}f}x"


def escaped(peer: str) -> str:
    return peer.replace("_", r"\_")


def case_table(rows: list[Row], columns: Columns) -> str:
    lines = [
        [row["case"].split("/", 1)[1].removeprefix("sweep-"), *(cell(row) for cell in columns.values())] for row in rows
    ]
    return markdown(["Case", *columns], lines)


def times(*names: str) -> Columns:
    """A column for each of ours, the limit, peers and variants, empty where a row has no such time."""

    def column(name: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            known = {"tilewright": row["us"], "Limit": row.get("limit_us"), **row["peers"], **row.get("variants", {})}
            return microseconds(known[name]) if known.get(name) else ""

        return cell

    return {escaped(name): column(name) for name in names}


def peer_times(rows: list[Row]) -> Columns:
    """A column for each peer of any row."""
    return times(*dict.fromkeys(peer for row in rows for peer in row["peers"]))


def cast_table(rows: list[Row]) -> str:
    return case_table(rows, times("tilewright", "Limit") | peer_times(rows) | MEMORY)


def cpu_table(rows: list[Row]) -> str:
    return case_table(rows, times("tilewright") | peer_times(rows))


def comparison_table(compared: list[Comparison]) -> str:
    lines = [
        [one.case, microseconds(one.us), escaped(one.label), microseconds(one.peer_us), factor(one.speed_up)]
        for one in compared
    ]
    return markdown(["Case", "tilewright, us", "Peer", "Peer, us", "Speed-up"], lines)


def stated_table(family: str) -> str:
    return comparison_table([one for one in comparisons("h100", family) if one.stated])
