"""The page on all families: the chart's figures, and each case in which a peer is ahead."""

import statistics

from .pages import PERFORMANCE, filled
from .results import Comparison, comparisons, families, hardware
from .speed_ups import by_family_and_peer
from .tables import comparison_table, escaped, factor, markdown

PAGE = PERFORMANCE / "README.md"


def summary_table() -> str:
    def cells(cases: list[Comparison]) -> list[str]:
        speed_ups = [one.speed_up for one in cases]
        spread = (factor(pick(speed_ups)) for pick in (min, statistics.median, max))
        return [str(len(cases)), str(sum(speed_up < 1 for speed_up in speed_ups)), *spread]

    lines = [
        [title, escaped(peer), *cells(cases)]
        for title, peers in by_family_and_peer().items()
        for peer, cases in peers.items()
    ]
    return markdown(["Family", "Peer", "Cases", "Slower in", "Worst", "Median", "Best"], lines)


def losses(compared: list[Comparison]) -> list[Comparison]:
    """Each case in which we are slower, beside its fastest peer. The worst comes first."""
    worst: dict[str, Comparison] = {}
    for one in sorted(compared, key=lambda one: one.speed_up):
        if one.speed_up < 1:
            worst.setdefault(one.case, one)
    return list(worst.values())


def losses_table(machine: str) -> str:
    return comparison_table([one for family in families(machine) for one in losses(comparisons(machine, family))])


def rendered_page() -> str:
    blocks = {
        "hardware": hardware("h100", *families("h100")),
        "summary": summary_table(),
        "losses": losses_table("h100"),
        "cpu_losses": losses_table("cpu"),
    }
    return filled(PAGE, blocks)
