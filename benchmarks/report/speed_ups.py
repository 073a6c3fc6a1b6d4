"""Our speed-up over each peer in every H100 case, by family, and the README's chart of it."""

import statistics
from typing import Any

from .charts import Chart
from .pages import PERFORMANCE
from .results import Comparison, comparisons, families, hardware
from .tables import factor

PORTABLE = "attention/portable-"
# In the order of the chart. A results file that is not listed comes last, under its own name.
TITLES = {
    "gemm": "Grouped GEMM",
    "moe": "Mixture of experts",
    "fp8": "FP8 casts",
    "mxfp8": "MXFP8 casts",
    "hadamard": "Norms and Hadamard",
    "ternary": "Ternary GEMMs",
    "attention": "Attention",
    PORTABLE: "Attention, portable",
    "decoding": "Attention, decoding",
    "masks": "Attention, further forms",
    "delta": "Delta rule",
    "generation": "Generation",
    "pyg": "PyG's layers",
    "float8": "FP8 training",
    "invariance": "Batch invariance",
}
AHEAD, BEHIND, GREY = "#1f6fb2", "#d1342b", "#555555"


def by_family_and_peer() -> dict[str, dict[str, list[Comparison]]]:
    grouped: dict[str, dict[str, list[Comparison]]] = {key: {} for key in TITLES}
    for family in families("h100"):
        for one in comparisons("h100", family):
            key = PORTABLE if one.case.startswith(PORTABLE) else family
            grouped.setdefault(key, {}).setdefault(one.label, []).append(one)
    return {TITLES.get(key, key): peers for key, peers in grouped.items() if peers}


def draw_line(axes: Any, y: int, peer: str, stated: bool, speed_ups: list[float]) -> None:
    colours = [BEHIND if speed_up < 1 else AHEAD for speed_up in speed_ups]
    # Steps of the golden ratio spread equal values evenly, and need no random numbers.
    heights = [y + 0.5 * ((0.5 + 0.618 * index) % 1 - 0.5) for index in range(len(speed_ups))]
    fill = {"facecolors": "none", "linewidths": 1.1} if stated else {"facecolors": colours, "linewidths": 0}
    axes.scatter(speed_ups, heights, s=20, edgecolors=colours, alpha=0.75, zorder=3, **fill)
    median, behind = statistics.median(speed_ups), sum(speed_up < 1 for speed_up in speed_ups)
    axes.vlines(median, y - 0.38, y + 0.38, color="black", linewidth=1.5, zorder=4)
    beside = {"transform": axes.get_yaxis_transform(), "va": "center", "ha": "right", "fontsize": 9}
    axes.text(-0.012, y, peer, style="italic" if stated else "normal", **beside)
    axes.text(1.11, y, factor(median), **beside)
    axes.text(1.27, y, f"{behind} of {len(speed_ups)}", color=BEHIND if behind else GREY, **beside)


def draw(figure: Any, data: dict[str, Any]) -> None:
    lines = [line for peers in data["families"].values() for line in peers]
    everything = [speed_up for *_, speed_ups in lines for speed_up in speed_ups]
    height = 0.26 * len(lines) + 1.5
    figure.set(size_inches=(10.5, height), dpi=130, layout_engine="none")
    axes = figure.add_axes((0.42, 0.55 / height, 0.445, 1 - 1.5 / height), xscale="log")
    left, right = min(0.5, *everything) / 1.25, max(2, *everything) * 1.25
    ticks = [tick for tick in (0.1, 0.25, 0.5, 1, 2, 4, 10, 30, 100, 300) if left < tick < right]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], fontsize=9)
    axes.set_xticks([], minor=True)
    axes.set(xlim=(left, right), ylim=(len(lines) - 0.5, -0.5), yticks=[])
    axes.set_xlabel("Speed-up: the peer's time over tilewright's, on a log scale", fontsize=9)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", color="#e4e4e4")
    axes.axvspan(left, 1, color=BEHIND, alpha=0.07, linewidth=0)
    axes.axvline(1, color="black", linewidth=0.8)

    across = {"transform": axes.get_yaxis_transform(), "fontsize": 9}
    margin, y = -0.91, 0
    for title, peers in data["families"].items():
        axes.text(margin, y, title, weight="bold", va="center", **across)
        axes.axhline(y - 0.5, margin, 1.27, color="#bbbbbb", linewidth=0.6, clip_on=False)
        for line in peers:
            draw_line(axes, y, *line)
            y += 1
    for x, heading in ((-0.012, "Peer"), (1.11, "Median"), (1.27, "Slower in")):
        axes.text(x, -0.8, heading, ha="right", color=GREY, **across)
    axes.text(1 / 1.08, -0.8, "we are slower", ha="right", color=BEHIND, fontsize=9)
    axes.text(1.08, -0.8, "we are faster", color=AHEAD, fontsize=9)
    figure.text(0.015, 1 - 0.3 / height, "tilewright against each peer", fontsize=13, weight="bold")
    key = "A dot is one benchmark case. Hollow: the peer's time is a stated baseline, from another run."
    figure.text(0.015, 1 - 0.53 / height, f"{key} {data['hardware']}", fontsize=8, color=GREY)


def chart() -> Chart:
    lines = {
        title: [(peer, cases[0].stated, [one.speed_up for one in cases]) for peer, cases in peers.items()]
        for title, peers in by_family_and_peer().items()
    }
    data = {"hardware": hardware("h100", *families("h100")).strip(), "families": lines}
    return Chart(PERFORMANCE / "speed-ups.png", data, draw)
